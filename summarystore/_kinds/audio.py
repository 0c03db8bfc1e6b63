"""`Audio`, and the WAV files that it becomes."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from summarystore._format import dtypes
from summarystore._kinds.arrays import as_array, as_leaf, whole_number
from summarystore._kinds.protocol import ArrayLike, Attrs, Content, Kind, Names, Preview
from summarystore._kinds.table import as_fields, checked_columns, field_arrays

_PCM_DTYPES = ("uint8", "int16", "int32")
_MAX_CHANNELS = 64
_MAX_SAMPLE_RATE = 10_000_000
_PREVIEW_SAMPLES = 1 << 21
_PLUGIN_DATA = b"\x10\x0b"  # TensorBoard's AudioPluginData(encoding=WAV), serialised.
_WAV_PCM, _WAV_FLOAT = 1, 3


class Audio(Kind):
    """Wraps a clip, (frames,) or (frames, channels), or a batch, (clips, frames, channels).

    The samples are stored exactly, and each clip extracts as a WAV file: PCM as it is, and floats
    as 32-bit floats that are not clipped. Browsers play nothing wider, so float64 gets the `.npy`
    beside it. Stock TensorBoard plays the first three clips up to 2**21 samples each, with floats
    clipped to 16 bits and NaN silent.

    Args:
        data: The samples, with up to 64 channels: floats whose full scale is -1 to 1, or PCM as
            int16, int32 or uint8. For a batch of mono clips, pass `clips[..., None]`.
        sample_rate: Frames a second, as a whole Python number.
        names: What to call the clips' files, as for `Image`.
        ids: An integer for each clip, as for `Image`. -1 marks padding, which is not stored.
        fields: A mapping with a number or a string for each clip, as for `Image`.

    Raises:
        TypeError: From `write`, if the samples have another dtype.
        ValueError: From `write`, if they have another shape, or `sample_rate` is not whole.

    Example:
        ```python
        writer.write(step, {"speech": ss.Audio(waveform, 16000)})
        ```
    """

    kind = "audio"
    extension = ".wav"
    arrays = ("data", "ids", "fields")

    def __init__(
        self,
        data: ArrayLike,
        sample_rate: int,
        *,
        names: Names | None = None,
        ids: ArrayLike | None = None,
        fields: Mapping[str, Any] | None = None,
    ) -> None:
        self.data = data
        self.sample_rate = sample_rate
        self.names = names
        self.ids = as_leaf(ids)
        self.fields = as_fields(fields)

    def content(self, tag: str) -> Content:
        label = f"Audio {tag!r}"
        data = as_array(self.data, tag)
        shape = tuple(data.shape)
        if len(shape) not in (1, 2, 3) or (len(shape) > 1 and not 0 < shape[-1] <= _MAX_CHANNELS):
            raise ValueError(
                f"{label} has shape {shape}; expected (frames,), (frames, channels) or (clips, "
                f"frames, channels) with 1 to {_MAX_CHANNELS} channels. If channels come first, "
                "pass audio.swapaxes(-1, -2); for a batch of mono clips, pass clips[..., None]."
            )
        if dtypes.widened(data.dtype).kind != "f" and data.dtype.name not in _PCM_DTYPES:
            raise TypeError(
                f"{label} has dtype {data.dtype}, whose full scale is not known. Pass floats "
                "from -1 to 1, or PCM as int16, int32 or uint8."
            )
        rate = whole_number(self.sample_rate, 1, _MAX_SAMPLE_RATE)
        if rate is None:
            raise ValueError(
                f"{label} has sample_rate={self.sample_rate!r}. Pass a whole Python number of "
                "frames a second, such as 16000."
            )
        return Content(
            data,
            {"sample_rate": rate},
            item_ndim=min(len(shape), 2),
            ids=self.ids,
            names=self.names,
            arrays=field_arrays(checked_columns(self.fields, label, tag), shape[:-2], label),
        )

    @classmethod
    def preview(
        cls, items: Sequence[np.ndarray], attrs: Attrs, files: Sequence[bytes]
    ) -> Sequence[Preview]:
        frames = _PREVIEW_SAMPLES // items[0][0].size
        # The dashboard takes a file and a caption for each clip.
        rows = [[_wav(_as_pcm(clip[:frames]), attrs["sample_rate"]), b""] for clip in items]
        return [Preview(plugin="audio", tensor=np.array(rows, dtype=object), content=_PLUGIN_DATA)]

    @classmethod
    def export(cls, item: np.ndarray, attrs: Attrs) -> bytes:
        if item.dtype.name not in _PCM_DTYPES:
            with np.errstate(all="ignore"):
                item = item.astype(np.float32, copy=False)  # Browsers do not play float64.
        return _wav(item, attrs["sample_rate"])

    @classmethod
    def exports_exactly(cls, dtype: np.dtype, attrs: Attrs) -> bool:
        return dtype.itemsize <= 4


def _as_pcm(clip: np.ndarray) -> np.ndarray:
    """Turn floats into 16-bit PCM, clipped to full scale and with NaN silent."""
    if clip.dtype.name in _PCM_DTYPES:
        return clip
    clipped = np.nan_to_num(dtypes.widen(clip)).clip(-1, 1).astype(np.float32)
    return np.rint(clipped * 32767).astype(np.int16)


def _wav(samples: np.ndarray, sample_rate: int) -> bytes:
    """Make a WAV file. Python's `wave` module would do, except that it cannot write floats."""
    channels = samples.shape[1] if samples.ndim == 2 else 1
    frame_bytes = channels * samples.itemsize
    is_float = samples.dtype.kind == "f"
    form = struct.pack(
        "<HHIIHH",
        _WAV_FLOAT if is_float else _WAV_PCM,
        channels,
        sample_rate,
        sample_rate * frame_bytes,
        frame_bytes,
        8 * samples.itemsize,
    )
    if is_float:  # Any format but PCM needs an empty extension, and a count of its frames.
        header = b"fmt " + _size(18) + form + bytes(2) + b"fact" + _size(4) + _size(len(samples))
    else:
        header = b"fmt " + _size(16) + form
    header = b"WAVE" + header + b"data" + _size(samples.nbytes)
    padding = bytes(samples.nbytes % 2)
    size = _size(len(header) + samples.nbytes + len(padding))
    return b"".join([b"RIFF", size, header, dtypes.as_bytes(samples), padding])


def _size(count: int) -> bytes:
    # The largest size means "up to the end of the file", as in a WAV that is streamed.
    return struct.pack("<I", min(count, (1 << 32) - 1))
