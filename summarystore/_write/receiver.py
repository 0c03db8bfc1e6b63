"""The writer's end of a write that comes from a device. Nothing here raises."""

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

from summarystore._format.records import Call
from summarystore._jax.pending import Execution, Site, Transfer
from summarystore._kinds import members
from summarystore._write import handles, names
from summarystore._write.destination import ENTRY_BYTES, Destination
from summarystore._write.parts import Held, Written
from summarystore._write.pipeline import Fetch
from summarystore._write.reports import CallSite


class Receiver:
    def __init__(self, call_site: CallSite, held: Sequence[Held], wall_time: float | None) -> None:
        self.call_site, self._held, self.wall_time = call_site, held, wall_time
        self.tags = call_site[2]
        self._has_names = any(each.value.names is not None for each in held)

    def admit(self, writer: Any, step: int, lead: bool) -> bool:
        destination = handles.resolve(writer, self.tags)
        return bool(destination and destination.reports.admit(self.call_site, step, count=lead))

    def fail(self, writer: Any, step: int | None, error: BaseException) -> None:
        if destination := handles.resolve(writer, self.tags):
            destination.reports.fail(self.tags, step, error)

    def queue_bytes(self, writer: Any) -> int:
        return handles.smallest_queue_bytes() if writer is None else writer.options.max_queue_bytes

    def deliver(self, execution: Execution) -> None:
        """The step waits for this, so all work on single values is left to the worker."""

        def ids(position: int, member: int) -> list[Any]:
            return [p.arrays[member] for p in execution.pieces if p.position == position]

        if destination := handles.resolve(execution.writer, self.tags):
            written = self._written(destination, execution, self._frozen(ids), time.time())
            _overtake(destination, written)

    def submit(self, transfer: Transfer) -> None:
        if transfer.writer is not None:
            destination = handles.resolve(transfer.writer, self.tags)
        elif destination := handles.likeliest():
            destination.holds_strays = True
        else:
            destination = handles.resolve(-1, self.tags)
        if destination is None:
            return
        frozen: dict[Site, Sequence[Held] | None] = {}
        for site in transfer.sites:
            receiver: Any = site.receiver
            try:
                if receiver._has_names:
                    frozen[site] = receiver._frozen(functools.partial(transfer.ids, site))
            except (Exception, SystemExit) as error:
                destination.reports.tell_failure(receiver.tags, site.fixed.get("step"), error)
                frozen[site] = None  # It is noted once the device has said at which step.
        fetch = functools.partial(_fetch, destination, transfer, frozen, time.time())
        size_bytes = transfer.size_bytes + ENTRY_BYTES * transfer.summaries
        if not destination.put(lambda: Fetch(fetch), size_bytes):
            # Only the device knows what was due, and so what has been lost.
            transfer.forget_values()
            destination.put(lambda: Fetch(functools.partial(fetch, is_dropped=True)), 0)

    def _frozen(self, ids: Any) -> Sequence[Held]:
        """`ids(position, member)` gives the parts of one array of a slot."""
        if not self._has_names:
            return self._held
        frozen, position = [], 0
        for held in self._held:
            member = held.carried.index(members.IDS) if members.IDS in held.carried else 0
            value = names.frozen(held.value, functools.partial(ids, position, member))
            frozen.append(held._replace(value=value))
            position += bool(held.carried)
        return frozen

    def _written(
        self, destination: Destination, found: Execution, held: Sequence[Held], clock: float
    ) -> Written:
        site = found.site
        if "step" in site.controls:
            destination.reports.check_step(self.tags[0], found.step)
        times = clock if self.wall_time is None else self.wall_time, clock
        identity = destination.job, found.call, len(held), found.step
        call = Call(*identity, *times, found.order, found.at, found.host, site.ignores_inf)
        return Written(call, found.measured, held, found.with_host, found.pieces, site.slots)


def _overtake(destination: Destination, written: Written) -> None:
    arrays = [array for piece in written.pieces for array in piece.arrays]
    size_bytes = sum([array.nbytes for array in arrays]) + ENTRY_BYTES * max(1, len(arrays))
    if not destination.put(lambda: [written], size_bytes, overtake=True):
        destination.reports.drop(written.tags(), written.call.step)


def _fetch(
    destination: Destination,
    transfer: Transfer,
    frozen: Mapping[Site, Sequence[Held] | None],
    clock: float,
    is_dropped: bool = False,
) -> list[Written]:
    found = []
    try:
        for execution in transfer.fetch():
            receiver: Any = execution.site.receiver
            held = frozen.get(execution.site, receiver._held)
            target: Destination | None = destination
            if transfer.writer is None:
                target = handles.resolve(execution.writer, receiver.tags)
            if target is None:
                continue
            if held is None:
                target.reports.note_failure(receiver.tags, execution.step)
                continue
            written = receiver._written(target, execution, held, clock)
            if is_dropped:
                target.reports.drop(written.tags(), execution.step)
            elif target is destination:
                found.append(written)
            else:
                _overtake(target, written)
    except Exception as error:  # Most likely the step itself has failed.
        tags = [tag for site in transfer.sites for tag in site.receiver.tags]
        destination.reports.fail(tags, transfer.sites[0].fixed.get("step"), error)
    return found
