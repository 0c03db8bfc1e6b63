"""Finds a kind by its stored name."""

from summarystore._kinds.image import Image
from summarystore._kinds.protocol import Kind
from summarystore._kinds.tensor import Scalar, Tensor
from summarystore._kinds.text import Text

_BUILT_IN: dict[str, type[Kind]] = {kind.kind: kind for kind in (Image, Scalar, Tensor, Text)}


def lookup(name: str) -> type[Kind]:
    """The kind called `name`. An unknown one is treated as a tensor."""
    return _BUILT_IN.get(name, Tensor)
