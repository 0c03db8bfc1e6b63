"""Times the sides of one work, and turns the times into rows."""

import contextlib
import dataclasses
import gc
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

OURS = "summarystore"


class Clock:
    """A side wraps what counts in `with clock:`. Files are synced before the clock stops."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.seconds = 0.0
        self.figure: float | None = None
        """Set by a side whose figure is not the rate of what the clock timed."""
        self.stored_bytes = 0
        self.peak_mib = 0

    def __enter__(self) -> None:
        gc.collect()
        os.sync()
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        self._start = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        os.sync()
        self.seconds = time.perf_counter() - self._start
        self.stored_bytes = sum(p.stat().st_size for p in self.folder.rglob("*") if p.is_file())
        self.peak_mib = process_counter("status", "VmHWM") >> 10


def process_counter(file: str, name: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


@dataclasses.dataclass(frozen=True)
class Side:
    """`run(folder, count, clock)` does the work `count` times, then checks what it wrote."""

    name: str
    run: Callable[[Path, int, Clock], None]
    goal: float | None = None
    """The ratio to this side that summarystore should reach."""
    share: float = 1.0
    """A slow side does only this share of the work."""
    size_goal: float | None = None
    """The most that summarystore's bytes may be, as a multiple of this side's."""


@dataclasses.dataclass(frozen=True)
class Work:
    """The first side is ours. Each of the `count` repeats is `amount` of `unit`."""

    title: str
    unit: str
    count: int
    amount: float
    sides: list[Side]
    lower_is_better: bool = False
    limit: float | None = None
    """The most that our own figure may be."""
    prepare: Callable[[], None] = lambda: None


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="summarystore-bench-"))
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def _measure(work: Work, side: Side) -> tuple[float, float, Clock]:
    """The side's figure, and the bytes that it stored for each repeat."""
    count = max(1, round(work.count * side.share))
    with scratch() as folder:
        side.run(folder, count, clock := Clock(folder))
    figure = count * work.amount / clock.seconds if clock.figure is None else clock.figure
    return figure, clock.stored_bytes / count, clock


def _spell(figure: float, unit: str) -> str:
    return f"{figure:,.0f} {unit}" if figure >= 100 else f"{figure:.3g} {unit}"


def _yes(met: bool) -> str:
    return "yes" if met else "**no**"


def compare(work: Work, rounds: int) -> list[list[str]]:
    work.prepare()
    results = [[_measure(work, side)[:2] for side in work.sides] for _ in range(rounds)]
    best = min if work.lower_is_better else max
    (ours, our_bytes), *others = map(best, zip(*results, strict=True))
    rows = []
    if work.limit is not None:
        rows.append(["", "", f"under {work.limit:g} {work.unit}", _yes(ours < work.limit)])
    for side, (figure, stored) in zip(work.sides[1:], others, strict=True):
        ratio = figure / ours if work.lower_is_better else ours / figure
        goal = ["", ""] if side.goal is None else [f"{side.goal:g}×", _yes(ratio >= side.goal)]
        rows.append([f"{side.name}: {_spell(figure, work.unit)}", f"{ratio:.2f}×", *goal])
        if side.size_goal is not None:
            ratio = our_bytes / stored
            goal = [f"at most {side.size_goal:g}×", _yes(ratio <= side.size_goal)]
            rows.append([f"{side.name}: bytes stored", f"{ratio:.2f}×", *goal])
    first = [work.title, _spell(ours, work.unit)]
    return [(["", ""] if number else first) + row for number, row in enumerate(rows)]


def alone(work: Work, rounds: int) -> dict[str, Any]:
    work.prepare()
    clock = min((_measure(work, work.sides[0])[2] for _ in range(rounds)), key=lambda c: c.seconds)
    return {"title": work.title, "seconds": clock.seconds, "peak": clock.peak_mib}
