"""The `SummaryWriter` of torch, tensorboardX and flax, with their arguments, tags and folders.

Each method wraps its arguments in a kind and hands that to a `RunFolder`, which holds the open
writers. The signatures are the originals', so that calls by position keep working. Where torch and
tensorboardX have different arguments in one position, the argument's type tells which was meant.
"""

import contextlib
import json
import os
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from summarystore import _arrays
from summarystore._adapters import conventions, ready_made
from summarystore._adapters.conventions import as_number, as_picture, as_text, drawn_range
from summarystore._adapters.embeddings import write_embedding
from summarystore._adapters.run_folder import MAIN, RunFolder
from summarystore._errors import warn
from summarystore._kinds import ArrayLike, Audio, HParams, Image
from summarystore._kinds.arrays import as_array
from summarystore._kinds.image import as_pixels
from summarystore._kinds.mesh import Mesh
from summarystore._kinds.pr_curve import PrCurve
from summarystore._storage import Location
from summarystore._write import Writer

_Step: TypeAlias = int | ArrayLike | None

_MAX_THRESHOLDS = 127  # The other writers have this limit on a PR curve.


class SummaryWriter:
    """Takes the place of torch's, tensorboardX's or flax's class of this name.

    It has the constructor and the methods of all three, and needs none of those libraries. Stock
    TensorBoard shows the same runs, tags and values. What is stored is exact: a scalar keeps its
    dtype, a float image its floats, and a batch its separate items. Arrays can be numpy's, JAX's or
    torch's. Tags are kept as given, where tensorboardX replaces spaces and punctuation. As a
    context manager, it closes on exit.

    Args:
        log_dir: The run's folder or URL. By default it is `runs/<time>_<host><comment>`.
        comment: The end of the default folder's name.
        purge_step: Marks a restart, which abandons what earlier jobs wrote from this step on.
            Nothing is deleted: `current=True` leaves those steps out.
        max_queue: It has no effect, since `max_queue_bytes` bounds the queue.
        flush_secs: How often data is made durable without a call of `flush`, as for `Writer`.
        filename_suffix: It is left out, with a warning.
        write_to_disk: With False, nothing is stored.
        logdir: tensorboardX's name for `log_dir`. It also picks that library's folders for
            `add_scalars`.
        auto_flush: It has no effect, since data is stored in the background.
        comet_config: It is left out, with a warning unless it is disabled.
        **options: Further arguments for `Writer`, such as `storage_options`.

    Example:
        ```python
        from summarystore import SummaryWriter

        with SummaryWriter("runs/a") as writer:
            writer.add_scalar("loss", 0.5, 100)
            writer.add_images("samples", np.zeros((16, 3, 8, 8)), 100)
        ```
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 30.0,
        filename_suffix: str = "",
        write_to_disk: bool = True,
        *,
        logdir: str | os.PathLike[str] | None = None,
        auto_flush: bool = True,
        comet_config: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        folder = logdir or log_dir
        if not folder:
            name = f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}"
            folder = os.path.join("runs", name)
        # Programs read these attributes of the originals.
        self.log_dir = self.logdir = folder
        self.purge_step, self.max_queue, self.flush_secs = purge_step, max_queue, flush_secs
        self.filename_suffix = filename_suffix

        # Only the `Location` keeps the credentials, so that it alone decides what a pickle holds.
        self._runs = RunFolder(
            Location(folder, options.pop("storage_options", None)),
            {**options, "flush_secs": flush_secs},
            stores=write_to_disk,
            nests_keys=logdir is not None,
        )
        self._default_step: _Step = 0
        self._default_walltime: float | None = None
        self._warned: set[str] = set()

        writer = self.writer  # As in the originals, the file exists from the start.
        if writer is not None and purge_step is not None:
            writer.mark_restart(int(purge_step))
        if filename_suffix:
            self._leave_out("filename_suffix", "Event files have unique names without it.")
        if comet_config and not comet_config.get("disabled"):
            self._leave_out("comet_config", "Nothing is sent to Comet.")

    @property
    def writer(self) -> Writer | None:
        """The run's `Writer`, or None if nothing is stored."""
        return self._runs.writer() if self._runs.stores else None

    @property
    def file_writer(self) -> Self:
        """This object, for programs that call `file_writer.add_summary` or `file_writer.flush`."""
        return self

    @property
    def all_writers(self) -> dict[str, Writer]:
        """The open `Writer` of the run and of each key of `add_scalars`, by its folder."""
        return {
            str(self.log_dir) if run == MAIN else f"{self.log_dir}/{run}": writer
            for run, writer in self._runs.writers.copy().items()
        }

    def _get_file_writer(self) -> Self:
        """Return this object. The name is private in torch, and programs call it all the same."""
        return self

    def get_logdir(self) -> str | os.PathLike[str]:
        """Return the run's folder, as it was given."""
        return self.log_dir

    @contextlib.contextmanager
    def use_metadata(
        self, *, global_step: int | None = None, walltime: float | None = None
    ) -> Iterator[Self]:
        """Set the defaults of the `add_` methods within a `with` block, as in tensorboardX.

        Args:
            global_step: The step of calls that give none. Outside any block it is 0.
            walltime: The time of calls that give none, in seconds since 1970. Outside any block it
                is the time of the call.

        Yields:
            This writer.
        """
        outer = self._default_step, self._default_walltime
        self._default_step, self._default_walltime = global_step or 0, walltime
        try:
            yield self
        finally:
            self._default_step, self._default_walltime = outer

    def flush(self) -> None:
        """Wait until all earlier writes are stored, those of `add_scalars` included.

        Raises:
            SummaryStoreError: Something could not be stored, as for `Writer.flush`.
        """
        self._runs.flush()

    def close(self) -> None:
        """Flush and close the files. As in torch, a later write opens a new one.

        Raises:
            SummaryStoreError: Something could not be stored, as for `Writer.close`.
        """
        self._runs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The methods of torch and tensorboardX

    def add_scalar(
        self,
        tag: str,
        scalar_value: ArrayLike,
        global_step: _Step = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
        *,
        display_name: str = "",
        summary_description: str = "",
    ) -> None:
        """Store a point of a curve, in its own dtype.

        Args:
            tag: The curve's name.
            scalar_value: A number, or an array of one element. A `Fraction`, a `Decimal` or an int
                beyond 64 bits is stored as the nearest float.
            global_step: The training step. By default it is 0.
            walltime: The time in seconds since 1970. By default it is the time of the call, to
                within 50 ms: the scalars of one step share a time, which keeps the log small.
            new_style: It has no effect.
            double_precision: It has no effect, since the value keeps its dtype.
            display_name: It is left out, with a warning.
            summary_description: It is left out, with a warning.

        Raises:
            ValueError: The value has more than one element.
        """
        self._write_number(tag, scalar_value, global_step, walltime)
        if display_name or summary_description:
            self._leave_out("display names and descriptions", "Write them with add_text.")

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, ArrayLike],
        global_step: _Step = None,
        walltime: float | None = None,
    ) -> None:
        """Store each number under `main_tag` in a run of its own, so that they share a chart.

        The runs are named `<main_tag>_<key>` as in torch. If the constructor got `logdir=`, they
        are named `<main_tag>/<key>` as in tensorboardX.

        Each run keeps a file open. If a call's new keys would take the runs past half of the
        process's limit on open files (`ulimit -n`), those keys are stored in the main run as
        `<main_tag>/<key>` instead, with a warning.

        Args:
            main_tag: The chart's name.
            tag_scalar_dict: For each curve's key, a number or an array of one element.
            global_step: The training step. By default it is 0.
            walltime: The time in seconds since 1970. By default it is the time of the call.

        Raises:
            ValueError: A value has more than one element. None of the call's values is stored.
        """
        numbers = {key: _own_number(x, f"{main_tag}/{key}") for key, x in tag_scalar_dict.items()}
        self._runs.write_keys(main_tag, numbers, self._step(global_step), self._time(walltime))

    def export_scalars_to_json(self, path: str | os.PathLike[str]) -> None:
        """Save what `add_scalars` has stored since the last export, as tensorboardX does.

        Args:
            path: The local file to write. It gets `{folder: [[time, step, value], ...]}`.
        """
        curves = self._runs.unexported_points()
        with open(path, "w", encoding="utf-8") as file:
            json.dump({f"{self.log_dir}/{run}": points for run, points in curves.items()}, file)
        self._runs.mark_exported()

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, ArrayLike],
        hparam_domain_discrete: Mapping[str, Any] | str | None = None,
        run_name: str | os.PathLike[str] | int | None = None,
        global_step: _Step = None,
        *,
        name: str | None = None,
    ) -> None:
        """Store settings and results in a run of their own, for the HParams dashboard.

        Args:
            hparam_dict: The settings, in any form that `HParams` takes.
            metric_dict: For each metric's tag, a number or an array of one element.
            hparam_domain_discrete: It has no effect, since the dashboard infers the domains. A str
                in this position is tensorboardX's `name`.
            run_name: The run's folder below `log_dir`. By default it is the current time, and
                "." keeps the settings in the main run. An int in this position is tensorboardX's
                `global_step`.
            global_step: The training step. By default it is 0.
            name: tensorboardX's name for `run_name`.

        Raises:
            TypeError: `hparam_dict` is not a form that `HParams` takes.
            ValueError: A metric has more than one element.
        """
        if isinstance(hparam_domain_discrete, str):
            name = hparam_domain_discrete
        if isinstance(run_name, int):
            run_name, global_step = None, run_name
        metrics = {tag: _own_number(value, tag) for tag, value in metric_dict.items()}
        run = os.fspath(run_name or name or str(time.time()))
        self._runs.write_trial(run, HParams(hparam_dict), metrics, self._step(global_step))

    def add_tensor(
        self, tag: str, tensor: ArrayLike, global_step: _Step = None, walltime: float | None = None
    ) -> None:
        """Store an array exactly. The summarystore tab shows it.

        Args:
            tag: The array's name.
            tensor: An array of any shape and any numeric dtype.
            global_step: The training step. By default it is 0.
            walltime: The time in seconds since 1970. By default it is the time of the call.
        """
        self._write(tag, as_array(tensor, tag), global_step, walltime)

    def add_text(
        self, tag: str, text_string: str, global_step: _Step = None, walltime: float | None = None
    ) -> None:
        """Store a text, which stock TensorBoard shows as Markdown.

        Args:
            tag: The text's name. As in torch, it is stored under `<tag>/text_summary`.
            text_string: A str, or its UTF-8 bytes.
            global_step: The training step. By default it is 0.
            walltime: The time in seconds since 1970. By default it is the time of the call.
        """
        self._write(f"{tag}/text_summary", as_text(text_string), global_step, walltime)

    def add_histogram(
        self,
        tag: str,
        values: ArrayLike,
        global_step: _Step = None,
        bins: str | int | ArrayLike = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """Store a histogram, which is counted on the host and in the background.

        NaN and Inf are in no bucket, and `summarystore nans` sees them.

        Args:
            tag: The histogram's name.
            values: An array of real numbers.
            global_step: The training step. By default it is 0.
            bins: "tensorflow" for edges that grow by a tenth each, or what `numpy.histogram`
                takes: a count, rising edges or a rule such as "auto".
            walltime: The time in seconds since 1970. By default it is the time of the call.
            max_bins: Neighbouring buckets are merged until there are about this many.

        Raises:
            ValueError: `bins` is none of those, or `max_bins` is not positive.
        """
        self._write(tag, conventions.BinnedHistogram(values, bins, max_bins), global_step, walltime)

    def add_histogram_raw(
        self,
        tag: str,
        min: float,
        max: float,
        num: int,
        sum: float,
        sum_squares: float,
        bucket_limits: ArrayLike,
        bucket_counts: ArrayLike,
        global_step: _Step = None,
        walltime: float | None = None,
    ) -> None:
        """Store a histogram that is already counted. Only its buckets are kept.

        Args:
            tag: The histogram's name.
            min: The least value, where the first bucket with a count begins.
            max: The greatest value, where the last bucket with a count ends.
            num: The number of values. It is not stored, since TensorBoard does not read it.
            sum: Their sum, which is not stored either.
            sum_squares: The sum of their squares, which is not stored either.
            bucket_limits: The right edge of each bucket.
            bucket_counts: The count of each bucket.
            global_step: The training step. By default it is 0.
            walltime: The time in seconds since 1970. By default it is the time of the call.

        Raises:
            ValueError: The limits and counts are not vectors of one length.
        """
        histogram = conventions.CountedHistogram(
            low=min, high=max, rights=bucket_limits, counts=bucket_counts
        )
        self._write(tag, histogram, global_step, walltime)

    def add_image(
        self,
        tag: str,
        img_tensor: ArrayLike,
        global_step: _Step = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
        *,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        """Store an image exactly, with its channels last.

        Args:
            tag: The image's name.
            img_tensor: Pixels with 1 to 4 channels. Two are grey and alpha, and are stored as RGBA.
            global_step: The training step. By default it is 0.
            walltime: The time in seconds since 1970. By default it is the time of the call.
            dataformats: A letter of "NHWC" for each axis, such as "HWC" or "HW".
            value_range: The values to draw as black and white. By default they are 0 and 255 for
                uint8, and 0 and 1 for every other dtype, as in torch.

        Raises:
            ValueError: `dataformats` does not fit the shape.
        """
        pixels = as_picture(img_tensor, tag, dataformats, "NHWC")
        kind = conventions.TiledImage if pixels.ndim == 4 else Image
        self._write(
            tag, kind(pixels, value_range=drawn_range(pixels, value_range)), global_step, walltime
        )

    def add_images(
        self,
        tag: str,
        img_tensor: ArrayLike,
        global_step: _Step = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
        *,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        """Store each image of a batch by itself. Stock TensorBoard shows them as one grid.

        Args:
            tag: The batch's name.
            img_tensor: The batch, or a list of images. It is drawn as in `add_image`.
            global_step: The training step. By default it is 0.
            walltime: The time in seconds since 1970. By default it is the time of the call.
            dataformats: A letter of "NHWC" for each axis. For a list it may leave out N.
            value_range: The values to draw as black and white, as in `add_image`.
        """
        self.add_image(tag, img_tensor, global_step, walltime, dataformats, value_range=value_range)

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: ArrayLike,
        box_tensor: ArrayLike,
        global_step: _Step = None,
        walltime: float | None = None,
        rescale: float | str = 1,
        dataformats: Any = "CHW",
        labels: Sequence[str] | None = None,
        *,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        """Store an image and its boxes apart. Stock TensorBoard shows them drawn into it.

        Args:
            tag: The image's name.
            img_tensor: The pixels, which are drawn as in `add_image`.
            box_tensor: A row of x0, y0, x1, y1 in pixels for each box.
            global_step: The training step. By default it is 0.
            walltime: The time in seconds since 1970. By default it is the time of the call.
            rescale: It is left out, with a warning. A str in this position is tensorboardX's
                `dataformats`, and the next argument is then its `labels`.
            dataformats: A letter of "HWC" for each axis.
            labels: A caption for each box. Any other number of them is left out, with a warning.
            value_range: The values to draw as black and white, as in `add_image`.
        """
        if isinstance(rescale, str):
            labels = labels if dataformats == "CHW" else dataformats
            rescale, dataformats = 1, rescale
        pixels = as_picture(img_tensor, tag, dataformats, "HWC")
        captions = None if labels is None else [labels] if isinstance(labels, str) else list(labels)
        if captions is not None and len(captions) != len(box_tensor):
            self._leave_out("labels that are not one to a box", "Pass as many as there are boxes.")
            captions = None
        if rescale != 1:
            self._leave_out("rescale", "Images are stored at their own size.")
        # Each box is a class of its own, whose name is its caption.
        boxes = {"boxes": box_tensor, "labels": np.arange(len(captions)) if captions else None}
        image = conventions.OutlinedImage(
            pixels,
            boxes={"boxes": boxes},
            classes=captions or None,
            value_range=drawn_range(pixels, value_range),
        )
        self._write(tag, image, global_step, walltime)

    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: _Step = None,
        close: bool = True,
        walltime: float | None = None,
    ) -> None:
        """Draw a matplotlib figure, and store it as an image.

        Args:
            tag: The image's name.
            figure: A figure, or a list of them.
            global_step: The training step. By default it is 0.
            close: Whether to close the figures afterwards.
            walltime: The time in seconds since 1970. By default it is the time of the call.
        """
        pixels, _ = as_pixels(figure, f"Figure {tag!r}", tag)
        self.add_image(tag, pixels, global_step, walltime, "NHWC"[-pixels.ndim :])
        if close and (pyplot := sys.modules.get("matplotlib.pyplot")):
            for each in figure if isinstance(figure, list | tuple) else [figure]:
                pyplot.close(each)

    def add_video(
        self,
        tag: str,
        vid_tensor: ArrayLike,
        global_step: _Step = None,
        fps: float = 4,
        walltime: float | None = None,
        dataformats: str = "NTCHW",
        *,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        """Store a batch of clips exactly. Stock TensorBoard plays them as one animated PNG.

        Args:
            tag: The batch's name.
            vid_tensor: The frames, which are drawn as in `add_image`.
            global_step: The training step. By default it is 0.
            fps: Frames a second.
            walltime: The time in seconds since 1970. By default it is the time of the call.
            dataformats: A letter of "NTHWC" for each axis.
            value_range: The values to draw as black and white, as in `add_image`.
        """
        frames = as_picture(vid_tensor, tag, dataformats, "NTHWC")
        video = conventions.TiledVideo(frames, fps, value_range=drawn_range(frames, value_range))
        self._write(tag, video, global_step, walltime)

    def add_audio(
        self,
        tag: str,
        snd_tensor: ArrayLike,
        global_step: _Step = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        """Store one clip of sound exactly.

        Args:
            tag: The clip's name.
            snd_tensor: Samples from -1 to 1, of shape (frames,), (1, frames) or (frames, channels).
            global_step: The training step. By default it is 0.
            sample_rate: Frames a second.
            walltime: The time in seconds since 1970. By default it is the time of the call.
        """
        samples = as_array(snd_tensor, tag).squeeze()
        clip = samples if samples.ndim else samples.reshape(1)
        self._write(tag, Audio(clip, sample_rate), global_step, walltime)

    def add_pr_curve(
        self,
        tag: str,
        labels: ArrayLike,
        predictions: ArrayLike,
        global_step: _Step = None,
        num_thresholds: int = _MAX_THRESHOLDS,
        weights: ArrayLike | None = None,
        walltime: float | None = None,
    ) -> None:
        """Work out a curve of precision against recall, on the host, and store it.

        Args:
            tag: The curve's name.
            labels: The truth for each example, as 0 or 1.
            predictions: The probability of 1 for each example. As in torch, those outside 0 to 1
                are not counted.
            global_step: The training step. By default it is 0.
            num_thresholds: The number of thresholds, which is at least 2 and is cut to 127.
            weights: One weight, or a weight for each example.
            walltime: The time in seconds since 1970. By default it is the time of the call.

        Raises:
            ValueError: The numbers of labels, predictions and weights do not agree.
        """
        thresholds = min(num_thresholds, _MAX_THRESHOLDS)
        curve = PrCurve.count(tag, labels, predictions, weights, thresholds)
        self._write(tag, curve, global_step, walltime)

    def add_pr_curve_raw(
        self,
        tag: str,
        true_positive_counts: ArrayLike,
        false_positive_counts: ArrayLike,
        true_negative_counts: ArrayLike,
        false_negative_counts: ArrayLike,
        precision: ArrayLike,
        recall: ArrayLike,
        global_step: _Step = None,
        num_thresholds: int = _MAX_THRESHOLDS,
        weights: ArrayLike | None = None,
        walltime: float | None = None,
    ) -> None:
        """Store a curve of precision against recall that is already worked out.

        The thresholds are taken to be evenly spaced from 0 to 1.

        Args:
            tag: The curve's name.
            true_positive_counts: The true positives at each threshold.
            false_positive_counts: The false positives at each threshold.
            true_negative_counts: The true negatives at each threshold.
            false_negative_counts: The false negatives at each threshold.
            precision: The precision at each threshold.
            recall: The recall at each threshold.
            global_step: The training step. By default it is 0.
            num_thresholds: It has no effect, since it is the length of the vectors.
            weights: It has no effect.
            walltime: The time in seconds since 1970. By default it is the time of the call.

        Raises:
            ValueError: The six vectors differ in length.
        """
        positives = true_positive_counts, false_positive_counts
        negatives = true_negative_counts, false_negative_counts
        curve = PrCurve([*positives, *negatives, precision, recall])
        self._write(tag, curve, global_step, walltime)

    def add_mesh(
        self,
        tag: str,
        vertices: ArrayLike,
        colors: ArrayLike | None = None,
        faces: ArrayLike | None = None,
        config_dict: Mapping[str, Any] | None = None,
        global_step: _Step = None,
        walltime: float | None = None,
    ) -> None:
        """Store a batch of meshes or point clouds. Each extracts as a PLY file.

        Args:
            tag: The batch's name.
            vertices: x, y and z of each vertex, in shape (meshes, vertices, 3).
            colors: Red, green and blue of each vertex, from 0 to 255, in the same shape.
            faces: The vertex numbers of each triangle, in shape (meshes, faces, 3).
            config_dict: The three.js settings of stock TensorBoard's Mesh dashboard.
            global_step: The training step. By default it is 0.
            walltime: The time in seconds since 1970. By default it is the time of the call.

        Raises:
            ValueError: An array has another shape, or is not real.
        """
        mesh = Mesh(vertices, colors=colors, faces=faces, config=config_dict)
        self._write(tag, mesh, global_step, walltime)

    def add_embedding(
        self,
        mat: ArrayLike,
        metadata: ArrayLike | None = None,
        label_img: ArrayLike | None = None,
        global_step: _Step = None,
        tag: str = "default",
        metadata_header: Sequence[object] | None = None,
    ) -> None:
        """Write the files of stock TensorBoard's projector, beside the event files.

        They are stored before the call returns. The run's earlier embeddings are kept, except one
        of the same tag and step.

        Args:
            mat: A row of real numbers for each point.
            metadata: A label for each point, or with `metadata_header` a row of labels. A tab or a
                line break in a label becomes a space.
            label_img: A thumbnail for each point, in shape NCHW.
            global_step: The training step. By default it is 0.
            tag: The embedding's name.
            metadata_header: The names of the columns of `metadata`.

        Raises:
            ValueError: `mat` is not a matrix, or the labels or thumbnails do not fit it.
        """
        if self._runs.stores:
            write_embedding(
                self._runs.folder,
                tag=tag,
                step=int(self._step(global_step)),
                vectors=mat,
                labels=metadata,
                header=metadata_header,
                images=label_img,
            )

    def add_custom_scalars(self, layout: Mapping[str, Mapping[str, Sequence[Any]]]) -> None:
        """Say which curves share a chart in stock TensorBoard's Custom Scalars dashboard.

        Args:
            layout: `{category: {title: [form, tags]}}`. The form is "Multiline", or "Margin" with
                the three tags of a value and its lower and upper bound.

        Raises:
            ValueError: A margin chart does not have three tags.
        """
        self._write(conventions.ChartLayout.TAG, conventions.ChartLayout(layout), 0)

    def add_custom_scalars_multilinechart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """Call `add_custom_scalars` with one chart of several curves.

        Args:
            tags: The curves' tags.
            category: The name of the chart's group.
            title: The chart's name.
        """
        self.add_custom_scalars({category: {title: ["Multiline", tags]}})

    def add_custom_scalars_marginchart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """Call `add_custom_scalars` with one chart of a curve between two bounds.

        Args:
            tags: The tags of the value, its lower bound and its upper bound.
            category: The name of the chart's group.
            title: The chart's name.
        """
        self.add_custom_scalars({category: {title: ["Margin", tags]}})

    def add_graph(self, *args: object, **kwargs: object) -> None:
        """Warn once that graphs are left out, and store nothing.

        Args:
            *args: The original's arguments, which are ignored.
            **kwargs: They are ignored too.
        """
        self._leave_out("graphs", "Write one with the original writer, to the same folder.")

    add_onnx_graph = add_openvino_graph = add_graph

    def add_summary(
        self, summary: object, global_step: _Step = None, walltime: float | None = None
    ) -> None:
        """Store what a ready-made `Summary` protocol buffer holds, as `file_writer.add_summary`.

        This is how Lightning's logger passes a run's settings. Settings, scalars, tensors, texts,
        histograms, images, audio and PR curves are stored as their kinds. Anything else is left
        out, with a warning.

        Args:
            summary: A `Summary` of TensorBoard, TensorFlow or tensorboardX, or its bytes.
            global_step: The training step. By default it is 0.
            walltime: The time in seconds since 1970. By default it is the time of the call.

        Raises:
            TypeError: `summary` is neither a protocol buffer nor bytes.
            ValueError: It is not a valid `Summary`.
        """
        for tag, value in ready_made.values_in(summary):
            if value is None:
                self._leave_out(
                    f"the ready-made summary {tag!r}",
                    "Write it with an add_ method, or with the original writer to the same folder.",
                )
            else:
                self._write(tag, value, global_step, walltime)

    def add_event(self, event: Any, step: _Step = None, walltime: float | None = None) -> None:
        """Store the summary in a ready-made `Event` protocol buffer, as `add_summary` does.

        Args:
            event: The event. One that holds no summary is left out, with a warning.
            step: The training step. By default it is the event's.
            walltime: The time in seconds since 1970. By default it is the time of the call.
        """
        if event.HasField("summary"):
            self.add_summary(event.summary, event.step if step is None else step, walltime)
        else:
            self._leave_out(
                "events that hold no summary", "Write them with the original writer instead."
            )

    # The methods of flax

    def scalar(self, tag: str, value: ArrayLike, step: _Step) -> None:
        """Store a point of a curve, in its own dtype.

        Args:
            tag: The curve's name.
            value: A number, or an array of one element.
            step: The training step.
        """
        self._write_number(tag, value, step)

    def image(
        self,
        tag: str,
        image: ArrayLike,
        step: _Step,
        max_outputs: int = 3,
        *,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        """Store an image or the start of a batch, as `Image` does.

        Args:
            tag: The image's name.
            image: Pixels of shape HW, HWC, NHW or NHWC. Three axes are HWC if the last is 1 or 3.
            step: The training step.
            max_outputs: How many of a batch's images are stored.
            value_range: The values to draw as black and white, as for `Image`.
        """
        pixels = as_array(image, tag)
        if pixels.ndim == 3 and pixels.shape[-1] not in (1, 3):
            pixels = pixels[..., None]
        kept = pixels[:max_outputs] if pixels.ndim == 4 else pixels
        self._write(tag, conventions.EveryImage(kept, value_range=value_range), step)

    def audio(
        self,
        tag: str,
        audiodata: ArrayLike,
        step: _Step,
        sample_rate: int = 44100,
        max_outputs: int = 3,
    ) -> None:
        """Store the start of a batch of clips, as `Audio` does.

        Args:
            tag: The batch's name.
            audiodata: Samples from -1 to 1, of shape (clips, frames, channels).
            step: The training step.
            sample_rate: Frames a second.
            max_outputs: How many of the clips are stored.
        """
        samples = as_array(audiodata, tag)
        kept = samples[:max_outputs] if samples.ndim == 3 else samples
        self._write(tag, conventions.EveryClip(kept, sample_rate), step)

    def histogram(self, tag: str, values: ArrayLike, step: _Step, bins: int | None = None) -> None:
        """Store a histogram with equal buckets, as `Histogram` does.

        Args:
            tag: The histogram's name.
            values: An array of real numbers.
            step: The training step.
            bins: The number of buckets. By default it is 30.
        """
        self._write(tag, conventions.as_histogram(values, bins), step)

    def text(self, tag: str, textdata: str | bytes, step: _Step) -> None:
        """Store a text, which stock TensorBoard shows as Markdown.

        Args:
            tag: The text's name.
            textdata: A str, or its UTF-8 bytes.
            step: The training step.
        """
        self._write(tag, as_text(textdata), step)

    def write(self, tag: str, tensor: ArrayLike, step: _Step, metadata: object = None) -> None:
        """Store an array or a text exactly.

        Args:
            tag: The value's name.
            tensor: An array of any shape and any numeric dtype, a str, or its UTF-8 bytes.
            step: The training step.
            metadata: TensorBoard's `SummaryMetadata`. It is left out, with a warning.
        """
        is_text = isinstance(tensor, str | bytes)
        self._write(tag, as_text(tensor) if is_text else as_array(tensor, tag), step)
        if metadata:
            self._leave_out(
                "the metadata of write()",
                "To show a value in another plugin's dashboard, give it a Kind with a preview.",
            )

    def hparams(self, hparams: object) -> None:
        """Store the run's settings under the tag "hparams" at step 0.

        Args:
            hparams: The settings, in any form that `HParams` takes.
        """
        self._write("hparams", HParams(hparams), 0)

    # What all the methods share

    def _write(self, tag: str, value: object, step: _Step, walltime: float | None = None) -> None:
        # A program usually opens a SummaryWriter on its first host alone.
        value = _arrays.for_this_host_alone(tag, value)
        self._runs.write(tag, value, self._step(step), self._time(walltime))

    def _write_number(
        self, tag: str, value: ArrayLike, step: _Step, walltime: float | None = None
    ) -> None:
        self._runs.write_number(
            tag, _own_number(value, tag), self._step(step), self._time(walltime)
        )

    def _time(self, given: float | None) -> float | None:
        return self._default_walltime if given is None else given

    def _step(self, given: _Step) -> ArrayLike:
        """Return a step that `Writer` takes. The originals take anything that `int` does."""
        step: Any = self._default_step if given is None else given
        if type(step) is int:
            return step
        return _arrays.for_this_host_alone("step", step) if _arrays.is_array(step) else int(step)

    def _leave_out(self, what: str, remedy: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            warn(f"SummaryWriter leaves out {what}. {remedy}")


def _own_number(value: ArrayLike, tag: str) -> ArrayLike:
    """Return a scalar that this host can store without the others."""
    return as_number(_arrays.for_this_host_alone(tag, value), tag)
