"""Times the tab on many statistics, many runs, many items and many segments."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import segments
from tab import TIME_ACTION, started
from werkzeug.wrappers import Request

import summarystore as ss
from summarystore._format import records
from summarystore._storage import Location
from summarystore._write.log import Log
from summarystore_tensorboard import routes
from summarystore_tensorboard.library import Library

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from support import servers
from support.browser import RUNS, SETTLED, link_to
from support.tensorboard import API

STARTS = 5
POLLS = 5

Figures = list[tuple[str, str]]


def write_statistics(logdir: Path, tags: int, steps: int) -> None:
    """Appends the rows directly, as computing ten million of them would take minutes."""
    random, job = np.random.default_rng(0), "1" * 16
    rows = tuple(
        records.Row(tag=f"act/{n // 10}/{n}", dtype="float32", shape=(8, 64), offset=n)
        for n in range(tags)
    )
    log = Log(Location(logdir / "run"), job)
    log.open()
    for step in range(steps):
        peaks = random.uniform(1, 2, (tags, 1)).astype(np.float32)
        values = peaks * np.array([-1, 1, 0.125, 0.5, 0, 0, 0])
        number, now = step * tags, time.time()
        call = records.Call(
            job=job, id=number, count=0, step=step, wall_time=now, clock=now, order=(number,)
        )
        log.add(records.StepStatistics(call=call, rows=rows, values=values))
    log.close()


def write_sweep(logdir: Path, runs: int) -> None:
    random = np.random.default_rng(0)
    for run in range(runs):
        with ss.Writer(logdir / f"group {run // 20}" / f"run {run}") as writer:
            writer.write(0, {"hparams": ss.HParams({"lr": random.random(), "seed": run})})
            for step, values in enumerate(random.random((1000, 7)).tolist()):
                writer.write(step, {f"metric {n}": value for n, value in enumerate(values)})


def write_items(logdir: Path, items: int, batch: int = 1000) -> None:
    random = np.random.default_rng(0)
    pixels = random.integers(0, 256, (batch, 8, 8, 3), np.uint8)
    with ss.Writer(logdir / "run") as writer:
        for step in range(items // batch):
            names = [f"album {step}/photo {n}.png" for n in range(batch)]
            fields = {name: random.random(batch, np.float32) for name in ("psnr", "ssim")}
            writer.write(step, {"out": ss.Image(pixels, names=names, fields=fields)})


def first_screen(logdir: str, **view: object) -> str:
    """The tab's own share of the first screen, then the opening of `view`, then its findings.

    The first run is being checked while `view` opens, as it is for a person who does not wait.
    """
    shares, openings, findings = [], [], []
    for _ in range(STARTS):
        with started(logdir) as (server, page, (_, tab_secs)):
            began = time.perf_counter()
            page.load(link_to(server, alone=True, **view))
            page.wait_for("document.querySelector('main[aria-busy=false]')", every_secs=0.02)
            openings.append(time.perf_counter() - began)
            page.wait_for(f"document.querySelector({SETTLED!r})", every_secs=0.02)
            run = server.json(RUNS)["runs"][0]["label"]
            server.json(API + "findings", run=run)
            findings.append(time.perf_counter() - began)
            shares.append(tab_secs)
    return (
        f"{np.median(shares):.2f} s ({min(shares):.2f} to {max(shares):.2f}); "
        f"{np.median(openings):.2f} s; {np.median(findings):.2f} s"
    )


def statistics(scratch: str, scale: float) -> Figures:
    tags, steps = 1000, int(10_000 * scale)
    write_statistics(Path(scratch), tags, steps)
    work = f"{tags:,} tags × {steps:,} steps of statistics: first screen; one tag's map; findings"
    return [(work, first_screen(scratch, tag="act/50/500"))]


def sweep(scratch: str, scale: float) -> Figures:
    runs = int(200 * scale)
    write_sweep(Path(scratch), runs)
    work = f"{runs} runs: first screen; their table; all their findings"
    return [(work, first_screen(scratch, view="runs"))]


def gallery(scratch: str, scale: float) -> Figures:
    items = int(1_000_000 * scale)
    write_items(Path(scratch), items)
    with started(scratch) as (server, page, _):
        began = time.perf_counter()
        page.load(link_to(server, alone=True, tag="out"))
        page.wait_for(f"document.querySelector({SETTLED!r})", every_secs=0.02)
        figures = [
            (f"A gallery of {items:,} items: opening", f"{time.perf_counter() - began:.2f} s")
        ]
        for work, field in [("sorting by a field", "psnr"), ("sorting by another", "ssim")]:
            ms = page.evaluate(f"({TIME_ACTION})([{field!r}, 'Sort by'])")
            figures.append((f"... {work}", f"{ms / 1000:.2f} s"))
    return figures


def poll(scratch: str, scale: float) -> Figures:
    """In this process, so that the CPU time is not that of TensorBoard's own loader."""
    count = int(5000 * scale)
    with servers.serve("minio") as server:
        bucket = server.new_bucket()
        segments.upload(bucket, segments.written(count + 1, 1, 256)[:-1])
        os.environ.update(bucket.environment)
        library, secs = Library(bucket.url), []
        for _ in range(1 + POLLS):
            library._fresh_until = 0  # Otherwise a poll so soon after another would not look.
            began = time.process_time()
            assert b'"run"' in routes.answer(library, "runs", Request.from_values()).data
            secs.append(time.process_time() - began)
    work = f"A poll that finds nothing in {count:,} segments of a live log on MinIO"
    return [(work, f"{np.median(secs[1:]):.3f} s of CPU")]


def main() -> None:
    works: dict[str, Callable[[str, float], Figures]] = {
        work.__name__: work for work in (statistics, sweep, gallery, poll)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="of each log's size")
    parser.add_argument("--only", choices=works)
    arguments = parser.parse_args()
    servers.stay_offline()
    print("| The tab | Time |\n|---|---|")
    for name in [arguments.only] if arguments.only else works:
        with tempfile.TemporaryDirectory() as scratch:
            for work, figure in works[name](scratch, arguments.scale):
                print(f"| {work} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
