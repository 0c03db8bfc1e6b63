"""`summarystore.collect`, which makes a function return its writes for the caller to store.

It has `rewrite` turn the writes into outputs, as `jit` does, but leaves the compiling to others.
So the outputs and their plan travel as a pytree, `PendingWrites`, whose `store` hands them to
`fetch`. On the way, a `scan` or `pmap` may stack them, and `jax.export` may serialise the program.
"""

import dataclasses
import functools
import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from summarystore._arrays import is_tracer, tracing
from summarystore._errors import SummaryStoreError
from summarystore._jax import fetch, jaxprs, rewrite, sharding
from summarystore._jax.detached import DetachedSpec
from summarystore._jax.pending import OutputPlan, StackAxis
from summarystore._write import shutdown
from summarystore._write.failures import Failures, describe


def collect(function: Callable[..., Any]) -> Callable[..., tuple[Any, "PendingWrites"]]:
    """Make a function return its writes as a second result, which you store afterwards.

    Use it where something other than `summarystore.jit` compiles the step: `nnx.jit`,
    `eqx.filter_jit`, `pmap` or `jax.export`. Put it directly inside those, and outside `grad` and
    `shard_map`. What is due is decided on the device, so every step reserves memory for all that it
    might write.

    Args:
        function: A function that calls `Writer.write` or `Writer.tap`.

    Returns:
        A function that returns `(result, pending)`. Nothing is written until `pending.store()`.
        A `pending` that is dropped without that is lost data, for which the next `write`, `flush`
        or `close` raises. To drop one on purpose, as after a warm-up, call `pending.discard()`.

    Example:
        ```python
        @nnx.jit
        @ss.collect
        def train_step(writer, step, model, x):
            loss = jnp.mean(model(x) ** 2)
            writer.write(step, {"loss": loss})
            return loss


        loss, pending = train_step(writer, step, model, x)
        pending.store()
        ```
    """

    @functools.wraps(function, updated=())
    def collected(*args: Any, **kwargs: Any) -> tuple[Any, PendingWrites]:
        pending = PendingWrites(None, [])

        def run(call: Callable[[], Any]) -> Any:
            nonlocal pending
            jaxpr, rebuild = jaxprs.trace(call)
            results, plan, arrays = rewrite.evaluate(jaxpr, {}, (), 0)
            if plan:
                # Outside a trace these may be the caller's own arrays, which it is free to donate.
                pending = PendingWrites.of(plan, arrays if tracing() else sharding.copies(arrays))
            return rebuild(results)

        result = jaxprs.with_nnx_state(run, lambda a: function(*a[0], **a[1]), (args, kwargs))
        return result, pending.expecting_store()

    return collected


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _Collected:
    """The static half of `PendingWrites`.

    Attributes:
        plan: What the arrays mean.
        ndim: The first array's number of axes where it was collected, which shows any added since.
        manual: The mesh axes that were manual there, as they are inside `pmap`.
    """

    plan: OutputPlan
    ndim: int
    manual: tuple[StackAxis, ...]


_ELSEWHERE = _Collected(plan=OutputPlan(pendings=(), count=0), ndim=0, manual=())
"""Stands for the writes of a program that another process has exported."""


@jax.tree_util.register_pytree_node_class
class PendingWrites:
    """The writes that one call of a function has made, as a pytree of arrays."""

    def __init__(self, collected: _Collected | None, arrays: Sequence[Any]) -> None:
        self._collected, self.arrays = collected, list(arrays)
        self._complaint: weakref.finalize | None = None

    def expecting_store(self) -> "PendingWrites":
        """Make it an error to drop this, or leave it at exit, before it is stored or passed on."""
        if self._collected is not None and self._collected is not _ELSEWHERE:
            spec = self._collected.plan.pendings[0].spec
            self._complaint = weakref.finalize(self, _report_unstored, spec)
        return self

    def discard(self) -> None:
        """Say that these writes are not wanted, so that dropping them is no error."""
        if self._complaint is not None:
            self._complaint.detach()

    @classmethod
    def of(cls, plan: OutputPlan, arrays: Sequence[jax.Array]) -> "PendingWrites":
        mesh = jax.sharding.get_abstract_mesh()
        manual = tuple(StackAxis(length=mesh.shape[n], mesh_axis=n) for n in mesh.manual_axes)
        return cls(_Collected(plan=plan, ndim=arrays[0].ndim, manual=manual), arrays)

    def store(self) -> None:
        """Hand the writes to their writers, without waiting for the device. Call it once.

        Raises:
            TypeError: It is called inside a traced function.
            SummaryStoreError: The writes were collected inside a `shard_map`, or by a program
                that another process has exported.
        """
        if any(map(is_tracer, self.arrays)):
            raise TypeError("store() is for the host. Return `pending` from the traced function.")
        if (collected := self._collected) is None:
            return
        if collected is _ELSEWHERE:
            raise SummaryStoreError(
                "These writes cannot be stored, since their writers stayed in the process that "
                "exported the program. Export it in this process, or leave out store()."
            )
        self.discard()
        plan, arrays = collected.plan, self.arrays
        with jax.transfer_guard("allow"):
            if not isinstance(arrays[0], jax.Array):
                arrays = [jnp.asarray(array) for array in arrays]
            if arrays[0].ndim > collected.ndim or collected.manual:
                plan, arrays = _under_outer_axes(collected, arrays)
        fetch.submit(plan, list(arrays))

    def tree_flatten(self) -> tuple[list[Any], _Collected | None]:
        self.discard()  # Whoever takes it apart makes another one, or has its arrays.
        return self.arrays, self._collected

    @classmethod
    def tree_unflatten(cls, collected: _Collected | None, arrays: Sequence[Any]) -> "PendingWrites":
        pending = cls(collected, arrays)
        has_run = pending.arrays and isinstance(arrays[0], jax.Array) and not is_tracer(arrays[0])
        return pending.expecting_store() if has_run else pending

    def __repr__(self) -> str:
        return f"<summarystore pending writes in {len(self.arrays)} array(s)>"


def _report_unstored(spec: DetachedSpec) -> None:
    Failures.lose(
        f"Writes that summarystore.collect returned were never stored: {describe(spec.tags)} from "
        f"{spec.call_site.file}:{spec.call_site.line}. Call pending.store() after each call of the "
        "step, or pending.discard() if you do not want them."
    )
    if shutdown.is_over:  # Python runs what finalizers are left after our own exit handler.
        shutdown.fail_if_untold([])


def _under_outer_axes(collected: _Collected, arrays: list[Any]) -> tuple[OutputPlan, list[Any]]:
    """Account for axes added after `collect`: those of `pmap` are devices, and others are loops."""
    plan, manual = collected.plan, collected.manual
    added = arrays[0].shape[: arrays[0].ndim - collected.ndim]
    if len(added) < len(manual):
        raise SummaryStoreError(
            "These writes were collected inside a shard_map, which has not stacked them by device. "
            "Put collect outside the shard_map."
        )
    if len(added) == 1 and manual and added[0] < manual[0].length:
        from jax.experimental import multihost_utils

        # pmap gives each host only its own rows.
        mesh = jax.sharding.Mesh(sorted(jax.devices(), key=lambda d: d.process_index), "all")
        arrays = multihost_utils.host_local_array_to_global_array(arrays, mesh, jax.P("all"))
    lengths = added[: len(added) - len(manual)]
    loops = [
        StackAxis(length=length, stride=plan.count * math.prod(lengths[i + 1 :]), may_be_steps=True)
        for i, length in enumerate(lengths)
    ]
    stacked = OutputPlan(
        pendings=[pending.under((*loops, *manual)) for pending in plan.pendings],
        callback_starts=[start.under((*loops, *manual)) for start in plan.callback_starts],
        count=plan.count * math.prod(lengths),
    )
    return stacked, arrays


# An exported program can be serialised, but its writers and names stay in this process. So it holds
# only a token, by which this process finds them again.
_exported: weakref.WeakValueDictionary[bytes, _Collected] = weakref.WeakValueDictionary()


def _to_token(collected: _Collected | None) -> bytes:
    if collected is None:
        return b""
    token = next((key for key, known in _exported.items() if known is collected), os.urandom(16))
    _exported[token] = collected
    return token


def _from_token(token: bytes) -> _Collected | None:
    return _exported.get(token, _ELSEWHERE) if token else None


jax.export.register_pytree_node_serialization(
    PendingWrites,
    serialized_name="summarystore.Pending",
    serialize_auxdata=_to_token,
    deserialize_auxdata=_from_token,
)
