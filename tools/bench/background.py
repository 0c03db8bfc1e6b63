"""What small values cost in CPU time: each array of a pytree, and each eager scalar.

The caller's thread and the writer's background are counted apart. The log goes to a local disk.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np

import summarystore as ss

_LEAVES = 300


def pytrees(dtype: type, elements: int) -> Callable[[ss.Writer], int]:
    rng = np.random.default_rng(0)
    trees = [
        {f"layer{n}": rng.normal(size=elements).astype(dtype) for n in range(_LEAVES)}
        for _ in range(20)
    ]

    def write(writer: ss.Writer) -> int:
        for step, tree in enumerate(trees):
            writer.write(step, {"params": tree})
        return len(trees) * _LEAVES

    return write


def scalars(writer: ss.Writer) -> int:
    count = 50_000
    for step in range(count):
        writer.write(step, {"loss": 1 / (step + 1)})
    return count


def measure(write: Callable[[ss.Writer], int]) -> tuple[float, float, float, float]:
    """Return for each value the microseconds in all, in the caller and behind it, and its bytes."""
    with tempfile.TemporaryDirectory() as folder:
        with ss.Writer(folder) as writer:
            process, thread = time.process_time(), time.thread_time()
            count = write(writer)
        total, caller = time.process_time() - process, time.thread_time() - thread
        assert len(ss.Reader(folder).summaries()) == count
        size_bytes = sum(file.stat().st_size for file in Path(folder).iterdir())
    scale = 1e6 / count
    return total * scale, caller * scale, (total - caller) * scale, size_bytes / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="the best of so many is shown")
    rounds = parser.parse_args().rounds
    works = {
        f"One of {_LEAVES} float32 arrays of 256 elements": pytrees(np.float32, 256),
        f"One of {_LEAVES} bfloat16 arrays of 1,024 elements": pytrees(ml_dtypes.bfloat16, 1024),
        "An eager scalar": scalars,
    }
    print("| Value | Caller | Background | Stored |\n|---|---|---|---|")
    for title, write in works.items():
        _, caller, background, size_bytes = min(measure(write) for _ in range(rounds))
        print(f"| {title} | {caller:.1f} µs | {background:.1f} µs | {size_bytes:,.0f} bytes |")


if __name__ == "__main__":
    main()
