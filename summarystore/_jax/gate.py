"""The device's side of a write: decides whether it is due, and only then calls the host.

This is traced while the write is lowered, after every transformation, so a `cond` here stays a
branch even under vmap.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from summarystore._jax import job, layout, packing, reduction, transfer
from summarystore._jax.arrays import is_tracer
from summarystore._jax.arrival import NO_TICKET, Arrival
from summarystore._jax.site import Site, Slot


def run(site: Site, program: transfer.Program, *operands: Any) -> list[Any]:
    """Stages one write, or performs it if nothing is being traced."""
    traced, values = site.split(operands)
    controls = site.fixed | traced
    step, when, every = controls["step"], controls["when"], controls["every"]
    lanes = jnp.shape(operands[0]) if traced else ()
    mesh = jax.sharding.get_abstract_mesh()
    manual = program.manual_axes
    devices = math.prod(mesh.shape[name] for name in manual)

    suspect: Any = False
    if (
        controls["on_nonfinite"] is not False
        and _divides(every, site.fixed.get("step")) is not True
    ):
        suspect = _holds_nonfinite(site, values, lanes) & controls["on_nonfinite"]

    signals: dict[str, Any] = {name: traced[name] for name in ("step", "handle") if name in traced}
    shared = False
    if manual:
        signals["device"] = layout.row_major({n: lax.axis_index(n) for n in manual}, manual, mesh)
        varies = "step" in traced and bool(layout.varying(jax.typeof(step)))
        # The devices write one summary between them, so they must agree on whether it is due.
        shared = varies or when is not True or suspect is not False
    if shared:
        share = functools.partial(_share, signals["device"], devices, manual)
        step, when, suspect = (share(x) if is_tracer(x) else x for x in (step, when, suspect))
        lanes = (devices, *lanes)
        if "step" in traced:
            signals["step"] = step

    sharded = [i for i, slot in enumerate(site.slots) if slot.sharded and program.is_parallel]
    in_pieces = bool(sharded or manual)
    site_id = job.site_id(site.name, program.devices) if in_pieces else ""
    arrival = Arrival(site, devices, shared, job.job_id() if in_pieces else "", site_id)

    scheduled = _divides(every, step)
    due = scheduled
    if suspect is not False and scheduled is not True:
        extra = jnp.broadcast_to(when & suspect & jnp.logical_not(scheduled), lanes)
        # The host is asked first, so that no array moves once its allowance is used up.
        refused = jnp.zeros(lanes, np.uint32)
        asking = signals | {"due": extra}
        ask = arrival.guarded(arrival.ask, list(asking), np.zeros(lanes, np.uint32))
        operands = tuple(asking.values())
        granted = _if(extra, lambda: program.call(site, ask, operands, refused), refused)
        due = due | (granted > 0)
    due = when if due is True else due if when is True else due & when
    if lanes:
        signals["due"] = jnp.broadcast_to(due, lanes)

    bare = [i for i in range(len(values)) if i not in sharded]
    packs = program.is_on_one_device and packing.pays([a for i in bare for a in values[i]])

    def deliver() -> None:
        arrays = [array for i in bare for array in _to_send(site.slots[i], values[i])]
        arrays, unpack = packing.pack(arrays) if packs else (arrays, list)
        take = arrival.guarded(
            lambda signals, sent: arrival.bare(bare, signals, unpack(sent)),
            list(signals),
            NO_TICKET,
        )
        like = jnp.asarray(NO_TICKET) if sharded else None
        ticket = program.call(site, take, [*signals.values(), *arrays], like)
        if sharded:
            program.send_shards(arrival, signals, ticket, {i: values[i] for i in sharded})

    if packs and due is True:
        # Outside a branch, XLA fuses the packing with a second computation of the values, which
        # may round differently from the one that the program goes on with.
        due = lax.optimization_barrier(jnp.asarray(True))
    if math.prod(lanes):
        _if(due, deliver, None)
    return []


def _to_send(slot: Slot, arrays: Sequence[Any]) -> Sequence[Any]:
    if slot.reduce is None:
        return arrays
    return [reduction.run(slot.reduce, sum(slot.mapped), arrays[0])]


def _if(condition: Any, then: Callable[[], Any], otherwise: Any) -> Any:
    if not isinstance(condition, bool):
        condition = jnp.any(condition)
    if is_tracer(condition):
        return lax.cond(condition, then, lambda: otherwise)
    return then() if condition else otherwise


def _divides(every: Any, step: Any) -> Any:
    """`step % every == 0`, as a Python bool where possible. None for a step that is not known."""
    if isinstance(every, int) and every == 1:
        return True
    if step is None:
        return None
    if isinstance(step, int) and isinstance(every, int):
        return step % every == 0
    if isinstance(step, int):
        return _divides_large(every, step)
    if step.dtype.itemsize < 4:
        step = step.astype(np.int32)
    if not isinstance(every, int):
        return (step % every.astype(step.dtype) == 0) & (every > 0)
    return step == 0 if every > np.iinfo(step.dtype).max else step % every == 0


def _divides_large(every: Any, step: int) -> Any:
    """Long division, because a step on the host may not fit the device's integers."""
    divisor = every.astype(jnp.result_type(np.uint32 if every.dtype.itemsize < 8 else np.uint64))
    remainder = jnp.zeros_like(divisor)
    for bit in f"{abs(step):b}":
        remainder = (2 * remainder + int(bit)) % divisor
    return (remainder == 0) & (every > 0)


def _holds_nonfinite(site: Site, values: Sequence[Sequence[Any]], lanes: tuple[int, ...]) -> Any:
    """Whether each lane holds a NaN or Inf, or just False if none can."""
    found: Any = jnp.asarray(True) if site.nonfinite else False
    for slot, (data, *_) in zip(site.slots, values, strict=True):
        if not jnp.issubdtype(data.dtype, jnp.inexact):
            continue
        levels = list(zip(slot.mapped, site.mapped, strict=True))
        kept = [control for has, control in levels if has]
        others = [axis for axis in range(data.ndim) if axis >= len(kept) or not kept[axis]]
        bad = jnp.any(~jnp.isfinite(data), axis=tuple(others))
        present = [has for has, control in levels if control]
        found = found | jnp.expand_dims(bad, [axis for axis, has in enumerate(present) if not has])
    return found if found is False else jnp.broadcast_to(found, lanes)


def _share(device: Any, devices: int, axes: Sequence[str], value: Any) -> Any:
    """Every device's `value`, stacked."""
    mine = jnp.arange(devices).reshape(devices, *[1] * value.ndim) == device
    wide = value.astype(np.int32) if value.dtype.itemsize < 4 else value
    return lax.psum(jnp.where(mine, wide, 0), tuple(axes)).astype(value.dtype)
