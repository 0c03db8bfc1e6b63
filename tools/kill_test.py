#!/usr/bin/env python
"""Kills writers at random moments, and checks that nothing acknowledged is lost or wrong.

After SIGKILL, a summary counts as acknowledged once a later flush() has returned. After SIGTERM,
once its write() has. S3 is MinIO if that is on PATH, and otherwise moto; both run on loopback.
"""

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Generator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np

import summarystore as ss

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import servers

# From one record to several chunks; a few of the largest fill a bucket's segment.
SIZES = (0, 7, 1000, 1000, 1000, 100_000, 100_000, 3_000_000)
MAX_LIFE_SECS = 0.6


class Log(NamedTuple):
    path: str
    options: dict[str, str] | None = None


def arrays_at(seed: int, step: int) -> dict[str, np.ndarray]:
    generator = np.random.default_rng([seed, step])
    return {
        "loss": np.asarray(generator.random()),
        "tensor": generator.random(generator.choice(SIZES), np.float32),
        "image": generator.integers(256, size=(2, 32, 32, 3), dtype=np.uint8),
    }


def victim(log: Log, seed: int, must_flush: bool, report: Connection) -> None:
    """Writes for ever, and reports each count of steps that has been acknowledged."""
    chance = random.Random(seed)
    flush_rate = chance.choice([0.03, 0.2, 1.0])
    writer = ss.Writer(log.path, storage_options=log.options, flush_secs=chance.choice([0.02, 30]))
    report.send(0)
    for step in itertools.count():
        arrays = arrays_at(seed, step)
        writer.write(step, {**arrays, "image": ss.Image(arrays["image"])})
        if flushes := chance.random() < flush_rate:
            writer.flush()
        if flushes or not must_flush:
            report.send(step + 1)


def kill_one(log: Log, seed: int, number: signal.Signals) -> int:
    """Returns how many steps the victim had acknowledged."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "summarystore._writer", "s3fs"])
    reports, report = context.Pipe(duplex=False)
    process = context.Process(target=victim, args=(log, seed, number == signal.SIGKILL, report))
    process.start()
    report.close()
    try:
        acknowledged = reports.recv()
        time.sleep(random.Random(f"life {seed}").uniform(0, MAX_LIFE_SECS))
        os.kill(process.pid, number)
        with contextlib.suppress(EOFError):
            while True:
                acknowledged = reports.recv()
        process.join()
    finally:
        process.kill()
    if process.exitcode != -number:
        sys.exit(f"The writer with seed {seed} ended by itself, with status {process.exitcode}.")
    return acknowledged


def check(log: Log, seed: int, acknowledged_steps: int) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    found = set()
    reader = ss.Reader(log.path, storage_options=log.options)
    for step, summaries in itertools.groupby(reader.summaries(), lambda s: s.step):
        expected = arrays_at(seed, step)
        for summary in summaries:
            try:
                array = summary.read()
            except ss.CorruptDataError:
                continue  # Cut off, and said to be. If it was acknowledged, it counts as lost.
            wanted = expected[summary.tag]
            is_exact = array.dtype == wanted.dtype and np.array_equal(array, wanted)
            counts["wrong"] += not is_exact
            counts["doubled"] += (step, summary.tag) in found
            found.add((step, summary.tag))
    promised = set(itertools.product(range(acknowledged_steps), arrays_at(seed, 0)))
    counts.update(acknowledged=len(promised), lost=len(promised - found), read=len(found))
    return counts


def logs(storage: str) -> Generator[Log, None, None]:
    """Yields empty folders, and removes each when the next is asked for."""
    if storage == "disk":
        with tempfile.TemporaryDirectory() as scratch:
            while True:
                yield Log(f"{scratch}/run")
                shutil.rmtree(f"{scratch}/run")
    with servers.serve("minio" if servers.is_installed("minio") else "moto") as server:
        bucket = server.new_bucket()
        for number in itertools.count():
            yield Log(f"{bucket.url}/{number}", bucket.options)
            bucket.empty()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="for each storage (default 200)")
    parser.add_argument("--storage", nargs="+", choices=["disk", "s3"], default=["disk", "s3"])
    parser.add_argument("--signal", choices=["KILL", "TERM"], default="KILL")
    parser.add_argument("--seed", type=int, default=0, help="of the first kill")
    arguments = parser.parse_args()
    number = signal.Signals["SIG" + arguments.signal]
    servers.stay_offline()

    columns = ["acknowledged", "read", "lost", "wrong", "doubled"]
    print(f"| Storage | {number.name}s | " + " | ".join(map(str.title, columns)) + " |")
    print("|---" * 7 + "|")
    failed = False
    for storage in arguments.storage:
        total: collections.Counter[str] = collections.Counter()
        with contextlib.closing(logs(storage)) as folders:
            for seed in range(arguments.seed, arguments.seed + arguments.kills):
                log = next(folders)
                counts = check(log, seed, kill_one(log, seed, number))
                total.update(counts)
                if counts["lost"] or counts["wrong"] or counts["doubled"]:
                    failed = True
                    print(f"{storage}, --seed {seed}: {dict(counts)}", file=sys.stderr)
        cells = " | ".join(f"{total[column]:,}" for column in columns)
        print(f"| {storage} | {arguments.kills} | {cells} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
