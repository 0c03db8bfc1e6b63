"""Save any array from inside a jitted step. Browse it in TensorBoard. Get it back, bit for bit."""

import importlib
from typing import TYPE_CHECKING, Any

from summarystore._errors import CorruptDataError, SummaryStoreError

if TYPE_CHECKING:
    from summarystore._adapters import MetricWriter, SummaryWriter
    from summarystore._analysis import ComparedWrite, Difference, Differences, diff
    from summarystore._arrays import Sharded
    from summarystore._capture import tap
    from summarystore._extract import Report, extract
    from summarystore._format.stats import Stats
    from summarystore._jax.collect import collect
    from summarystore._jax.explain import Explanation, explain
    from summarystore._jax.jit import jit
    from summarystore._kinds import (
        Audio,
        Content,
        File,
        Histogram,
        HParams,
        Image,
        Kind,
        Preview,
        Table,
        Tensor,
        Video,
    )
    from summarystore._read import (
        Finding,
        Findings,
        Growth,
        Loss,
        Reader,
        RunStatus,
        Selection,
        Summary,
        TagInfo,
    )
    from summarystore._write import Writer

__version__ = "0.1.0"

__all__ = [
    "Audio",
    "ComparedWrite",
    "Content",
    "CorruptDataError",
    "Difference",
    "Differences",
    "Explanation",
    "File",
    "Finding",
    "Findings",
    "Growth",
    "HParams",
    "Histogram",
    "Image",
    "Kind",
    "Loss",
    "MetricWriter",
    "Preview",
    "Reader",
    "Report",
    "RunStatus",
    "Selection",
    "Sharded",
    "Stats",
    "Summary",
    "SummaryStoreError",
    "SummaryWriter",
    "Table",
    "TagInfo",
    "Tensor",
    "Video",
    "Writer",
    "collect",
    "diff",
    "explain",
    "extract",
    "jit",
    "tap",
]

# Each name loads on first use, so that the command starts without numpy.
_MODULES = {
    "_adapters": ("MetricWriter", "SummaryWriter"),
    "_analysis": ("ComparedWrite", "Difference", "Differences", "diff"),
    "_extract": ("Report", "extract"),
    "_format.stats": ("Stats",),
    "_arrays": ("Sharded",),
    "_capture": ("tap",),
    "_jax.collect": ("collect",),
    "_jax.explain": ("Explanation", "explain"),
    "_jax.jit": ("jit",),
    "_kinds": ("Audio", "File", "HParams", "Histogram", "Image", "Table", "Tensor", "Video"),
    "_kinds.protocol": ("Content", "Kind", "Preview"),
    "_read": (
        "Finding",
        "Findings",
        "Growth",
        "Loss",
        "Reader",
        "RunStatus",
        "Selection",
        "Summary",
        "TagInfo",
    ),
    "_write": ("Writer",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
