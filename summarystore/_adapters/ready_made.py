"""Turns a `Summary` protocol buffer that a program has built itself into values for a `Writer`.

It is understood by `_foreign`, in the same way as if it were found in another writer's log.
"""

import json
from typing import TYPE_CHECKING

import numpy as np

from summarystore._adapters.conventions import CountedHistogram, EveryClip, EveryImage, as_picture
from summarystore._errors import SummaryStoreError
from summarystore._format import dtypes, wire
from summarystore._kinds import HParams
from summarystore._kinds.hparams import SESSION_TAG
from summarystore._kinds.pr_curve import PrCurve

if TYPE_CHECKING:
    from summarystore._foreign import Description, Unpacked


def values_in(summary: object) -> list[tuple[str, object]]:
    """Return each value's tag and what to write under it, which is None if no kind holds it.

    Raises:
        TypeError: `summary` is neither a protocol buffer nor bytes.
        ValueError: It is not a valid `Summary`.
    """
    # tensorboardX has its own copy of the message classes, so only their bytes are the same.
    encoded = summary.SerializeToString() if hasattr(summary, "SerializeToString") else summary
    if not isinstance(encoded, bytes):
        raise TypeError(
            f"add_summary got a value of type {type(summary).__name__}. Pass a Summary protocol "
            "buffer or its bytes, or use another add_ method."
        )
    try:
        return _translated(encoded)
    except SummaryStoreError as error:
        raise ValueError(
            f"add_summary cannot read its summary: {error}. Pass a valid Summary protocol buffer."
        ) from None


def _translated(encoded: bytes) -> list[tuple[str, object]]:
    from summarystore import _foreign  # Most programs never get here, and it is slow to import.

    event = _foreign.parse(wire.field(wire.SUMMARY, encoded))
    values: list[tuple[str, object]] = []
    for found in _foreign.Dialect().describe(event):
        if isinstance(found, _foreign.Refused):
            raise SummaryStoreError(f"in {found.tag!r}, {found.reason}")
        if isinstance(found, _foreign.Number):
            values.append((found.tag, np.frombuffer(found.bits, dtypes.from_name(found.dtype))[0]))
            continue
        unpacked = _foreign.Unpacked([(found, event)])
        if found.dashboard != _foreign.Dashboard.HPARAMS:
            values.append((found.tag, _as_kind(found, unpacked)))
        elif found.tag == SESSION_TAG:
            # The other records declare the experiment and end the session. The dashboard needs
            # neither, since it infers the columns and the metrics.
            session = json.loads(unpacked.arrays[""].tobytes())
            values.append(("hparams", HParams(session.get("hparams", {}))))
    return values


def _as_kind(found: "Description", unpacked: "Unpacked") -> object:
    from summarystore._foreign import BYTE_STRINGS, Dashboard, media

    match found.dashboard:
        case Dashboard.TEXT:
            return unpacked.arrays[""].tobytes().decode(errors="backslashreplace")
        case Dashboard.HISTOGRAMS if found.shape[0]:
            lefts, rights, counts = unpacked.arrays[""].T
            # Only the older form of histogram says where its values begin and end.
            low, high = (found.stats.min, found.stats.max) if found.stats else (None, None)
            (filled,) = np.nonzero(counts > 0)
            if low is None or high is None:
                low, high = (lefts[filled[0]], rights[filled[-1]]) if filled.size else (0, 0)
            return CountedHistogram(low=low, high=high, rights=rights, counts=counts)
        case Dashboard.PR_CURVES:
            return PrCurve(list(unpacked.arrays[""]))
        case Dashboard.IMAGES if unpacked.files and media.FRAMES not in found.attrs:
            images = [
                as_picture(media.decode_image(file), found.tag, "HWC", "HWC")
                for file in unpacked.files
            ]
            return EveryImage(images if found.batch else images[0])
        case Dashboard.AUDIO if unpacked.files and "sample_rate" in found.attrs:
            clips = [media.decode_audio(file) for file in unpacked.files]
            return EveryClip(clips if found.batch else clips[0], found.attrs["sample_rate"])
        case Dashboard.NONE if found.dtype != BYTE_STRINGS and "plugin" not in found.attrs:
            return unpacked.arrays[""]
    return None
