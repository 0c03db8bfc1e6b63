"""All that relies on the inside of JAX, each trick with its reason.

What the rest of the package gets from here is a way for compiled code to call the host, in program
order and without holding up dispatch. JAX's public callbacks offer neither.

This is the only module that imports from `jax._src`. On a jax where any of that has moved,
`internals` is None. Callbacks then take the public route, which stores the same data, but is
slower, cannot tell the order of the writes within a step, and refuses large arrays on a CPU.
"""

import contextlib
import dataclasses
import functools
import logging
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir

from summarystore._errors import SummaryStoreError
from summarystore._write import order, shutdown

_INLINE_COPY_BYTES = 64 << 10  # JAX copies this much to a CPU device without another thread.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Internals:
    """The private parts of JAX that are in use.

    Attributes:
        ordered_effect: Makes JAX thread a token through every write, so that they run in program
            order. Unlike JAX's own ordered effects, it is allowed under every transformation.
        unchain: Lets programs with that effect be dispatched ahead, and returns a function that
            waits for them.
        callback_sharding: Returns a host call's sharding, from an axis context and its results.
        require_devices: Makes the devices of a program known to a primitive's lowering.
        coordinator: Returns the client of the key-value store of `jax.distributed`, if any.
        never_recompute: Keeps a primitive out of the backward pass of a remat under `jax_remat3`.
        linearizations: The rules by which `grad` linearizes each primitive.
    """

    ordered_effect: Any
    unchain: Callable[[], Callable[[], None]]
    callback_sharding: Callable[[Any, Any], Any]
    require_devices: Callable[[Primitive], None]
    coordinator: Callable[[], Any]
    never_recompute: Callable[[Primitive], None]
    linearizations: dict[Primitive, Callable[..., Any]]


def _load() -> Internals:
    from jax._src import distributed, effects
    from jax._src.callback import _callback_op_sharding
    from jax._src.dispatch import RuntimeTokenSet, prim_requires_devices_during_lowering
    from jax._src.interpreters import ad
    from jax._src.interpreters import mlir as lowering

    class WriteEffect(effects.Effect):
        def __str__(self) -> str:
            return "SummaryWrite"

    for allowed in (
        effects.ordered_effects,
        effects.shardable_ordered_effects,
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.remat_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.partial_eval_kept_effects,
    ):
        allowed.add_type(WriteEffect)

    def callback_sharding(context: Any, results: Any) -> Any:
        if isinstance(context, mlir.SPMDAxisContext):
            # Host calls are only made where every axis is manual, but in a nested shard_map
            # jax before 0.10 lists the innermost axes alone.
            context = mlir.SPMDAxisContext(context.mesh, frozenset(context.mesh.axis_names))
        return _callback_op_sharding(context, None, results)

    # Try the call now, so that a changed signature means the public route and not a failed step.
    callback_sharding(mlir.ShardingContext(1), ())
    _ = RuntimeTokenSet.get_token_input, RuntimeTokenSet.set_token_result
    state = distributed.global_state
    effect = WriteEffect()
    _allow_offloading(lowering, effect)
    return Internals(
        ordered_effect=effect,
        unchain=functools.cache(functools.partial(_unchain, RuntimeTokenSet, effect)),
        callback_sharding=callback_sharding,
        require_devices=prim_requires_devices_during_lowering.add,
        coordinator=lambda: state.client,
        never_recompute=_never_recompute,
        linearizations=ad.primitive_linearizations,
    )


def _allow_offloading(lowering: Any, ours: Any) -> None:
    """Patch JAX so that a program with our effect can have arrays in the host's memory.

    JAX lists the memory of such a program's results, forgets the tokens of its ordered effects, and
    then fails on the length of the list. No step with an offloaded optimiser state could write.
    """
    lower = lowering.lower_jaxpr_to_fun

    def lower_jaxpr_to_fun(*args: Any, **options: Any) -> Any:
        kinds = options.get("propagated_out_mem_kinds")
        effects = args[3] if kinds is not None and len(args) > 3 else ()
        if ours in effects:
            options["propagated_out_mem_kinds"] = (*[None] * len(effects), *(kinds or ()))
        return lower(*args, **options)

    lowering.lower_jaxpr_to_fun = lower_jaxpr_to_fun


def _never_recompute(primitive: Primitive) -> None:
    """Give a primitive without results a rule for the new remat, which would repeat its effect."""
    if (remat := sys.modules.get("jax._src.interpreters.remat")) is None:
        return  # This jax has only the old remat.

    def rule(_: Any, *operands: Any, **params: Any) -> tuple[Any, ...]:
        residuals = [()] if jax.__version_info__ >= (0, 11) else []
        return primitive.bind(*operands, **params), *residuals, lambda *_: []

    remat.rules[primitive] = rule


def _unchain(token_set: Any, ours: Any) -> Callable[[], None]:
    """Patch JAX so that each program starts with a token of its own, for our effect alone.

    JAX orders an effect across programs by having the caller wait for the last one to end, which
    would leave the accelerator idle between steps. A device runs programs in order anyway.
    There is no option for that, so this wraps two methods, once a callback is first compiled.
    """
    get_input, set_result = token_set.get_token_input, token_set.set_token_result
    ready: dict[tuple[Any, ...], Any] = {}
    running: dict[tuple[int, tuple[Any, ...]], Any] = {}
    dispatching = threading.local()

    def get_token_input(self: Any, effect: Any, devices: Sequence[Any]) -> Any:
        if effect is not ours:
            return get_input(self, effect, devices)
        dispatching.devices = key = tuple(devices)
        if key not in ready:
            with jax.transfer_guard("allow"):
                ready[key] = get_input(token_set(), effect, devices)
        return ready[key]

    def set_token_result(self: Any, effect: Any, token: Any) -> None:
        if effect is not ours:
            return set_result(self, effect, token)
        running[threading.get_ident(), dispatching.devices] = token

    def wait() -> None:
        for token in running.copy().values():
            # A failed step raises where its results are used; no writer has a part in that.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                token.block_until_ready()

    token_set.get_token_input, token_set.set_token_result = get_token_input, set_token_result
    return wait


internals: Internals | None
try:
    internals = _load()
except (ImportError, AttributeError, TypeError) as error:
    internals = None
    logging.getLogger("summarystore").warning(
        "This version of jax lacks an internal that summarystore uses (%s). Compiled writes go "
        "through jax.experimental.io_callback instead: they are slower, and the writes of one "
        "step tie in execution order. Upgrading summarystore may help.",
        error,
    )


def can_order_callback() -> bool:
    """Return whether a callback that is being traced here can run in program order.

    XLA aborts if a token enters a shard_map that leaves some mesh axes to the compiler. Under
    several manual axes, an outer shard_map might be such a one. JAX's meshes and types look alike
    for one shard_map over two axes and for two over one each, so only the Python stack tells.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if internals is None or 0 < len(mesh.manual_axes) < len(mesh.axis_names):
        return False
    if len(mesh.manual_axes) <= 1:
        return True
    shard_maps = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        shard_maps += frame.f_code.co_qualname == "_shard_map.<locals>.wrapped"
        frame = frame.f_back
    return shard_maps == 1


def shard_map_being_lowered() -> JaxprEqn | None:
    """Return the outermost shard_map, or pmap, around the equation that is being lowered.

    A lowering rule is told nothing of the equations around its own, so only the Python stack tells.
    """
    found = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        eqn = frame.f_locals.get("eqn") if "eqn" in frame.f_code.co_varnames else None
        if isinstance(eqn, JaxprEqn) and eqn.primitive.name == "shard_map":
            found = eqn
        frame = frame.f_back
    return found


def varying_axes(aval: Any) -> list[str]:
    """Return the manual mesh axes along which a value's type says that it differs."""
    return sorted(aval.mat.varying if hasattr(aval, "mat") else aval.vma)


# Every transformation admits this effect, and `jax.effects_barrier` waits for it.
(_UNORDERED,) = jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects


def effect(ordered: bool) -> Any:
    """Return the effect that keeps JAX from dropping or repeating a write."""
    return internals.ordered_effect if ordered and internals else _UNORDERED


def _wait_for_callbacks() -> None:
    """Wait for the ordered calls that any thread has dispatched, and this thread's others."""
    if internals:
        internals.unchain()()
    # It raises, again and again, for any step that has failed. So do that step's results.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()


def call_host(
    function: Callable[..., Any],
    operands: Sequence[Any],
    *,
    like: Any = None,
    ordered: bool = False,
    partitioned: bool = False,
) -> Any:
    """Stage a call of `function` with the operands as numpy arrays, and return its result.

    JAX's own callbacks first put every argument on a CPU device. That is ten times slower for many
    arrays, and deadlocks on one core. So this lowers the call directly.

    Args:
        function: It must not raise, which would fail the step, and must not call jax.
        operands: The arrays to pass.
        like: An array with the type of the result. Without one there is no result.
        ordered: Whether the call runs in program order with the other ordered ones.
        partitioned: Whether it runs on every device, with the shards that the compiler put there.
    """
    order.has_callbacks, shutdown.wait_for_callbacks = True, _wait_for_callbacks
    wide = [_widened(operand) for operand in operands]
    narrow = [None if a is b else a.dtype for a, b in zip(operands, wide, strict=True)]

    def run(*arrays: Any) -> Any:
        # An array that doesn't own its data is a view of a buffer that XLA will use again.
        owned = [a if type(a) is np.ndarray and a.flags.owndata else np.array(a) for a in arrays]
        result = function(
            *[a if d is None else a.astype(d) for a, d in zip(owned, narrow, strict=True)]
        )
        return None if like is None else result

    if internals is None:
        shape = None if like is None else jax.ShapeDtypeStruct(like.shape, like.dtype)
        return jax.experimental.io_callback(run, shape, *wide)
    internals.unchain()  # Otherwise JAX would wait for each step before it dispatches the next.
    results = _call_p.bind(
        *wide,
        function=run,
        results=() if like is None else (jax.typeof(like),),
        ordered=ordered,
        partitioned=partitioned,
    )
    return results[0] if results else None


def check_public_route(tag: str, arrays: Sequence[jax.Array], platforms: Sequence[str]) -> None:
    """Refuse arrays on which `io_callback` can deadlock, if calls have to go through that.

    It leaves the copying of a large array to the CPU's thread pool, and the devices that wait for
    the callback may hold all of those threads.
    """
    if internals is not None or "cpu" not in platforms:
        return
    size_bytes = max(array.size * array.dtype.itemsize for array in arrays)
    if size_bytes > _INLINE_COPY_BYTES:
        raise SummaryStoreError(
            f"{tag!r} has {size_bytes:,} bytes. With jax {jax.__version__}, summarystore has only "
            f"io_callback, which can deadlock on a CPU with more than {_INLINE_COPY_BYTES:,}. "
            "Compile the step with summarystore.jit, or upgrade summarystore."
        )


def _widened(array: Any) -> Any:
    """Widen types under a byte, which abort the TPU compiler and are unpacked wrongly on a GPU."""
    dtype = jax.typeof(array).dtype
    if jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).bits < 8:
        return array.astype(np.int8)
    if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 8:
        return array.astype(np.float32)
    return array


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
        result = function(*arrays)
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
    """Undo how jax before 0.10 marks a token beside a result as replicated, which XLA refuses."""
    if "sdy.sharding" in operation.attributes:
        _, placed = sdy.TensorShardingPerValueAttr(operation.attributes["sdy.sharding"]).shardings
        operation.attributes["sdy.sharding"] = sdy.TensorShardingPerValueAttr.get([placed] * 2)


_call_p = Primitive("summarystore_call")
_call_p.multiple_results = True
_call_p.def_effectful_abstract_eval(lambda *_, results, ordered, **__: (results, {effect(ordered)}))
# On a TPU each call needs channels of its own, so a lowering cannot be reused.
mlir.register_lowering(_call_p, _lower, cacheable=False)
