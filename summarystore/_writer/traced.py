"""Writes and taps under a JAX trace. Importing this imports jax."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from summarystore._jax import gradient, primitive
from summarystore._jax.site import Piece, Site
from summarystore._kinds import Content, Tensor
from summarystore._writer import carried, leaves, outlet
from summarystore._writer.leaves import Leaf
from summarystore._writer.outlet import Outlet
from summarystore._writer.passed_over import CallSite
from summarystore._writer.schedule import Schedule, call_site


def write(target: Any, schedule: Schedule, found: Sequence[Leaf]) -> None:
    """`target` is an `Outlet`, or a JAX scalar that holds the handle of one."""
    primitive.send(*_prepare(target, schedule, found))


def tap_gradient(target: Any, schedule: Schedule, tag: str, tree: Any) -> Any:
    """`tree`, rigged to write the gradient of each of its arrays under `tag`/grad."""
    tree, differentiable = gradient.distinct(tree)
    found = []
    for leaf in leaves.flatten({tag: tree}):
        if id(carried.bare(leaf.content.data)) in differentiable:
            # The gradient of an image is no image, but that of a histogram's data gets buckets too.
            if leaf.kind is not Tensor and not leaf.content.reduce:
                leaf = Leaf(leaf.tag, Tensor, Content(leaf.content.data))
            found.append(leaf._replace(tag=f"{tag}/grad{leaf.tag[len(tag) :]}"))
    return gradient.watch(*_prepare(target, schedule, found), tree) if found else tree


def _prepare(target: Any, schedule: Schedule, found: Sequence[Leaf]) -> tuple[Site, list[Any]]:
    check = schedule.on_nonfinite is not False
    rest, values = carried.split(found)
    controls = schedule._asdict()
    if isinstance(target, Outlet):
        target.expose()
    else:
        controls["handle"], target = target, None
    site = call_site(rest.tags)
    nonfinite = check and any(map(carried.holds_nonfinite, found))
    # The file's path is left out of the name, since it may differ from host to host.
    return primitive.prepare(
        repr(site[1:]), _Receiver(target, site, rest), controls, values, nonfinite
    )


@dataclasses.dataclass(frozen=True)
class _Receiver:
    #: None if the writer is an argument of the compiled function.
    closed_over: Outlet | None
    site: CallSite
    rest: carried.Rest

    def admit(self, handle: int | None, step: int, lead: bool) -> bool:
        target = self._outlet(handle)
        return target is not None and target.admit(self.site, step, count=lead)

    def deliver(
        self, handle: int | None, step: int, order: int, pieces: list[Piece], lead: bool
    ) -> None:
        target = self._outlet(handle)
        if target is None:
            return
        rest = self.rest
        if rest.has_names:  # They are looked up now, before the caller can change them.
            target.pipeline.submit(step, (order,), rest.restore(pieces, with_host=lead), copy=False)
            return
        # The step waits for this call, so all work on single leaves is left to the background.
        target.pipeline.defer(
            sum([piece.arrays[0].nbytes for piece in pieces]),
            rest.tags_of(pieces, with_host=lead),
            lambda: [(step, (order,), rest.restore(pieces, with_host=lead))],
            step,
        )

    def fail(self, handle: int | None, error: BaseException) -> None:
        target = self._outlet(handle)
        if target is not None:
            target.pipeline.worker.fail(
                f"A compiled write of {leaves.describe(self.rest.tags)}", error
            )

    def _outlet(self, handle: int | None) -> Outlet | None:
        target = self.closed_over or outlet.find(handle or 0)
        if target is not None and not target.closed:
            return target
        outlet.warn_closed(
            target.handle if target else handle or 0, leaves.describe(self.rest.tags)
        )
        return None
