"""Calls a host function from compiled code, with numpy arguments and no detour.

JAX's own callbacks first put every argument on a CPU device. That is ten times slower for many
arrays, and deadlocks on one core.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir

from summarystore._jax.private import internals

# Every transformation admits this effect, and `jax.effects_barrier` waits for it.
(_UNORDERED,) = jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects
_PROCESS = os.getpid()


def effect(ordered: bool) -> Any:
    return internals.ordered_effect if ordered and internals else _UNORDERED


def wait() -> None:
    """Waits for the ordered calls that any thread has dispatched, and this thread's others."""
    if os.getpid() != _PROCESS:
        return  # A forked child has none of the threads that would finish them.
    if internals:
        internals.wait()
    # It raises, again and again, for any step that has failed. So do that step's results.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()


def call(
    function: Callable[..., Any],
    operands: Sequence[Any],
    *,
    like: Any = None,
    ordered: bool = False,
    partitioned: bool = False,
) -> Any:
    """Stages `function(*operands)`, which must not raise, and gives its result.

    The result has the type of the array `like`; without one there is none. A `partitioned` call
    runs on every device, on the shards that the compiler put there.
    """
    if internals is None:

        def run(*arrays: jax.Array) -> Any:
            result = function(*map(np.array, arrays))
            return None if like is None else result

        shape = None if like is None else jax.ShapeDtypeStruct(like.shape, like.dtype)
        return jax.experimental.io_callback(run, shape, *operands)
    results = _call_p.bind(
        *operands,
        function=function,
        results=() if like is None else (jax.typeof(like),),
        ordered=ordered,
        partitioned=partitioned,
    )
    return results[0] if results else None


def _lower(
    ctx: Any,
    *operands: Any,
    function: Callable[..., Any],
    results: tuple[Any, ...],
    ordered: bool,
    partitioned: bool,
) -> Any:
    assert internals is not None

    def run(*arrays: np.ndarray) -> tuple[Any, ...]:
        # An array that doesn't own its data is a view of a buffer that XLA will use again.
        result = function(*[array if array.flags.owndata else array.copy() for array in arrays])
        return (result,) if results else ()

    context = ctx.module_context.axis_context
    outputs, token, _ = mlir.emit_python_callback(
        ctx,
        run,
        ctx.tokens_in.get(effect(True)) if ordered else None,
        list(operands),
        ctx.avals_in,
        ctx.avals_out,
        has_side_effect=True,
        partitioned=partitioned,
        sharding=None if partitioned else internals.callback_sharding(context, ctx.avals_out),
    )
    if ordered and results and isinstance(context, mlir.ShardingContext):
        if jax.__version_info__ >= (0, 11):
            # A shard_map that took the token directly would have this call replicated.
            token = stablehlo.after_all([token])
        elif jax.__version_info__ < (0, 10) and "tpu" not in ctx.module_context.platforms:
            _place_token_with_result(token.owner)
    if ordered:
        ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({effect(True): token})))
    return outputs


def _place_token_with_result(operation: Any) -> None:
    """Before jax 0.10, a token beside a result is marked replicated, which XLA refuses."""
    if "sdy.sharding" in operation.attributes:
        _, placed = sdy.TensorShardingPerValueAttr(operation.attributes["sdy.sharding"]).shardings
        operation.attributes["sdy.sharding"] = sdy.TensorShardingPerValueAttr.get([placed] * 2)


_call_p = Primitive("summarystore_call")
_call_p.multiple_results = True
_call_p.def_effectful_abstract_eval(lambda *_, results, ordered, **__: (results, {effect(ordered)}))
# On a TPU each call needs channels of its own.
mlir.register_lowering(_call_p, _lower, cacheable=False)
