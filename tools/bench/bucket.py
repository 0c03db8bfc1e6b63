"""How fast summaries reach MinIO on loopback, eagerly and from a jitted step.

The server shares this machine's cores and disk with the writers, so read the ratios. Each
measurement runs in fresh processes, and leaves out imports, compilation and connecting.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import summarystore as ss

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from support import servers
from support.proxy import Proxy

TENSOR_SHAPE = (2048, 2048)
TENSOR_BYTES = 16 << 20
IMAGES_SHAPE = (64, 256, 256, 3)
SEGMENT_BYTES = 32 << 20

Prepare = Callable[[servers.Bucket, str, int], Callable[[], None]]
"""Sets up, given the bucket, a scratch folder and a count of steps. Returns what is timed."""


def bare(bucket: servers.Bucket, scratch: str, steps: int, threads: int) -> Callable[[], None]:
    filesystem, data = bucket.filesystem(), os.urandom(SEGMENT_BYTES)
    filesystem.pipe_file(f"{bucket.url}/first", b"")

    def run() -> None:
        names = [f"{bucket.url}/{n}" for n in range(steps * TENSOR_BYTES // SEGMENT_BYTES)]
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda name: filesystem.pipe_file(name, data), names))

    return run


def eager(bucket: servers.Bucket, scratch: str, steps: int) -> Callable[[], None]:
    tensor = np.random.default_rng(0).random(TENSOR_SHAPE, np.float32)
    writer = ss.Writer(bucket.url, storage_options=bucket.options, compress=False)

    def run() -> None:
        with writer:
            for step in range(steps):
                writer.write(step, {"x": tensor})

    return run


def photos() -> np.ndarray:
    """Smooth fields with a little noise, which compress to about half as photographs do."""
    generator = np.random.default_rng(0)
    count, height, width, channels = IMAGES_SHAPE
    waves = generator.uniform(0, 0.05, (2, count, 1, 1, channels))
    phase = waves[0] * np.arange(height)[:, None, None] + waves[1] * np.arange(width)[:, None]
    return (110 + 90 * np.sin(phase) + generator.normal(0, 2, IMAGES_SHAPE)).astype(np.uint8)


def jitted(
    bucket: servers.Bucket, scratch: str, steps: int, images: bool, direct: bool
) -> Callable[[], None]:
    import jax

    filesystem = bucket.filesystem()
    filesystem.pipe_file(f"{bucket.url}/first", b"")
    writer = ss.Writer(
        bucket.url if direct else scratch, storage_options=bucket.options, compress=False
    )
    data = photos() if images else np.random.default_rng(0).random(TENSOR_SHAPE, np.float32)

    def step_function(step: Any, state: Any) -> Any:
        writer.write(step, {"x": ss.Image(state) if images else state})
        return state + 1

    first = jax.device_put(data)
    compiled = jax.jit(step_function).lower(0, first).compile()

    def run() -> None:
        state = first
        with writer:
            for step in range(steps):
                state = compiled(step, state)
        if not direct:
            filesystem.put(scratch, f"{bucket.url}/{os.getpid()}", recursive=True)

    return run


def _work(prepare: Prepare, bucket: servers.Bucket, steps: int, barrier: Any) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            run = prepare(bucket, scratch, steps)
            barrier.wait()
            run()
            barrier.wait()
        except BaseException:
            barrier.abort()
            raise


def measure(
    server: servers.Server, prepare: Prepare, steps: int, processes: int = 1
) -> tuple[float, int]:
    """The seconds until every process has committed its share, and the bytes then stored."""
    bucket, context = server.new_bucket(), multiprocessing.get_context("spawn")
    barrier = context.Barrier(processes + 1)
    arguments = (prepare, bucket, steps // processes, barrier)
    workers = [context.Process(target=_work, args=arguments) for _ in range(processes)]
    for worker in workers:
        worker.start()
    barrier.wait()
    start = time.perf_counter()
    barrier.wait()
    seconds = time.perf_counter() - start
    for worker in workers:
        worker.join()
    stored_bytes = sum(bucket.sizes().values())
    bucket.empty()
    return seconds, stored_bytes


def against_bare_uploads(server: servers.Server, steps: int, repeats: int) -> None:
    ways: dict[str, Prepare] = {
        "`pipe_file`, one at a time": functools.partial(bare, threads=1),
        "`pipe_file`, four at a time": functools.partial(bare, threads=4),
        "`Writer`, 16 MiB float32 tensors": eager,
    }
    rounds = [[measure(server, way, steps)[0] for way in ways.values()] for _ in range(repeats)]
    best = np.min(rounds, axis=0)
    print(f"| {steps * TENSOR_BYTES >> 20:,} MiB to MinIO | MB/s | `Writer` over this |")
    print("|---|---|---|")
    for name, seconds in zip(ways, best, strict=True):
        print(
            f"| {name} | {steps * TENSOR_BYTES / 1e6 / seconds:.0f} | {seconds / best[-1]:.2f}× |"
        )


def whole_path(server: servers.Server, steps: int) -> None:
    print(
        "\n| From a jitted step | Processes | Straight to the bucket | Local files, then upload |"
    )
    print("|---|---|---|---|")
    for images, name in [(False, "16 MiB float32 tensors"), (True, "256×256 RGB images as PNG")]:
        for processes in (1, 2):
            cells = []
            for direct in (True, False):
                way = functools.partial(jitted, images=images, direct=direct)
                seconds, stored_bytes = measure(server, way, steps, processes)
                rate = f"{stored_bytes / 1e6 / seconds:.0f} MB/s"
                per_second = steps * IMAGES_SHAPE[0] / seconds
                cells.append(f"{per_second:,.0f} images/s, {rate}" if images else rate)
            print(f"| {name} | {processes} | {' | '.join(cells)} |", flush=True)


def traffic(server: servers.Server, steps: int) -> None:
    print("\n| Traffic | Bytes |\n|---|---|")
    with Proxy(server.new_bucket()) as proxy:
        options = proxy.bucket.options
        with ss.Writer(proxy.bucket.url, storage_options=options, compress=False) as writer:
            for step in range(40):
                writer.write(step, {"x": np.zeros(12_500, np.float32)})
                writer.flush()
        ratio = proxy.uploaded_bytes / sum(proxy.bucket.sizes().values())
        print(f"| Uploaded over stored, 2 MB in 40 flushes | {ratio:.2f}× |")
    bucket = server.new_bucket()
    eager(bucket, "", steps)()
    with Proxy(bucket) as proxy:
        reader = ss.Reader(bucket.url, storage_options=proxy.bucket.options)
        reader.get("x", steps // 2).read(index=np.s_[100:110])
        print(
            f"| Fetched to open a run of {steps * TENSOR_BYTES >> 20:,} MiB and read one slice "
            f"| {proxy.downloaded_bytes / 2**20:.1f} MiB in {proxy.requests} requests |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="1.0 writes 1 GiB of tensors")
    parser.add_argument(
        "--repeats", type=int, default=3, help="of the first table; the best counts"
    )
    arguments = parser.parse_args()
    if not servers.is_installed("minio"):
        sys.exit("This needs `minio` on PATH. conda-forge has it, as minio-server.")
    steps = 2 * max(round(32 * arguments.scale), 1)
    with servers.serve("minio") as server:
        against_bare_uploads(server, steps, arguments.repeats)
        whole_path(server, steps)
        traffic(server, steps)


if __name__ == "__main__":
    main()
