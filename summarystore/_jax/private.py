"""Everything this package takes from `jax._src`.

`internals` is None on a jax where any of it has moved. Writes then take the public route, which
stores the same data but is slower and cannot tell the order of writes within a step.
"""

import dataclasses
import logging
import sys
from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import mlir


@dataclasses.dataclass(frozen=True)
class Internals:
    #: Makes JAX thread a token through every write, so that they run in program order.
    ordered_effect: Any
    #: The sharding annotation of a host call, from an axis context and the call's results.
    callback_sharding: Callable[[Any, Any], Any]
    #: Makes the devices of a program known to a primitive's lowering.
    require_devices: Callable[[Primitive], None]
    #: The client of jax.distributed's key-value store, if there is one.
    coordinator: Callable[[], Any]


def _load() -> Internals:
    from jax._src import distributed, effects
    from jax._src.callback import _callback_op_sharding
    from jax._src.dispatch import prim_requires_devices_during_lowering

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
            # jax 0.8 lists the innermost axes alone.
            context = mlir.SPMDAxisContext(context.mesh, frozenset(context.mesh.axis_names))
        return _callback_op_sharding(context, None, results)

    # Try the call now, so that a changed signature means the public route and not a failed step.
    callback_sharding(mlir.ShardingContext(1), ())
    state = distributed.global_state
    return Internals(
        WriteEffect(),
        callback_sharding,
        prim_requires_devices_during_lowering.add,
        lambda: state.client,
    )


def inside_one_shard_map() -> bool:
    """Whether exactly one shard_map is being traced. False if that cannot be told."""
    depth = 0
    frame: Any = sys._getframe()
    while frame is not None:
        depth += frame.f_code.co_qualname == "_shard_map.<locals>.wrapped"
        frame = frame.f_back
    return depth == 1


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
