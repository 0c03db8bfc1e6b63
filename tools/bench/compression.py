# environment: peers
"""What lossless compression saves on a real model's tensors, and what it costs.

The tensors are the weights of distilgpt2, which is downloaded from the Hugging Face hub (350 MB),
and its activations on English text, all in bfloat16. ZipNN takes part if it is installed.
"""

import argparse
import concurrent.futures
import functools
import importlib.util
import json
import pydoc_data.topics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import blosc2
import fsspec
import huggingface_hub
import ml_dtypes
import numpy as np
import safetensors.numpy
from fsspec.implementations.memory import MemoryFileSystem

import summarystore as ss
from summarystore._format import boxes, planes
from summarystore._threads import usable_cores

_MODEL = "distilbert/distilgpt2"
_LAYERS, _HEADS, _TOKENS = 6, 12, 512
_LINK_BYTES_PER_SEC = 200e6
_STEPS, _ROUNDS = 3, 3

Tensors = dict[str, np.ndarray]


def tokens_of(text: str, vocabulary: dict[str, int]) -> Iterator[int]:
    """Cut each word into the longest pieces that GPT-2 knows, which is close to its tokenizer."""
    for word in text.encode("ascii", "ignore").decode().split():
        rest = "Ġ" + word
        while rest:
            piece = next(rest[:n] for n in range(len(rest), 0, -1) if rest[:n] in vocabulary)
            yield vocabulary[piece]
            rest = rest[len(piece) :]


def activations_of(weights: Tensors, tokens: Sequence[int]) -> Tensors:
    """Run GPT-2, and return the output of each of its submodules, as `Writer.capture` would."""
    found = {}

    def dense(name: str, x: np.ndarray) -> np.ndarray:
        found[name] = x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]
        return found[name]

    def norm(name: str, x: np.ndarray) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        found[name] = x * weights[f"{name}.weight"] + weights[f"{name}.bias"]
        return found[name]

    count = len(tokens)
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][:count]
    for layer in (f"h.{n}" for n in range(_LAYERS)):
        joined = dense(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x))
        query, key, value = joined.reshape(count, 3, _HEADS, -1).transpose(1, 2, 0, 3)
        scores = np.where(np.tri(count), query @ key.mT / query.shape[-1] ** 0.5, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (shares @ value / shares.sum(-1, keepdims=True)).swapaxes(0, 1)
        x = x + dense(f"{layer}.attn.c_proj", mixed.reshape(count, -1))
        h = dense(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x))
        h = found[f"{layer}.mlp.act"] = (
            h / 2 * (1 + np.tanh(0.7978846 * h * (1 + 0.044715 * h * h)))
        )
        x = found[layer] = x + dense(f"{layer}.mlp.c_proj", h)
    return found


def model_tensors() -> dict[str, Tensors]:
    download = functools.partial(huggingface_hub.hf_hub_download, _MODEL)
    weights = {
        name.removeprefix("transformer."): array
        for name, array in safetensors.numpy.load_file(download("model.safetensors")).items()
        if not name.endswith(".attn.bias")  # That is the causal mask, and no weight.
    }
    vocabulary = json.loads(Path(download("vocab.json")).read_text(encoding="utf-8"))
    tokens = list(tokens_of(pydoc_data.topics.topics["objects"], vocabulary))[:_TOKENS]
    return {
        title: {name: array.astype(ml_dtypes.bfloat16) for name, array in tensors.items()}
        for title, tensors in [
            ("Weights", weights),
            ("Activations", activations_of(weights, tokens)),
        ]
    }


def chunks_of(tensors: Tensors) -> list[np.ndarray]:
    """Cut the tensors as a writer does, so that every compressor gets the same pieces."""
    return [
        np.ascontiguousarray(array[boxes.slices(start, size)]).reshape(-1)
        for array in tensors.values()
        for start, size in boxes.split(array.shape, array.itemsize)
    ]


def ours(chunk: np.ndarray) -> int:
    return len(planes.compress(chunk) or chunk.view(np.uint8))


def with_blosc2(chunk: np.ndarray) -> int:
    options = {"codec": blosc2.Codec.ZSTD, "clevel": 1, "filters": [blosc2.Filter.SHUFFLE]}
    return len(blosc2.compress2(chunk.view(np.uint16), typesize=2, nthreads=1, **options))


def with_zipnn(chunk: np.ndarray) -> int:
    import zipnn

    compressor = zipnn.ZipNN(input_format="byte", bytearray_dtype="bfloat16", threads=1)
    return len(compressor.compress(bytearray(chunk.view(np.uint8))))  # It changes its input.


def best_secs(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    def once() -> float:
        start = clock()
        work()
        return clock() - start

    return min(once() for _ in range(_ROUNDS))


def megabytes(tensors: Tensors) -> float:
    return sum(array.nbytes for array in tensors.values()) / 1e6


def compare_compressors(sets: dict[str, Tensors]) -> None:
    compressors = {"summarystore": ours, "blosc2, zstd level 1 with shuffle": with_blosc2}
    if importlib.util.find_spec("zipnn"):
        compressors["ZipNN"] = with_zipnn
    else:
        print("ZipNN is not installed, and is left out.\n")
    chunks = {title: chunks_of(tensors) for title, tensors in sets.items()}
    print(f"| Share of the bytes | {' | '.join(sets)} | MB/s on one core |")
    print("|---" * (len(sets) + 2) + "|")
    for name, size_of in compressors.items():
        shares = [sum(map(size_of, chunks[each])) / 1e6 / megabytes(sets[each]) for each in sets]
        secs = best_secs(lambda f=size_of: list(map(f, chunks["Both"])), time.process_time)
        cells = " | ".join(f"{share:.4f}" for share in shares)
        print(f"| {name} | {cells} | {megabytes(sets['Both']) / secs:,.0f} |")
    shares = [log_megabytes(tensors) / megabytes(tensors) for tensors in sets.values()]
    print(f"| A whole log, with headers | {' | '.join(f'{share:.4f}' for share in shares)} | |")

    print("\n| Threads | Compressing, MB/s |\n|---|---|")
    for threads in sorted({1, 2, 4, 8, usable_cores()} & {*range(usable_cores() + 1)}):
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            secs = best_secs(lambda pool=pool: list(pool.map(ours, chunks["Both"])))
        print(f"| {threads} | {megabytes(sets['Both']) / secs:,.0f} |")


def write(folder: str, tensors: Tensors, *, compress: bool, steps: int = 1) -> None:
    with ss.Writer(folder, compress=compress) as writer:
        for step in range(steps):
            writer.write(step, tensors)


def log_megabytes(tensors: Tensors) -> float:
    """Return the size of a compressed log, having checked that it holds the same bits."""
    with tempfile.TemporaryDirectory() as folder:
        write(folder, tensors, compress=True)
        reader = ss.Reader(folder)
        for tag, array in tensors.items():
            assert reader.get(tag, 0).read().tobytes() == array.tobytes(), tag
        return sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6


class SlowLink(MemoryFileSystem):
    """A store that takes one upload at a time, at the link's rate, and keeps nothing."""

    _busy = threading.Lock()

    def pipe_file(self, path: str, value: bytes, **options: object) -> None:
        with self._busy:
            time.sleep(len(value) / _LINK_BYTES_PER_SEC)


def to_disk(tensors: Tensors, compress: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write(folder, tensors, compress=compress, steps=_STEPS)


def through_link(tensors: Tensors, compress: bool) -> None:
    write("memory://log", tensors, compress=compress, steps=_STEPS)


def compare_writers(tensors: Tensors) -> None:
    fsspec.register_implementation("memory", SlowLink, clobber=True)
    noise = np.random.default_rng(0).integers(0, 256, (16, 16 << 20), np.uint8)
    noise_tensors = {str(number): row.view(np.int32) for number, row in enumerate(noise)}
    print("\n| A whole Writer, MB/s of tensors | Raw | Compressed | Ratio |\n|---|---|---|---|")
    for title, work, values in [
        ("The model, to a local disk", to_disk, tensors),
        ("Random bits, to a local disk", to_disk, noise_tensors),
        (
            f"The model, through a link of {_LINK_BYTES_PER_SEC / 1e6:.0f} MB/s",
            through_link,
            tensors,
        ),
    ]:
        raw, compressed = (
            _STEPS * megabytes(values) / best_secs(functools.partial(work, values, compress))
            for compress in (False, True)
        )
        print(f"| {title} | {raw:,.0f} | {compressed:,.0f} | {compressed / raw:.2f}× |")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    sets = model_tensors()
    sets["Both"] = {f"{title}/{name}": x for title in sets for name, x in sets[title].items()}
    print(", ".join(f"{title}: {megabytes(tensors):.0f} MB" for title, tensors in sets.items()))
    print()
    compare_compressors(sets)
    compare_writers(sets["Both"])


if __name__ == "__main__":
    main()
