"""The precision-recall curves that `SummaryWriter` and other writers store."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from summarystore._format import dtypes
from summarystore._format.wire import varint
from summarystore._kinds.arrays import as_widened
from summarystore._kinds.protocol import ArrayLike, Attrs, Content, Kind, Preview

_HEADER = "threshold,true_positives,false_positives,true_negatives,false_negatives,precision,recall"
_THRESHOLDS_KEY = b"\x10"  # The key of `num_thresholds` in TensorBoard's PrCurvePluginData.


class PrCurve(Kind):
    """Six rows, in the order of `_HEADER`, with a column for each threshold.

    The thresholds are not stored, since TensorBoard spaces them evenly from 0 to 1.
    """

    kind = "pr_curve"
    extension = ".csv"

    def __init__(self, data: Sequence[ArrayLike]) -> None:
        self.data = data

    @classmethod
    def count(
        cls,
        tag: str,
        labels: ArrayLike,
        scores: ArrayLike,
        weights: ArrayLike | None,
        thresholds: int,
    ) -> Self:
        """Work out the curve of `scores`. As in torch, those outside 0 to 1 are not counted."""
        truth = as_widened(labels, tag).ravel().astype(np.float64)
        scores = as_widened(scores, tag).ravel()
        weights = as_widened(1.0 if weights is None else weights, tag).ravel()
        if truth.size != scores.size or weights.size not in (1, scores.size) or thresholds < 2:
            raise ValueError(
                f"The PR curve {tag!r} has {truth.size} labels, {scores.size} predictions, "
                f"{weights.size} weights and {thresholds} thresholds. Pass a label for each "
                "prediction, one weight or as many, and at least two thresholds."
            )
        with np.errstate(all="ignore"):
            bucket = np.floor(scores * np.float32(thresholds - 1))
            counted = (bucket >= 0) & (bucket < thresholds)

            def from_each_threshold(shares: np.ndarray) -> np.ndarray:
                in_bucket = np.bincount(bucket[counted].astype(int), shares[counted], thresholds)
                return in_bucket[::-1].cumsum()[::-1]

            tp = from_each_threshold(truth * weights)
            fp = from_each_threshold((1 - truth) * weights)
            precision, recall = tp / np.maximum(tp + fp, 1e-7), tp / np.maximum(tp[0], 1e-7)
            return cls([tp, fp, fp[0] - fp, tp[0] - tp, precision, recall])

    def content(self, tag: str) -> Content:
        rows = [as_widened(row, tag) for row in self.data]
        shapes = {row.shape for row in rows}
        if len(shapes) != 1 or rows[0].ndim != 1:
            raise ValueError(
                f"The PR curve {tag!r} has rows of shapes {sorted(shapes)}. Pass six vectors, "
                "each with a number for every threshold."
            )
        return Content(np.stack(rows))

    @classmethod
    def preview(
        cls, items: Sequence[np.ndarray], attrs: Attrs, files: Sequence[bytes]
    ) -> Sequence[Preview]:
        content = _THRESHOLDS_KEY + varint(items[0].shape[1])
        return [Preview(plugin="pr_curves", tensor=items[0].astype(np.float32), content=content)]

    @classmethod
    def export(cls, item: np.ndarray, attrs: Attrs) -> bytes:
        thresholds = np.linspace(0, 1, item.shape[1]).tolist()
        rows = zip(thresholds, *dtypes.widen(item).tolist(), strict=True)
        return "\n".join([_HEADER, *(",".join(map(repr, row)) for row in rows), ""]).encode()

    @classmethod
    def exports_exactly(cls, dtype: np.dtype, attrs: Attrs) -> bool:
        return True
