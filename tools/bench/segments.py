"""What a log of many segments on MinIO costs to open, follow and extract.

Logs are written to memory and uploaded afterwards, which gives the same objects sooner. Each is
read in a fresh process through a proxy that counts requests. CPU time is that process's own, and
leaves out imports and connecting.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fsspec
import numpy as np

import summarystore as ss

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from support import servers
from support.proxy import Proxy

_NEW_SEGMENTS = 4
_POLLS = 5
_readers: list[ss.Reader] = []


def written(segments: int, steps_each: int, tensor_bytes: int) -> list[tuple[str, bytes]]:
    """One closed writer's files. A step is seven scalars, and a segment has one tensor too."""
    rng, memory = np.random.default_rng(0), fsspec.filesystem("memory")
    with ss.Writer("memory://log", compress=False) as writer:
        for step in range((segments - 2) * steps_each):
            writer.write(
                step, {f"train/m{n}": value for n, value in enumerate(rng.random(7).tolist())}
            )
            if (step + 1) % steps_each == 0:
                writer.write(step, {"x": rng.random(tensor_bytes // 4, np.float32)})
                writer.flush()
    files = sorted(memory.cat("/log/*").items())
    memory.rm("/log", recursive=True)
    return [(os.path.basename(name), data) for name, data in files]


def upload(bucket: servers.Bucket, files: list[tuple[str, bytes]]) -> None:
    bucket.filesystem().pipe({f"{bucket.url}/run/{name}": data for name, data in files})


def _connect(bucket: servers.Bucket) -> None:
    ss.Reader(f"{bucket.url}/first", storage_options=bucket.options).describe()


def _open(bucket: servers.Bucket, live: bool) -> None:
    _readers[:] = [ss.Reader(f"{bucket.url}/run", storage_options=bucket.options, live=live)]
    _readers[0].describe()


def _refresh(expected: bool) -> None:
    assert _readers[0].refresh() == expected
    _readers[0].describe()


def _extract(bucket: servers.Bucket) -> None:
    with tempfile.TemporaryDirectory() as folder:
        assert not ss.extract(f"{bucket.url}/run", folder, storage_options=bucket.options).losses


def _cpu_secs(action: Callable[..., None], *arguments: Any) -> float:
    start = time.process_time()
    action(*arguments)
    return time.process_time() - start


def measure(
    server: servers.Server, name: str, logs: list[list[tuple[str, bytes]]], whole: bool
) -> None:
    """Prints a row for the logs with their ends held back. With `whole`, goes on until closed."""
    bucket, context = server.new_bucket(), multiprocessing.get_context("spawn")
    with ss.Writer(f"{bucket.url}/first", storage_options=bucket.options) as writer:
        writer.write(0, {"loss": 1.0})
    upload(bucket, [file for log in logs for file in log[: -_NEW_SEGMENTS - 1]])
    with Proxy(bucket) as proxy, concurrent.futures.ProcessPoolExecutor(1, context) as process:

        def row(what: str, action: Callable[..., None], *arguments: Any, repeats: int = 1) -> None:
            before = proxy.requests
            secs = [process.submit(_cpu_secs, action, *arguments).result() for _ in range(repeats)]
            requests = (proxy.requests - before) // repeats
            print(
                f"| {name} | {what} | {requests:,} | {1e3 * np.median(secs):,.0f} ms |", flush=True
            )

        process.submit(_connect, proxy.bucket).result()
        row("open, killed", _open, proxy.bucket, False)
        row("open, live", _open, proxy.bucket, True)
        row("refresh, nothing new", _refresh, False, repeats=_POLLS)
        if whole:
            upload(bucket, [file for log in logs for file in log[-_NEW_SEGMENTS - 1 : -1]])
            row(f"refresh, {_NEW_SEGMENTS} new segments", _refresh, True)
            upload(bucket, [log[-1] for log in logs])
            row("open, closed", _open, proxy.bucket, False)
            row("extract", _extract, proxy.bucket)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--segments", type=int, default=5000)
    parser.add_argument("--only", type=int, help="the number of one log, from 0")
    arguments = parser.parse_args()
    if not servers.is_installed("minio"):
        sys.exit("This needs `minio` on PATH. conda-forge has it, as minio-server.")
    cases = [(1, 1, 256), (1, 40, 64 << 10), (4, 1, 256), (100, 1, 256)]
    print("| Log | Work | Requests | CPU |\n|---|---|---|---|")
    for number, (writers, steps_each, tensor_bytes) in enumerate(cases):
        if arguments.only not in (None, number):
            continue
        each = arguments.segments // writers + _NEW_SEGMENTS + 1
        with servers.serve("minio") as server:
            logs = [written(each, steps_each, tensor_bytes) for _ in range(writers)]
            size = np.mean([len(data) for log in logs for _, data in log])
            measure(server, f"{writers} writer(s), {size / 1e3:,.1f} kB", logs, whole=not number)


if __name__ == "__main__":
    main()
