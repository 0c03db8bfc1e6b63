"""What a stored array means: its checks, its preview for stock TensorBoard and its ordinary file.

`protocol` defines `Kind`, and each kind has a module. The writer comes in by `value`, which turns
a user's leaf into a `Value`. The reader and extraction come in by `registry`, which finds a kind by
its stored name, and by `dialects` for other writers' logs. `arrays` converts and checks what
every kind is given.
"""

from summarystore._kinds.audio import Audio
from summarystore._kinds.histogram import Histogram
from summarystore._kinds.hparams import HParams
from summarystore._kinds.image import Image, Video
from summarystore._kinds.protocol import (
    BOXES,
    FIELDS,
    IDS,
    MASKS,
    SIZES,
    ArrayLike,
    Attrs,
    Content,
    Kind,
    Names,
    Preview,
)
from summarystore._kinds.registry import ExportError
from summarystore._kinds.table import Table
from summarystore._kinds.tensor import Scalar, Statistics, Tensor
from summarystore._kinds.text import File, Text
from summarystore._kinds.value import Value, curve_point, has_preview, value_of

# The reader has tables of its own for these kinds: curves, rows of statistics, a run's settings.
SCALAR, STATISTICS, HPARAMS = Scalar.kind, Statistics.kind, HParams.kind

__all__ = [
    "BOXES",
    "FIELDS",
    "HPARAMS",
    "IDS",
    "MASKS",
    "SCALAR",
    "SIZES",
    "STATISTICS",
    "ArrayLike",
    "Attrs",
    "Audio",
    "Content",
    "ExportError",
    "File",
    "HParams",
    "Histogram",
    "Image",
    "Kind",
    "Names",
    "Preview",
    "Table",
    "Tensor",
    "Text",
    "Value",
    "Video",
    "curve_point",
    "has_preview",
    "value_of",
]
