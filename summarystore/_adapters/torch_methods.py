"""The methods of torch's and tensorboardX's `SummaryWriter`, with their arguments and tags."""

import json
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from summarystore._adapters import arguments, embeddings
from summarystore._adapters.base_writer import BaseWriter
from summarystore._kinds import Audio, HParams, Image, pictures, scalar_layout
from summarystore._kinds.arrays import as_array
from summarystore._kinds.binned import BinnedHistogram, CountedHistogram
from summarystore._kinds.mesh import Mesh
from summarystore._kinds.outlined import OutlinedImage
from summarystore._kinds.pr_curve import PrCurve
from summarystore._kinds.tiled import TiledImage, TiledVideo

_MAX_THRESHOLDS = 127
_OUTWARDS = re.compile(r"^/+|(?<![^/])\.\.(?![^/])")


class TorchMethods(BaseWriter):
    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        new_style: Any = False,
        double_precision: Any = False,
        *,
        display_name: str = "",
        summary_description: str = "",
    ) -> None:
        """The value keeps its dtype, whatever the style and precision."""
        self._write(tag, arguments.number(scalar_value, tag), global_step, walltime)
        if display_name or summary_description:
            self._leave_out("display names and descriptions", "Write them with add_text.")

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Writes each value under `main_tag` in a run of its own, so that they share a chart."""
        numbers = {
            key: arguments.number(x, f"{main_tag}/{key}") for key, x in tag_scalar_dict.items()
        }
        prefix = f"{main_tag}/" if self._nests_scalars else f"{main_tag.replace('/', '_')}_"
        for key, number in numbers.items():
            run = _OUTWARDS.sub("_", f"{prefix}{key}")
            self._write(main_tag, number, global_step, walltime, run)
            self._unexported[run] = main_tag, self._unexported.get(run, ("", 0))[1] + 1

    def export_scalars_to_json(self, path: str | os.PathLike[str]) -> None:
        """Saves {folder: [[time, step, value], ...]} for `add_scalars` since the last export."""
        from summarystore._read import Reader

        self.flush()
        curves = {}
        for run, (tag, count) in self._unexported.items() if self._runs else ():
            written = Reader(self._folder / run).summaries(tag=tag, run=".")  # type: ignore[arg-type]
            in_order = sorted(written, key=lambda summary: summary.wall_time)[-count:]
            curves[f"{self.log_dir}/{run}"] = [
                [summary.wall_time, summary.step, float(summary.read())] for summary in in_order
            ]
        with open(path, "w", encoding="utf-8") as file:
            json.dump(curves, file)
        self._unexported = {}

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: Any = None,
        run_name: Any = None,
        global_step: Any = None,
        *,
        name: str | None = None,
    ) -> None:
        """Writes settings and results to a run of their own. The dashboard infers the domains."""
        if isinstance(hparam_domain_discrete, str):  # tensorboardX has name and step here.
            name, hparam_domain_discrete = hparam_domain_discrete, None
        if isinstance(run_name, int):
            run_name, global_step = None, run_name
        metrics = {tag: arguments.number(value, tag) for tag, value in metric_dict.items()}
        if self._runs is not None:
            folder = self._folder / os.fspath(run_name or name or str(time.time()))
            with self._runs.open(folder) as writer:
                writer.write(self._step(global_step), {"hparams": HParams(hparam_dict)})
                writer.write(self._step(global_step), metrics)

    def add_tensor(
        self, tag: str, tensor: Any, global_step: Any = None, walltime: float | None = None
    ) -> None:
        self._write(tag, as_array(tensor, tag), global_step, walltime)

    def add_text(
        self, tag: str, text_string: str, global_step: Any = None, walltime: float | None = None
    ) -> None:
        """The tag becomes `<tag>/text_summary`."""
        self._write(f"{tag}/text_summary", arguments.text(text_string), global_step, walltime)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        self._write(tag, BinnedHistogram(values, bins, max_bins), global_step, walltime)

    def add_histogram_raw(
        self,
        tag: str,
        min: Any,
        max: Any,
        num: Any,
        sum: Any,
        sum_squares: Any,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Stores the buckets, which is all that TensorBoard reads."""
        histogram = CountedHistogram(min, max, bucket_limits, bucket_counts)
        self._write(tag, histogram, global_step, walltime)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        pixels = arguments.channels_last(img_tensor, tag, dataformats, "NHWC")
        kind = TiledImage if pixels.ndim == 4 else Image
        self._write(
            tag, kind(pixels, value_range=arguments.value_range(pixels)), global_step, walltime
        )

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """Stores each image by itself. Stock TensorBoard shows them as one grid."""
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        rescale: Any = 1,
        dataformats: Any = "CHW",
        labels: Sequence[str] | None = None,
    ) -> None:
        """Stores the image and its boxes apart. Stock TensorBoard shows them drawn into it."""
        if isinstance(rescale, str):  # tensorboardX has the format and the labels here.
            labels = labels if dataformats == "CHW" else dataformats
            rescale, dataformats = 1, rescale
        pixels = arguments.channels_last(img_tensor, tag, dataformats, "HWC")
        captions = None if labels is None else [labels] if isinstance(labels, str) else list(labels)
        if captions is not None and len(captions) != len(box_tensor):
            self._leave_out("labels that are not one to a box", "Pass as many as there are boxes.")
            captions = None
        if rescale != 1:
            self._leave_out("rescale", "Images are stored at their own size.")
        image = OutlinedImage(
            pixels, box_tensor, captions, value_range=arguments.value_range(pixels)
        )
        self._write(tag, image, global_step, walltime)

    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: Any = None,
        close: bool = True,
        walltime: float | None = None,
    ) -> None:
        """Takes a matplotlib figure or a list of them."""
        pixels, _ = pictures.as_pixels(figure, f"Figure {tag!r}", tag)
        self.add_image(tag, pixels, global_step, walltime, "NHWC"[-np.ndim(pixels) :])
        if close and (pyplot := sys.modules.get("matplotlib.pyplot")):
            for each in figure if isinstance(figure, list | tuple) else [figure]:
                pyplot.close(each)

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Any = None,
        fps: float = 4,
        walltime: float | None = None,
        dataformats: str = "NTCHW",
    ) -> None:
        frames = arguments.channels_last(vid_tensor, tag, dataformats, "NTHWC")
        video = TiledVideo(frames, fps, value_range=arguments.value_range(frames))
        self._write(tag, video, global_step, walltime)

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: Any = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        """Takes one clip, of shape (frames,), (1, frames) or (frames, channels)."""
        samples = as_array(snd_tensor, tag).squeeze()
        clip = samples if samples.ndim else samples.reshape(1)
        self._write(tag, Audio(clip, sample_rate), global_step, walltime)

    def add_pr_curve(
        self,
        tag: str,
        labels: Any,
        predictions: Any,
        global_step: Any = None,
        num_thresholds: int = _MAX_THRESHOLDS,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        thresholds = min(num_thresholds, _MAX_THRESHOLDS)
        curve = PrCurve.count(tag, labels, predictions, weights, thresholds)
        self._write(tag, curve, global_step, walltime)

    def add_pr_curve_raw(
        self,
        tag: str,
        true_positive_counts: Any,
        false_positive_counts: Any,
        true_negative_counts: Any,
        false_negative_counts: Any,
        precision: Any,
        recall: Any,
        global_step: Any = None,
        num_thresholds: int = _MAX_THRESHOLDS,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        """The vectors' length is the number of thresholds."""
        positives = true_positive_counts, false_positive_counts
        negatives = true_negative_counts, false_negative_counts
        self._write(
            tag, PrCurve([*positives, *negatives, precision, recall]), global_step, walltime
        )

    def add_mesh(
        self,
        tag: str,
        vertices: Any,
        colors: Any = None,
        faces: Any = None,
        config_dict: Mapping[str, Any] | None = None,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        self._write(tag, Mesh(vertices, colors, faces, config_dict), global_step, walltime)

    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: Any = None,
        tag: str = "default",
        metadata_header: Sequence[Any] | None = None,
    ) -> None:
        """Writes the projector's files beside the event files, before it returns."""
        if self._runs is not None:
            step = int(self._step(global_step))
            embeddings.write(self._folder, tag, step, mat, metadata, metadata_header, label_img)

    def add_custom_scalars(self, layout: Mapping[str, Mapping[str, Sequence[Any]]]) -> None:
        self._write(scalar_layout.TAG, scalar_layout.ScalarLayout(layout), 0)

    def add_custom_scalars_multilinechart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        self.add_custom_scalars({category: {title: ["Multiline", tags]}})

    def add_custom_scalars_marginchart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        self.add_custom_scalars({category: {title: ["Margin", tags]}})

    def add_graph(self, *_: Any, **__: Any) -> None:
        """Warns once, and stores nothing."""
        self._leave_out("graphs", "Write one with the original writer, to the same folder.")

    add_onnx_graph = add_openvino_graph = add_graph

    def add_summary(self, *_: Any, **__: Any) -> None:
        """Warns once, and stores nothing. Programs reach it as `file_writer.add_summary`."""
        self._leave_out("ready-made protocol buffers", "Use add_hparams or another add_ method.")

    add_event = add_summary

    def _get_file_writer(self) -> Self:
        return self

    file_writer = property(_get_file_writer)
