"""The `MetricWriter` interface of CLU, which flax's example training loops write to."""

import logging
import os
import posixpath
import sys
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from summarystore import _jax
from summarystore._adapters import arguments
from summarystore._errors import warn
from summarystore._kinds import Audio, Histogram, HParams, Image, Video
from summarystore._write import Writer

_FPS = 10  # The interface has no frame rate.

_logger = logging.getLogger("summarystore")


class MetricWriter:
    """Takes the place of `clu.metric_writers.create_default_writer`, with the same arguments.

    Like CLU's, it also logs scalars, texts and hyperparameters, at the level INFO.

    Args:
        logdir: The run's folder or URL, or a `Writer` to share. With None, nothing is stored.
        just_logging: Store nothing, as on all hosts but the first.
        asynchronous: Has no effect: storing always happens in the background.
        collection: A folder under `logdir` to write to, and a prefix for the logged lines.
        options: Passed to `Writer`.

    Attributes:
        writer: The `Writer` underneath, or None if nothing is stored.
    """

    def __init__(
        self,
        logdir: str | os.PathLike[str] | Writer | None = None,
        *,
        just_logging: bool = False,
        asynchronous: bool = True,
        collection: str | None = None,
        **options: Any,
    ) -> None:
        if isinstance(logdir, Writer) and (collection or options):
            raise ValueError(
                "MetricWriter got a Writer, whose folder and options are already set. Pass a "
                "folder, or leave out `collection` and the options."
            )
        self.writer: Writer | None
        if just_logging or logdir is None:
            self.writer = None
        elif isinstance(logdir, Writer):
            self.writer = logdir
        else:
            folder = posixpath.join(logdir, collection) if collection else logdir
            self.writer = Writer(folder, **options)
        self._prefix = f" collection={collection}" if collection else ""
        if interface := sys.modules.get("clu.metric_writers.interface"):
            interface.MetricWriter.register(MetricWriter)

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        """Each value is a number, or an array of one element."""
        numbers = {tag: arguments.number(value, tag) for tag, value in scalars.items()}
        self._write(step, numbers)
        if _logger.isEnabledFor(logging.INFO) and not _jax.tracing():
            # This waits for the device, which is why it is done only if someone listens.
            cells = [f"{tag}={_spelled(numbers[tag])}" for tag in sorted(numbers)]
            _logger.info("[%s]%s %s", step, self._prefix, ", ".join(cells))

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        """Each value has shape HWC or NHWC."""
        self._write(step, {tag: Image(image) for tag, image in images.items()})

    def write_videos(self, step: int, videos: Mapping[str, Any]) -> None:
        """Each value has shape THWC or NTHWC, and plays at 10 frames a second."""
        self._write(step, {tag: Video(video, _FPS) for tag, video in videos.items()})

    def write_audios(self, step: int, audios: Mapping[str, Any], *, sample_rate: int) -> None:
        """Each value has shape (clips, frames, channels)."""
        self._write(step, {tag: Audio(audio, sample_rate) for tag, audio in audios.items()})

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        strings = {tag: arguments.text(text) for tag, text in texts.items()}
        self._write(step, strings)
        _logger.info("[%s]%s Got texts: %s.", step, self._prefix, strings)

    def write_histograms(
        self, step: int, arrays: Mapping[str, Any], num_buckets: Mapping[str, int] | None = None
    ) -> None:
        values = {}
        for tag, array in arrays.items():
            count = (num_buckets or {}).get(tag)
            values[tag] = Histogram(array) if count is None else Histogram(array, buckets=count)
        self._write(step, values)

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        """Stores them under the tag "hparams" at step 0."""
        self._write(0, {"hparams": HParams(hparams)})
        _logger.info("[Hyperparameters]%s %s", self._prefix, hparams)

    def write_summaries(
        self, step: int, values: Mapping[str, Any], metadata: Mapping[str, Any] | None = None
    ) -> None:
        """Takes whatever `Writer.write` does. TensorBoard's `metadata` is not stored."""
        self._write(step, values)
        if metadata and self.writer is not None:
            warn(
                f"{list(values)} are stored without their SummaryMetadata. To show a value in "
                "another plugin's dashboard, give it a summarystore.Kind with a preview."
            )

    def flush(self) -> None:
        if self.writer is not None:
            self.writer.flush()

    def close(self) -> None:
        """Closes the `Writer`, also a shared one."""
        if self.writer is not None:
            self.writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write(self, step: int, values: Mapping[str, Any]) -> None:
        if self.writer is not None:
            self.writer.write(step, values)


def _spelled(number: Any) -> str:
    value = np.asarray(number).item()
    return f"{value:.6g}" if isinstance(value, float) else str(value)
