"""The real data that every side writes, and the checks that it reads back."""

import functools
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

import summarystore as ss

BATCH = 64
TENSOR_MB = (16 << 20) / 1e6


@functools.cache
def photos() -> np.ndarray:
    """A batch of 256×256 crops of the colour photos that ship inside scikit-image."""
    from skimage import data

    sources = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    rng = np.random.default_rng(0)
    crops = []
    for number in range(BATCH):
        photo = sources[number % len(sources)]
        top, left = rng.integers(0, np.array(photo.shape[:2]) - 255)
        crops.append(photo[top : top + 256, left : left + 256])
    return np.stack(crops)


@functools.cache
def activations(dtype: Any = np.float32) -> np.ndarray:
    """16 MiB of a random layer's response to the photos."""
    count = (16 << 20) // np.dtype(dtype).itemsize
    pixels = photos().reshape(-1, 192)[: count // 1024].astype(np.float32) / 255 - 0.5
    weights = np.random.default_rng(1).normal(0, 0.1, (192, 1024)).astype(np.float32)
    return np.tanh(pixels @ weights).astype(dtype)


def loss(step: int) -> float:
    return 1 / (1 + step)


def expect(found: Iterable[Any], expected: Iterable[Any]) -> None:
    for one, other in zip(found, expected, strict=True):
        if not np.array_equal(one, other):
            raise AssertionError("What was read back differs from what was written.")


def our_values(folder: Path) -> Iterator[Any]:
    return (summary.read() for summary in ss.Reader(folder).summaries())


def their_values(folder: Path) -> Iterator[Any]:
    """Every `Summary.Value` in a peer's log, by TensorFlow's own reader."""
    import tensorflow as tf

    for path in sorted(folder.glob("*tfevents*")):
        for event in tf.compat.v1.train.summary_iterator(str(path)):
            yield from event.summary.value


def their_tensors(folder: Path) -> Iterator[np.ndarray]:
    import tensorflow as tf

    return (tf.make_ndarray(value.tensor) for value in their_values(folder))


def pixels(encoded: bytes) -> np.ndarray:
    return np.asarray(PIL.Image.open(io.BytesIO(encoded)))
