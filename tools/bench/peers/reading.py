"""Getting data back out. The logs are in the page cache for every side alike."""

import atexit
import contextlib
import csv as csv_module
import functools
import io
import multiprocessing
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from harness import OURS, Clock, Side, Work, process_counter
from material import BATCH, TENSOR_MB, activations, expect, loss, photos

import summarystore as ss

LOG = Path(tempfile.gettempdir(), f"summarystore-bench-log-{os.getpid()}")


def _making(fill: Callable[[], None]) -> Callable[[], None]:
    def prepare() -> None:
        LOG.mkdir()
        atexit.register(shutil.rmtree, LOG)
        fill()

    return prepare


def _warm() -> None:
    for path in LOG.iterdir():
        with open(path, "rb", buffering=0) as file:
            while file.read(8 << 20):
                pass


def _extract(folder: Path, clock: Clock) -> None:
    extract = ss.extract
    _warm()
    with clock:
        extract(LOG, folder)


def _check_csv(path: Path, count: int) -> None:
    with open(path, newline="") as file:
        rows = [(int(row["step"]), np.float32(row["value"])) for row in csv_module.DictReader(file)]
    expect([sorted(rows)], [[(step, np.float32(loss(step))) for step in range(count)]])


def _our_csv(folder: Path, count: int, clock: Clock) -> None:
    _extract(folder, clock)
    _check_csv(folder / "scalars.csv", count)


def _accumulator_csv(folder: Path, count: int, clock: Clock) -> None:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with clock, open(folder / "scalars.csv", "w", newline="") as file:
        accumulator = EventAccumulator(str(LOG), size_guidance={"scalars": 0}).Reload()
        rows = csv_module.writer(file)
        rows.writerow(["tag", "step", "wall_time", "value"])
        for tag in accumulator.Tags()["scalars"]:
            rows.writerows((tag, e.step, e.wall_time, e.value) for e in accumulator.Scalars(tag))
    _check_csv(folder / "scalars.csv", count)


def _tbparse_csv(folder: Path, count: int, clock: Clock) -> None:
    from tbparse import SummaryReader

    with clock:
        frame = SummaryReader(str(LOG), extra_columns={"wall_time"}).scalars
        frame.to_csv(folder / "scalars.csv", index=False)
    _check_csv(folder / "scalars.csv", count)


def _write_scalars(log: Path, count: int) -> None:
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(log), max_queue=10_000) as writer:
        for step in range(count):
            writer.add_scalar(f"loss/{step % 10}", loss(step), step)


def csv(scale: float) -> Work:
    count = round(200_000 * scale)

    def fill() -> None:
        # In a process of its own, since tensorboardX loads torch and would add to our peak.
        process = multiprocessing.Process(target=_write_scalars, args=(LOG, count))
        process.start()
        process.join()

    sides = [
        Side(OURS, _our_csv),
        Side("EventAccumulator, with TensorFlow", _accumulator_csv, goal=3),
        Side("tbparse", _tbparse_csv, goal=3),
    ]
    title = "200,000 scalars from tensorboardX, to CSV"
    return Work(title, "scalars/s", count, 1, sides, prepare=_making(fill))


def _write(values: Iterable[dict[str, Any]]) -> None:
    with ss.Writer(LOG, max_queue_bytes=64 << 20) as writer:
        for step, value in enumerate(values):
            writer.write(step, value)


def _our_tensors(folder: Path, count: int, clock: Clock) -> None:
    _extract(folder, clock)
    expect(map(np.load, (folder / "x").iterdir()), [activations()] * count)


def _copy(folder: Path, count: int, clock: Clock) -> None:
    _warm()
    with clock:
        subprocess.run(["cp", "--reflink=never", *LOG.iterdir(), folder], check=True)
    expect((len(ss.Reader(folder).summaries()),), (count,))


def extract_tensors(scale: float) -> Work:
    count = round(64 * scale)
    fill = functools.partial(_write, [{"x": activations()}] * count)
    sides = [Side(OURS, _our_tensors), Side("`cp` and sync", _copy, goal=0.7)]
    return Work("Extracting tensors", "MB/s", count, TENSOR_MB, sides, prepare=_making(fill))


@functools.cache
def _pngs() -> list[bytes]:
    first = ss.Reader(LOG).get("x", 0)
    return [first.encoded(number) for number in range(BATCH)]


def _check_pngs(folder: Path, count: int) -> None:
    files = ((folder / "x" / f"{number}.png").read_bytes() for number in range(count))
    if not all(file == _pngs()[number % BATCH] for number, file in enumerate(files)):
        raise AssertionError("An extracted PNG differs from the stored one.")


def _our_pngs(folder: Path, count: int, clock: Clock) -> None:
    _extract(folder, clock)
    _check_pngs(folder, count)


def _pngs_from_memory(folder: Path, count: int, clock: Clock) -> None:
    files = _pngs()
    with clock:
        os.mkdir(folder / "x")
        for number in range(count):
            with open(f"{folder}/x/{number}.png", "wb") as file:
                file.write(files[number % BATCH])
    _check_pngs(folder, count)


def extract_pngs(scale: float) -> Work:
    count = round(10_000 * scale)
    ids = [np.arange(first, min(first + BATCH, count)) for first in range(0, count, BATCH)]
    fill = functools.partial(_write, ({"x": ss.Image(photos()[: len(i)], ids=i)} for i in ids))
    sides = [Side(OURS, _our_pngs), Side("writing them from memory", _pngs_from_memory, goal=0.6)]
    return Work("Extracting 10,000 stored PNGs", "files/s", count, 1, sides, prepare=_making(fill))


def _our_ls(folder: Path, count: int, clock: Clock) -> None:
    from summarystore._cli import main

    with contextlib.redirect_stdout(io.StringIO()) as listing:
        main(["ls", str(LOG)])  # Imports read files too.
        with clock:
            before = process_counter("io", "rchar")
            main(["ls", str(LOG)])
            read_bytes = process_counter("io", "rchar") - before
    expect((f"layer{n}" in listing.getvalue() for n in range(100)), [True] * 100)
    clock.figure = 100 * read_bytes / sum(path.stat().st_size for path in LOG.iterdir())


def ls(scale: float) -> Work:
    count = round(205 * scale)
    layers = {
        f"layer{n}": part
        for n, part in enumerate(np.split(np.tile(activations(), (2, 1))[:6400], 100))
    }
    fill = functools.partial(_write, [{"loss": 1.0, **layers}] * count)
    title = "`ls` on a closed 5 GiB run: bytes read"
    sides = [Side(OURS, _our_ls)]
    return Work(title, "%", count, 1, sides, lower_is_better=True, limit=1, prepare=_making(fill))
