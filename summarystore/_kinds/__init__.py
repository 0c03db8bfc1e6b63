"""What a stored array means: a module per kind, behind the `Kind` protocol."""

from summarystore._kinds.image import Image
from summarystore._kinds.protocol import Content, Kind, Preview
from summarystore._kinds.registry import lookup
from summarystore._kinds.tensor import Tensor
from summarystore._kinds.text import Text

__all__ = ["Content", "Image", "Kind", "Preview", "Tensor", "Text", "lookup"]
