"""Says which kind another writer's value is, by the dashboard that it was meant for.

Only the reader imports this, so that a process that only writes never loads `_foreign`.
"""

import json
from collections.abc import Mapping
from typing import Any

from summarystore._foreign import Dashboard
from summarystore._kinds.audio import Audio
from summarystore._kinds.histogram import Histogram
from summarystore._kinds.hparams import SESSION_TAG, HParams, flattened
from summarystore._kinds.image import Image
from summarystore._kinds.mesh import Mesh
from summarystore._kinds.pr_curve import PrCurve
from summarystore._kinds.protocol import Kind
from summarystore._kinds.tensor import Scalar, Tensor
from summarystore._kinds.text import Graph, Raw, Text

KINDS: Mapping[Dashboard, type[Kind]] = {
    Dashboard.AUDIO: Audio,
    Dashboard.GRAPHS: Graph,
    Dashboard.HISTOGRAMS: Histogram,
    Dashboard.HPARAMS: HParams,
    Dashboard.IMAGES: Image,
    Dashboard.MESH: Mesh,
    Dashboard.PR_CURVES: PrCurve,
    Dashboard.PROJECTOR: Tensor,
    Dashboard.SCALARS: Scalar,
    Dashboard.TEXT: Text,
    Dashboard.NONE: Tensor,
    Dashboard.UNKNOWN: Raw,
}

TRAINER_TEXTS = {"args/text_summary": "", "model_config/text_summary": "model."}
"""The texts in which Hugging Face's trainer writes its settings, with a prefix for their names."""

_WITHOUT_SETTINGS = ("_hparams_/experiment", "_hparams_/session_end_info")


def settings(tag: str, text: str) -> dict[str, Any]:
    """Return the settings in any writer's summary of hyperparameters, as a flat dict.

    It is empty for the records in which other writers declare an experiment or end a session.
    """
    if tag in _WITHOUT_SETTINGS:
        return {}
    stored = json.loads(text)
    return flattened(stored.get("hparams", {}) if tag == SESSION_TAG else stored)


def trainer_settings(tag: str, text: str) -> dict[str, Any]:
    """Return the settings in one of `TRAINER_TEXTS`, or none if it is not a JSON object."""
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return flattened(stored, TRAINER_TEXTS[tag]) if isinstance(stored, dict) else {}
