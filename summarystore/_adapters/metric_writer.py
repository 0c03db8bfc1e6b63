"""The `MetricWriter` interface of CLU, which flax's example training loops write to."""

import logging
import os
import posixpath
import sys
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from summarystore import _arrays
from summarystore._adapters.conventions import as_histogram, as_number, as_text
from summarystore._errors import warn
from summarystore._kinds import ArrayLike, Audio, HParams, Image, Video
from summarystore._write import Writer

_FPS = 10  # The interface has no frame rate.

_logger = logging.getLogger("summarystore")


class MetricWriter:
    """Takes the place of `clu.metric_writers.create_default_writer`, with the same arguments.

    It imports neither CLU nor TensorFlow, stores its values exactly, and works under jit too. Like
    CLU's, it also logs scalars, texts and hyperparameters, to the logger "summarystore" at the
    level INFO. As a context manager, it closes on exit.

    In a job of several hosts it acts for its own host alone, as CLU's does, since the others may
    be `just_logging`. So there it takes local and replicated arrays, outside jit. For arrays that
    are sharded over the hosts, and for writes under jit, use a `Writer` on every host.

    Args:
        logdir: The run's folder or URL, or a `Writer` to share. With None, nothing is stored.
        just_logging: Whether to store nothing, as is usual on all hosts but the first.
        asynchronous: It has no effect, since storing always happens in the background.
        collection: A folder under `logdir` to write to, and a prefix for the logged lines.
        **options: Further arguments for `Writer`, such as `storage_options`.

    Attributes:
        writer: The `Writer` underneath, or None if nothing is stored.

    Raises:
        ValueError: `logdir` is a `Writer`, and `collection` or options are given too.

    Example:
        ```python
        writer = ss.MetricWriter("runs/a", just_logging=jax.process_index() != 0)
        writer.write_scalars(step, {"loss": loss})
        ```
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
        # If the program uses CLU, this class passes CLU's checks of `isinstance`.
        if interface := sys.modules.get("clu.metric_writers.interface"):
            interface.MetricWriter.register(MetricWriter)

    def write_scalars(self, step: int, scalars: Mapping[str, ArrayLike]) -> None:
        """Store numbers, each in its own dtype, and log them in one line.

        While the logger is at the level INFO, the call waits for values that are on a device.

        Args:
            step: The training step.
            scalars: For each tag, a number or an array of one element.

        Raises:
            ValueError: A value has more than one element, or is sharded over several hosts.
        """
        numbers = {tag: as_number(value, tag) for tag, value in _own(scalars).items()}
        self._write(step, numbers)
        if _logger.isEnabledFor(logging.INFO) and not _arrays.tracing():
            cells = [f"{tag}={_formatted(numbers[tag])}" for tag in sorted(numbers)]
            _logger.info("[%s]%s %s", step, self._prefix, ", ".join(cells))

    def write_images(self, step: int, images: Mapping[str, ArrayLike]) -> None:
        """Store images exactly, as `Image` does.

        Args:
            step: The training step.
            images: For each tag, pixels of shape HWC or NHWC. Floats are drawn from 0 to 1.
        """
        self._write(step, {tag: Image(image) for tag, image in images.items()})

    def write_videos(self, step: int, videos: Mapping[str, ArrayLike]) -> None:
        """Store clips exactly, as `Video` does. They play at 10 frames a second.

        Args:
            step: The training step.
            videos: For each tag, frames of shape THWC or NTHWC.
        """
        self._write(step, {tag: Video(video, _FPS) for tag, video in videos.items()})

    def write_audios(self, step: int, audios: Mapping[str, ArrayLike], *, sample_rate: int) -> None:
        """Store sound exactly, as `Audio` does.

        Args:
            step: The training step.
            audios: For each tag, samples from -1 to 1 of shape (clips, frames, channels).
            sample_rate: Frames a second.
        """
        self._write(step, {tag: Audio(audio, sample_rate) for tag, audio in audios.items()})

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        """Store texts, and log them.

        Args:
            step: The training step.
            texts: For each tag, a str or its UTF-8 bytes.
        """
        strings = {tag: as_text(text) for tag, text in texts.items()}
        self._write(step, strings)
        _logger.info("[%s]%s Got texts: %s.", step, self._prefix, strings)

    def write_histograms(
        self,
        step: int,
        arrays: Mapping[str, ArrayLike],
        num_buckets: Mapping[str, int] | None = None,
    ) -> None:
        """Store histograms, as `Histogram` does: counted on the device, without NaN and Inf.

        Args:
            step: The training step.
            arrays: For each tag, an array of real numbers.
            num_buckets: The number of buckets for some of the tags. The others get 30.
        """
        counts = num_buckets or {}
        self._write(step, {tag: as_histogram(x, counts.get(tag)) for tag, x in arrays.items()})

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        """Store the run's settings under the tag "hparams" at step 0, and log them.

        Args:
            hparams: The settings, in any form that `HParams` takes.
        """
        self._write(0, {"hparams": HParams(hparams)})
        _logger.info("[Hyperparameters]%s %s", self._prefix, hparams)

    def write_summaries(
        self, step: int, values: Mapping[str, Any], metadata: Mapping[str, Any] | None = None
    ) -> None:
        """Store whatever `Writer.write` takes.

        Args:
            step: The training step.
            values: For each tag, an array, a wrapper such as `Image`, or a pytree of them.
            metadata: TensorBoard's `SummaryMetadata` for each tag. It is left out, with a warning.
        """
        self._write(step, values)
        if metadata and self.writer is not None:
            warn(
                f"{list(values)} are stored without their SummaryMetadata. To show a value in "
                "another plugin's dashboard, give it a summarystore.Kind with a preview."
            )

    def flush(self) -> None:
        """Wait until all earlier writes are stored, as `Writer.flush` does."""
        if self.writer is not None:
            self.writer.flush()

    def close(self) -> None:
        """Flush and close the `Writer`, even if it is a shared one."""
        if self.writer is not None:
            self.writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write(self, step: int, values: Mapping[str, Any]) -> None:
        # The hosts that store nothing check too, so that all of them raise or none does.
        if _arrays.is_traced_among_hosts():
            raise ValueError(
                f"MetricWriter cannot write {list(values)} under jit in a job of several hosts: "
                "those that store nothing would run another program, and the job would hang. "
                "Write outside the jitted function, or use a summarystore.Writer on every host."
            )
        values = _own(values)
        if self.writer is not None:
            self.writer.write(step, values)


def _own(values: Mapping[str, Any]) -> Mapping[str, Any]:
    return {tag: _arrays.for_this_host_alone(tag, value) for tag, value in values.items()}


def _formatted(number: ArrayLike) -> str:
    value = np.asarray(number).item()
    return f"{value:.6g}" if isinstance(value, float) else str(value)
