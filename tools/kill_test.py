#!/usr/bin/env python
"""Kills writers at random moments, and checks that nothing acknowledged is lost or wrong.

After SIGKILL, a summary counts as acknowledged once a later flush() has returned. After SIGTERM,
once its write() has.

With --resume, one job is killed again and again instead, and each time skips what `Reader.done`
lists. In the end `extract --one-per-name` must give every input once, with its own score, and
exit 0.

With --outage, storage fails instead of the process, for longer than the writer's deadline, and then
comes back. S3 is behind a proxy that gives errors or no answer. The disk is made full by a limit on
the size of the job's files, so the kernel cuts a write short. All that write() accepted must be
there in the end, and nothing that it refused.

S3 is MinIO if that is on PATH, and otherwise moto; both run on loopback.
"""

import argparse
import collections
import contextlib
import csv
import functools
import itertools
import logging
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Generator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

import summarystore as ss

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import servers
from support.proxy import Proxy

# From one record to several chunks; a few of the largest fill a bucket's segment.
SIZES = (0, 7, 1000, 1000, 1000, 100_000, 100_000, 3_000_000)
MAX_LIFE_SECS = 0.6
SIDE = 256
PRELOADED = ["summarystore._write", "summarystore._read", "s3fs", "PIL.Image", "pytest"]
INPUTS_PER_KILL = 40
DEADLINE_SECS = 1.0
STEPS_AFTER_OUTAGE = 20
REFUSALS = 2  # An outage ends once so many writes have been refused.


class Log(NamedTuple):
    path: str
    options: dict[str, str] | None = None
    proxy: Proxy | None = None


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


def kill(
    job: Callable[..., None],
    arguments: tuple[Any, ...],
    wait: Callable[[Connection], list[Any]],
    number: signal.Signals | None,
) -> list[Any]:
    """Starts a job, and signals it once `wait` returns. Returns all that it has reported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    reports, report = context.Pipe(duplex=False)
    process = context.Process(target=job, args=(*arguments, report))
    process.start()
    report.close()
    try:
        heard = wait(reports)
        if number:
            os.kill(process.pid, number)
        with contextlib.suppress(EOFError):
            while True:
                heard.append(reports.recv())
        process.join()
    finally:
        process.kill()
    if process.exitcode != -(number or 0):
        sys.exit(
            f"The job with seed {arguments[1]} ended by itself, with status {process.exitcode}."
        )
    return heard


def kill_one(log: Log, seed: int, number: signal.Signals) -> collections.Counter[str]:
    def wait(reports: Connection) -> list[int]:
        heard = [reports.recv()]
        time.sleep(random.Random(f"life {seed}").uniform(0, MAX_LIFE_SECS))
        return heard

    heard = kill(victim, (log, seed, number == signal.SIGKILL), wait, number)
    return check(log, seed, range(heard[-1]))


def outlasting_job(log: Log, seed: int, report: Connection) -> None:
    """Writes until it has been refused and then accepted again, and reports each step's fate."""
    os.environ["SUMMARYSTORE_RETRY_SECS"] = str(DEADLINE_SECS)
    logging.disable(logging.WARNING)
    chance = random.Random(seed)
    flush_rate = chance.choice([0.0, 0.1])
    writer = ss.Writer(
        log.path, storage_options=log.options, flush_secs=0.02, max_queue_bytes=16 << 20
    )
    report.send(os.getpid())
    steps_left, refusals = None, 0
    for step in itertools.count():
        arrays = arrays_at(seed, step)
        try:
            writer.write(step, {**arrays, "image": ss.Image(arrays["image"])})
        except ss.SummaryStoreError:
            # Smaller writes may still fit, so the job must not end before the outage does.
            refusals += 1
            steps_left = STEPS_AFTER_OUTAGE if refusals >= REFUSALS else None
            report.send((step, False))
            continue
        report.send((step, True))
        if chance.random() < flush_rate:
            with contextlib.suppress(ss.SummaryStoreError):
                writer.flush()
        if steps_left is not None and not (steps_left := steps_left - 1):
            break
    os.environ["SUMMARYSTORE_RETRY_SECS"] = "300"  # A slow machine is no second outage.
    writer.close()


def interrupt_storage(log: Log, seed: int) -> collections.Counter[str]:
    chance = random.Random(f"outage {seed}")

    def wait(reports: Connection) -> list[tuple[int, bool]]:
        process = reports.recv()
        heard = [reports.recv() for _ in range(chance.randrange(10))]
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if log.proxy:
            log.proxy.outage = chance.choice([503, 522, 403, "reset", "lose_ack", "silent"])
        else:
            used = sum(file.stat().st_size for file in Path(log.path).iterdir())
            full = used + chance.randrange(1 << 20)
            resource.prlimit(process, resource.RLIMIT_FSIZE, (full, limits[1]))
        while sum(not is_accepted for _, is_accepted in heard) < REFUSALS:
            heard.append(reports.recv())
        if log.proxy:
            log.proxy.outage = None
        else:
            resource.prlimit(process, resource.RLIMIT_FSIZE, limits)
        return heard

    heard = kill(outlasting_job, (log._replace(proxy=None), seed), wait, None)
    counts = check(log, seed, [step for step, is_accepted in heard if is_accepted])
    counts["refused"] = sum(not is_accepted for _, is_accepted in heard)
    counts["wrong"] += counts["read"] > counts["acknowledged"]
    counts["wrong"] += len(ss.Reader(log.path, storage_options=log.options).verify())
    return counts


def check(log: Log, seed: int, acknowledged_steps: Collection[int]) -> collections.Counter[str]:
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
    promised = set(itertools.product(acknowledged_steps, arrays_at(seed, 0)))
    counts.update(acknowledged=len(promised), lost=len(promised - found), read=len(found))
    return counts


def photo_of(number: int) -> np.ndarray:
    generator = np.random.default_rng(number)
    return generator.integers(256, size=(*generator.integers(1, SIDE + 1, 2), 3), dtype=np.uint8)


def score_of(number: int) -> float:
    return float(photo_of(number).mean())


def resuming_job(log: Log, seed: int, inputs: int, finishes: bool, report: Connection) -> None:
    """Does what is not done yet, in batches of its own size and from step 0, as a new job would."""
    chance = random.Random(seed)
    size, flush_rate = chance.choice([3, 8, 16]), chance.choice([0.0, 0.3, 1.0])
    names = [f"{number // 100}/{number}.png" for number in range(inputs)]
    with ss.Writer(log.path, storage_options=log.options, flush_secs=0.02) as writer:
        done = ss.Reader(log.path, storage_options=log.options, live=True).done("out")
        to_do = [number for number, name in enumerate(names) if name not in done]
        for step, first in enumerate(range(0, len(to_do), size)):
            ids = to_do[first : first + size]
            photos = list(map(photo_of, ids))
            fields = {"score": np.array(list(map(score_of, ids)))}
            values = {
                "in": ss.Image(
                    [photo[..., :1] for photo in photos], names=names, ids=np.array(ids)
                ),
                "out": ss.Image(photos, names=names, ids=np.array(ids), fields=fields),
                "batch": len(ids),
            }
            writer.write(step, values)
            report.send(first + len(ids))
            if chance.random() < flush_rate:
                writer.flush()
        report.send(None)
        while not finishes:
            signal.pause()


def kill_and_resume(
    log: Log, seed: int, kills: int, number: signal.Signals
) -> collections.Counter[str]:
    inputs = INPUTS_PER_KILL * (kills + 1)

    def wait(life: int, reports: Connection) -> list[Any]:
        """Goes by the work done, so that a fast machine still has some left for every life."""
        chance = random.Random(f"life {life}")
        quota = chance.uniform(0, 2 * INPUTS_PER_KILL)
        while (written := reports.recv()) is not None and written < quota:
            pass
        time.sleep(chance.uniform(0, 0.02))
        return []

    for life in range(seed, seed + kills):
        kill(resuming_job, (log, life, inputs, False), functools.partial(wait, life), number)
    kill(resuming_job, (log, seed + kills, inputs, True), lambda _: [], None)
    return check_dataset(log, inputs)


def check_dataset(log: Log, inputs: int) -> collections.Counter[str]:
    counts = collections.Counter(inputs=inputs)
    counts["torn"] = len(ss.Reader(log.path, storage_options=log.options).losses)
    options = [f"--storage-option={key}={value}" for key, value in (log.options or {}).items()]
    with tempfile.TemporaryDirectory() as out:
        command = ["-m", "summarystore", "extract", log.path, out, "--one-per-name", *options]
        result = subprocess.run([sys.executable, *command], capture_output=True, text=True)
        if result.returncode:
            print(result.stdout, result.stderr, file=sys.stderr)
        counts["exit"] = result.returncode
        with open(f"{out}/out/metadata.csv", newline="") as file:
            rows = list(csv.DictReader(file))
        scores = {row["file_name"]: float(row["score"]) for row in rows}
        counts["extracted"] = len(list(Path(out, "out").rglob("*.png")))
        counts["doubled"] = max(len(rows), counts["extracted"]) - len(scores)
        for number in range(inputs):
            name, photo = f"{number // 100}/{number}.png", photo_of(number)
            if name not in scores or not Path(out, "in", name).exists():
                counts["lost"] += 1
                continue
            with PIL.Image.open(Path(out, "out", name)) as found:
                counts["wrong"] += not np.array_equal(found, photo) or scores[name] != score_of(
                    number
                )
    return counts


def logs(storage: str, *, proxied: bool) -> Generator[Log, None, None]:
    """Yields empty folders, and removes each when the next is asked for."""
    if storage == "disk":
        with tempfile.TemporaryDirectory() as scratch:
            while True:
                yield Log(f"{scratch}/run")
                shutil.rmtree(f"{scratch}/run")
    with servers.serve("minio" if servers.is_installed("minio") else "moto") as server:
        bucket = server.new_bucket()
        with Proxy(bucket) if proxied else contextlib.nullcontext() as proxy:
            for number in itertools.count():
                yield Log(
                    f"{bucket.url}/{number}", (proxy.bucket if proxy else bucket).options, proxy
                )
                bucket.empty()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--kills", type=int, help="for each storage (200; with --resume, 50; with --outage, 10)"
    )
    parser.add_argument("--storage", nargs="+", choices=["disk", "s3"], default=["disk", "s3"])
    parser.add_argument("--signal", choices=["KILL", "TERM"], default="KILL")
    parser.add_argument("--seed", type=int, default=0, help="of the first kill")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--resume", action="store_true", help="kill one job that resumes")
    mode.add_argument("--outage", action="store_true", help="have storage fail, and come back")
    arguments = parser.parse_args()
    arguments.kills = arguments.kills or (
        50 if arguments.resume else 10 if arguments.outage else 200
    )
    number = signal.Signals["SIG" + arguments.signal]
    servers.stay_offline()

    columns = ["acknowledged", "read", "lost", "wrong", "doubled"]
    if arguments.resume:
        columns = ["inputs", "torn", "extracted", "lost", "wrong", "doubled", "exit"]
    if arguments.outage:
        columns.insert(0, "refused")
    print(
        f"| Storage | {'Outage' if arguments.outage else number.name}s | "
        + " | ".join(map(str.title, columns))
        + " |"
    )
    print("|---" * (2 + len(columns)) + "|")
    seeds, failed = range(arguments.seed, arguments.seed + arguments.kills), False
    for storage in arguments.storage:
        total: collections.Counter[str] = collections.Counter()
        with contextlib.closing(logs(storage, proxied=arguments.outage)) as folders:
            for seed in [arguments.seed] if arguments.resume else seeds:
                if arguments.resume:
                    counts = kill_and_resume(next(folders), seed, arguments.kills, number)
                elif arguments.outage:
                    counts = interrupt_storage(next(folders), seed)
                else:
                    counts = kill_one(next(folders), seed, number)
                total.update(counts)
                if counts["lost"] or counts["wrong"] or counts["doubled"] or counts["exit"]:
                    failed = True
                    print(f"{storage}, --seed {seed}: {dict(counts)}", file=sys.stderr)
        cells = " | ".join(f"{total[column]:,}" for column in columns)
        print(f"| {storage} | {arguments.kills} | {cells} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
