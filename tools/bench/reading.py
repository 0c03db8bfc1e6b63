"""What the reader's answers cost on large logs: statistics, and a million items.

The logs are made from records directly, which gives the writer's files sooner. Each piece of work
runs in a process of its own, and includes opening the log. CPU time, the peak of resident memory
and bytes read are counted from after the imports.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from summarystore._format import codecs, dtypes
from summarystore._format.records import Array, Box, Call, Chunk, Row, StepStatistics
from summarystore._storage import Location
from summarystore._write.log import Log

_MEASURE = """
import contextlib, io, json, re, sys, time
import summarystore as ss
from summarystore import Reader
from summarystore._cli import main
import tensorboard.compat.proto.event_pb2

def now(memory):
    text = open("/proc/self/status").read() + open("/proc/self/io").read()
    kib, read = (int(re.search(name + r":\\s*(\\d+)", text)[1]) for name in (memory, "rchar"))
    return time.process_time(), kib * 1024, read

open("/proc/self/clear_refs", "w").write("5")  # Forgets the peak so far.
path, before = sys.argv[1], now("VmRSS")
with contextlib.redirect_stdout(io.StringIO()):
    result = eval(sys.argv[2])
print(json.dumps([after - start for after, start in zip(now("VmHWM"), before)]))
"""
_JOB = "0" * 16
_BATCH = 64


def _call(step: int, count: int, calls_a_step: int = 1) -> Call:
    clock, number = 1.7e9 + step, step * calls_a_step
    return Call(
        job=_JOB, id=number, count=count, step=step, wall_time=clock, clock=clock, order=(number,)
    )


def write_statistics(folder: Path, tags: int, steps: int) -> None:
    """One tag starts to grow 60 steps before the end, and 10 later all after it hold NaN."""
    rng, log = np.random.default_rng(0), Log(Location(folder), _JOB)
    rows = tuple(
        Row(tag=f"act/layer_{n}", dtype="float32", shape=(8, 512), offset=n) for n in range(tags)
    )
    log.open()
    for step in range(steps):
        values = np.zeros((tags, 7))
        values[:, :4] = rng.normal([-4, 4, 0, 1], 0.05, (tags, 4)).astype(np.float32)
        values[tags // 2, :4] *= 4.0 ** min(10, max(0, step - steps + 60))
        values[tags // 2 :, 5] = step >= steps - 50
        log.add(StepStatistics(call=_call(step, 0, tags), rows=rows, values=values))
    log.close()


def write_items(folder: Path, items: int) -> None:
    """Batches of named 32 x 32 PNGs, with a score each."""
    rng, log = np.random.default_rng(0), Log(Location(folder), _JOB)
    size = (1, 32, 32, 3)
    png = codecs.encode(codecs.PNG, rng.integers(0, 32, size[1:], np.uint8))
    log.open()
    for step in range(items // _BATCH):
        photos = Array(
            call=_call(step, 1),
            tag="out",
            kind="image",
            dtype="uint8",
            shape=(_BATCH, *size[1:]),
            batch=True,
            attrs={},
            members=("fields/psnr",),
        )
        for item in range(_BATCH):
            names = (f"photos/{step * _BATCH + item:07d}.png",)
            box = Box(start=(item, 0, 0, 0), size=size, codec=codecs.PNG, names=names)
            log.add(Chunk(array=photos, box=box, data=png))
        scores = photos.replace(dtype="float32", shape=(_BATCH,), member="fields/psnr", members=())
        data = dtypes.as_bytes(rng.normal(30, 5, _BATCH).astype(np.float32))
        box = Box(start=(0,), size=(_BATCH,), codec=codecs.RAW)
        log.add(Chunk(array=scores, box=box, data=data))
    log.close()


def measure(folder: Path, work: str) -> tuple[float, int, float]:
    """The CPU seconds, the peak of memory, and the share of the log that was read."""
    command = [sys.executable, "-c", _MEASURE, str(folder), work]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    seconds, memory, read = json.loads(output)
    return seconds, memory, read / _size(folder)


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def statistics(folder: Path, tags: int, steps: int) -> None:
    if not folder.exists():
        write_statistics(folder, tags, steps)
    print(f"{tags:,} tags x {steps:,} steps: {_size(folder) / tags / steps:.1f} bytes a row")
    print(f"The nine columns of all tags' `statistics` are {tags * steps * 72 / 1e6:,.0f} MB.\n")
    print("| Work | CPU | Memory | Bytes read |\n|---|---|---|---|")
    works = {
        "`statistics` of all tags": "(r := Reader(path)).statistics(r.tags())",
        "`statistics` of one tag": f"Reader(path).statistics('act/layer_{tags // 3}')",
        "`first_nonfinite`": "Reader(path).first_nonfinite()[0]",
        "`summarystore nans`": "main(['nans', path])",
        "`describe` and `steps`": "((r := Reader(path)).describe(), r.steps())",
    }
    for name, work in works.items():
        seconds, memory, share = measure(folder, work)
        print(f"| {name} | {seconds:.2f} s | {memory / 1e6:,.0f} MB | {share:.1%} |", flush=True)


def results(folder: Path, items: int) -> None:
    if not folder.exists():
        write_items(folder, items)
    print(f"\n{items:,} items: {_size(folder) / 1e9:.2f} GB\n")
    print("| Work | CPU | Memory an item | Bytes read |\n|---|---|---|---|")
    works = {"Opening": "Reader(path)"}
    works |= {f"`{name}`": f"Reader(path).{name}('out')" for name in ("done", "table")}
    for name, work in works.items():
        seconds, memory, share = measure(folder, work)
        print(f"| {name} | {seconds:.2f} s | {memory / items:.0f} B | {share:.2%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tags", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="a folder to keep the logs in, and reuse them")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        if arguments.steps:
            statistics(folder / "statistics", arguments.tags, arguments.steps)
        if arguments.items:
            results(folder / "items", arguments.items)


if __name__ == "__main__":
    main()
