"""Writing from ordinary Python."""

import functools
import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np
import stores
from harness import OURS, Clock, Side, Work
from material import (
    BATCH,
    TENSOR_MB,
    activations,
    expect,
    loss,
    our_values,
    photos,
    pixels,
    their_tensors,
    their_values,
)

import summarystore as ss


def _our_arrays(array: np.ndarray, value: Any, folder: Path, count: int, clock: Clock) -> None:
    writer_class = ss.Writer  # Imported before the clock starts, like the peers.
    with clock, writer_class(folder) as writer:
        for step in range(count):
            writer.write(step, {"x": value})
    expect(our_values(folder), itertools.repeat(array, count))


def _plain_file(array: np.ndarray, folder: Path, count: int, clock: Clock) -> None:
    with clock, open(folder / "plain", "wb", buffering=0) as file:
        for _ in range(count):
            file.write(array.view(np.uint8).data)
        os.fsync(file.fileno())
    expect(np.memmap(folder / "plain", array.dtype, "r").reshape(-1, *array.shape), [array] * count)


def tf_tensors(folder: Path, count: int, clock: Clock) -> None:
    import tensorflow as tf

    tensor = tf.constant(activations())
    with clock:
        writer = tf.summary.create_file_writer(str(folder))
        with writer.as_default():
            for step in range(count):
                tf.summary.write("x", tensor, step=step)
        writer.close()
    expect(their_tensors(folder), [activations()] * count)


def _arrays(title: str, array: np.ndarray, scale: float, goal: float, *more: Side) -> Work:
    ours = Side(OURS, functools.partial(_our_arrays, array, array))
    plain = Side("plain write and fsync", functools.partial(_plain_file, array), goal)
    return Work(title, "MB/s", round(64 * scale), TENSOR_MB, [ours, plain, *more])


def tensors(scale: float) -> Work:
    peer = Side("`tf.summary.write`", tf_tensors, goal=1)
    others = Side("TensorStore", stores.tensorstore_tensors), Side("Rerun", stores.rerun_tensors)
    return _arrays("16 MiB float32 tensors, eager", activations(), scale, 0.9, peer, *others)


def bfloat16(scale: float) -> Work:
    import ml_dtypes

    return _arrays("16 MiB bfloat16 tensors, eager", activations(ml_dtypes.bfloat16), scale, 0.7)


def _tf_images(folder: Path, count: int, clock: Clock) -> None:
    import tensorflow as tf

    batch = tf.constant(photos())
    with clock:
        writer = tf.summary.create_file_writer(str(folder))
        with writer.as_default():
            for step in range(count):
                tf.summary.image("x", batch, step=step, max_outputs=BATCH)
        writer.close()
    expect(([*map(pixels, t[2:])] for t in their_tensors(folder)), [photos()] * count)


def _torch_style(package: str) -> Any:
    if package == "torch":
        from torch.utils.tensorboard import SummaryWriter
    else:
        from tensorboardX import SummaryWriter
    return SummaryWriter


def _torch_style_images(package: str, folder: Path, count: int, clock: Clock) -> None:
    writer_class = _torch_style(package)
    with clock, writer_class(str(folder)) as writer:
        for step in range(count):
            for number, photo in enumerate(photos()):
                writer.add_image(f"x/{number}", photo, step, dataformats="HWC")
    found = (pixels(value.image.encoded_image_string) for value in their_values(folder))
    expect(found, [*photos()] * count)


def _our_images(image_format: str) -> Any:
    return functools.partial(_our_arrays, photos(), ss.Image(photos(), format=image_format))


def _on_one_core(folder: Path, count: int, clock: Clock) -> None:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        _our_images("png")(folder, count, clock)
    finally:
        os.sched_setaffinity(0, cores)


def png(scale: float) -> Work:
    sides = [
        Side(OURS, _our_images("png")),
        Side("`tf.summary.image`", _tf_images, goal=14, share=0.1, size_goal=1.2),
        Side("torch", functools.partial(_torch_style_images, "torch"), share=0.05),
        Side("tensorboardX", functools.partial(_torch_style_images, "tensorboardX"), share=0.05),
        Side("Rerun, uncompressed", stores.rerun_photos, share=0.5),
        Side("summarystore on one core", _on_one_core, share=0.5),
    ]
    return Work("256×256 photos as PNG, batches of 64", "images/s", round(40 * scale), BATCH, sides)


def raw_images(scale: float) -> Work:
    sides = [Side(OURS, _our_images("raw")), Side("`tf.summary.image`", _tf_images, 40, 0.05)]
    return Work('The same with `format="raw"`', "images/s", round(80 * scale), BATCH, sides)


def _our_scalars(folder: Path, count: int, clock: Clock) -> None:
    writer_class = ss.Writer
    with clock, writer_class(folder) as writer:
        for step in range(count):
            writer.write(step, {"loss": loss(step)})
    expect([ss.Reader(folder).scalars("loss")["value"]], [[*map(loss, range(count))]])


def _tf_scalars(folder: Path, count: int, clock: Clock) -> None:
    import tensorflow as tf

    scalar = tf.summary.scalar
    with clock:
        writer = tf.summary.create_file_writer(str(folder))
        with writer.as_default():
            for step in range(count):
                scalar("loss", loss(step), step=step)
        writer.close()
    expect(their_tensors(folder), np.float32([*map(loss, range(count))]))


def _torch_style_scalars(package: str, folder: Path, count: int, clock: Clock) -> None:
    writer_class = _torch_style(package)
    with clock, writer_class(str(folder)) as writer:
        for step in range(count):
            writer.add_scalar("loss", loss(step), step)
    expect((v.simple_value for v in their_values(folder)), np.float32([*map(loss, range(count))]))


def scalars(scale: float) -> Work:
    sides = [
        Side(OURS, _our_scalars),
        Side("`tf.summary.scalar`", _tf_scalars, goal=30, share=0.02),
        Side("torch", functools.partial(_torch_style_scalars, "torch"), goal=2, share=0.2),
        Side("tensorboardX", functools.partial(_torch_style_scalars, "tensorboardX"), share=0.1),
        Side("Rerun", stores.rerun_scalars, share=0.2),
    ]
    return Work("Eager scalars", "scalars/s", round(200_000 * scale), 1, sides)
