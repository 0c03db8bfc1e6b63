"""Eager writes, of host arrays and of device arrays that may not have been computed yet."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from summarystore import _jax
from summarystore._jax.order import Pending
from summarystore._writer import carried
from summarystore._writer.leaves import Leaf, describe
from summarystore._writer.outlet import Outlet
from summarystore._writer.pipeline import Arrival
from summarystore._writer.schedule import Schedule, call_site
from summarystore._writer.worker import ENTRY_BYTES


def write(outlet: Outlet, schedule: Schedule, found: Sequence[Leaf]) -> None:
    """Never waits for a device, though it may wait for room in the queue."""
    waits = any(map(_jax.is_array, schedule))
    if waits:
        schedule = Schedule(*[_control(value, found) for value in schedule])
        waits = any(map(_jax.is_array, schedule))
        if schedule.is_never_due():
            return
    if not all(map(carried.is_plain, found)):
        found = [_with_views(leaf) for leaf in found]
        waits = waits or not all(map(carried.is_plain, found))
    if waits:
        _defer(outlet, schedule, found)
    elif schedule.is_scheduled() or (
        any(map(carried.holds_nonfinite, found))
        and outlet.admit(call_site(leaf.tag for leaf in found), schedule.step)
    ):
        outlet.pipeline.submit(schedule.step, (_jax.next_dispatch(),), found, copy=True)


def _control(value: Any, found: Sequence[Leaf]) -> Any:
    if not _jax.is_array(value):
        return value
    from summarystore._jax import eager

    _check_usable(value, "An option for " + describe(leaf.tag for leaf in found[:4]))
    return eager.control(value)


def _with_views(leaf: Leaf) -> Leaf:
    """The leaf with numpy in place of the arrays that are already in host memory."""

    def view(array: Any) -> Any:
        array = carried.bare(array)
        if _jax.is_array(array):
            from summarystore._jax import eager

            _check_usable(array, repr(leaf.tag))
            if not eager.is_at_hand(array):
                return array
        return None if array is None else np.asarray(array)

    content = leaf.content
    data, ids = view(content.data), view(content.ids)
    return leaf._replace(content=dataclasses.replace(content, data=data, ids=ids))


def _check_usable(array: Any, label: str) -> None:
    if _jax.is_tracer(array):
        raise TypeError(
            f"{label} is a tracer that has escaped from its JAX transformation. Write it inside "
            "the transformed function, or return it from there."
        )
    if array.is_deleted():
        raise ValueError(
            f"{label} has been deleted, as a donated array is. Write it before the call that "
            "donates it."
        )


def _defer(outlet: Outlet, schedule: Schedule, found: Sequence[Leaf]) -> None:
    from summarystore._jax import eager

    check = schedule.on_nonfinite is not False and not schedule.is_scheduled()
    nonfinite = check and any(map(carried.holds_nonfinite, found))
    rest, values = carried.split(found)
    site = call_site(rest.tags)
    snapshot = eager.Snapshot(values, check=check)
    if schedule.when is True and (schedule.every == 1 or schedule.is_scheduled()):
        snapshot.start_transfer()
    place = Pending(snapshot.is_ready)

    def fetch() -> Iterator[Arrival]:
        known = Schedule(*[np.asarray(x).item() if _jax.is_array(x) else x for x in schedule])
        if known.is_never_due():
            return
        if known.is_scheduled() or (
            (nonfinite or snapshot.holds_nonfinite())
            and outlet.admit(site, known.step, count=snapshot.is_lead)
        ):
            pieces = snapshot.fetch(known.step)
            yield known.step, (place.order(),), rest.restore(pieces, with_host=True)

    def fetch_and_submit() -> None:
        try:
            for step, order, leaves in fetch():
                outlet.pipeline.submit(step, order, leaves, copy=False)
        except Exception as error:
            outlet.pipeline.worker.fail(f"A write of {describe(rest.tags)}", error)

    size_bytes = snapshot.size_bytes + rest.host_bytes
    if outlet.is_exposed and outlet.pipeline.blocks:
        outlet.pipeline.waiting_room.enter(size_bytes + ENTRY_BYTES * len(found), fetch_and_submit)
    else:
        step = schedule.step if isinstance(schedule.step, int) else None
        outlet.pipeline.defer(size_bytes, rest.tags, fetch, step)
