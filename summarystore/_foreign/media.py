"""Recognises and decodes the images and sounds that other writers store as files.

Everything is judged from the bytes, because the sizes and types that writers declare can be wrong.
A header may claim any size, so it is checked before memory is allocated for it.
"""

import collections
import contextlib
import dataclasses
import io
import math
import struct
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from summarystore._errors import CorruptDataError, SummaryStoreError
from summarystore._format.codecs import MAX_IMAGE_BYTES

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

UNKNOWN = ".bin"
FRAMES = "frames"
"""The attribute that counts an animation's frames, and the array that holds them."""

_MAX_RATIO = 1000
_SIGNATURES = {
    b"\x89PNG\r\n\x1a\n": ".png",
    b"\xff\xd8\xff": ".jpg",
    b"GIF87a": ".gif",
    b"GIF89a": ".gif",
    b"II*\0": ".tif",
    b"MM\0*": ".tif",
    b"fLaC": ".flac",
    b"OggS": ".ogg",
    b"ID3": ".mp3",
    b"\xff\xfb": ".mp3",
    b"\xff\xf3": ".mp3",
    b"\xff\xf2": ".mp3",
    b"\x1a\x45\xdf\xa3": ".webm",
    b"%PDF-": ".pdf",
}
_PILLOW_FORMATS = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".gif": "GIF",
    ".tif": "TIFF",
    ".bmp": "BMP",
    ".webp": "WEBP",
}
_PNG_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_WAV_PCM, _WAV_FLOAT, _WAV_EXTENSIBLE = 1, 3, 0xFFFE
_WAV_DTYPES = {
    (_WAV_PCM, 8): "uint8",
    (_WAV_PCM, 16): "int16",
    (_WAV_PCM, 24): "int32",
    (_WAV_PCM, 32): "int32",
    (_WAV_FLOAT, 32): "float32",
    (_WAV_FLOAT, 64): "float64",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArrayType:
    """The array that some encoded bytes decode to."""

    shape: tuple[int, ...]
    dtype: str


def extension(data: bytes) -> str:
    """Return the file extension that suits these bytes."""
    for signature, found in _SIGNATURES.items():
        if data.startswith(signature):
            return found
    if data.startswith(b"RIFF"):
        return {b"WAVE": ".wav", b"WEBP": ".webp", b"AVI ": ".avi"}.get(data[8:12], UNKNOWN)
    if data.startswith(b"BM") and data[6:10] == bytes(4):
        return ".bmp"
    if data[4:8] == b"ftyp":
        return ".avif" if data[8:12] == b"avif" else ".mp4"
    if data[:256].lstrip().startswith((b"<svg", b"<?xml")) and b"<svg" in data[:1024]:
        return ".svg"
    return UNKNOWN


def is_image(data: bytes) -> bool:
    return extension(data) in _PILLOW_FORMATS


def image_type(data: bytes) -> ArrayType | None:
    """Return the height, width and channels from the header alone, or None if it is unreadable."""
    if data[:4] == b"\x89PNG" and data[12:16] == b"IHDR" and len(data) >= 26:
        width, height, depth, colour = struct.unpack_from(">IIBB", data, 16)
        if colour in _PNG_CHANNELS:
            dtype = "uint16" if depth == 16 and colour == 0 else "uint8"
            return ArrayType(shape=(height, width, _PNG_CHANNELS[colour]), dtype=dtype)
    if data[:4] == b"GIF8" and len(data) >= 10:
        width, height = struct.unpack_from("<HH", data, 6)
        return ArrayType(shape=(height, width, 3), dtype="uint8")
    try:
        image = _open(data)
    except SummaryStoreError:
        return None
    channels = 4 if image.has_transparency_data else 1 if image.mode in ("1", "L") else 3
    return ArrayType(shape=(image.height, image.width, channels), dtype="uint8")


def _open(data: bytes) -> "ImageFile":
    from PIL import Image

    name = _PILLOW_FORMATS.get(extension(data))
    if name is None:
        raise SummaryStoreError(
            "The image is in a format that cannot be decoded here. encoded() gives its bytes."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            return Image.open(io.BytesIO(data), formats=[name])
    except Image.DecompressionBombError:
        raise _too_large("The image has more pixels than Pillow opens") from None
    except Exception as error:  # Pillow's parsers raise nearly anything on bad input.
        raise CorruptDataError(f"the {name} image does not open ({error})") from None


def frame_count(data: bytes) -> int:
    """Count the frames of an animation without decoding them. Any other image has one."""
    found = extension(data)
    if found in (".gif", ".webp") or (found == ".png" and b"acTL" in data[: data.find(b"IDAT")]):
        with contextlib.suppress(Exception):  # Reading the image will say what is wrong with it.
            return getattr(_open(data), "n_frames", 1)
    return 1


def check_size(images: Sequence[bytes], *, every_frame: bool) -> None:
    """Refuse images that claim more pixels than their bytes can be expected to hold."""
    claimed = stored = 0
    for data, repeats in collections.Counter(images).items():
        found = image_type(data) or ArrayType(shape=(0,), dtype="uint8")
        frame_bytes = math.prod(found.shape) * np.dtype(found.dtype).itemsize
        if frame_bytes > MAX_IMAGE_BYTES:
            raise _too_large(f"The image has the shape {found.shape}")
        claimed += frame_bytes * repeats * (frame_count(data) if every_frame else 1)
        stored += len(data)
    if claimed > MAX_IMAGE_BYTES + _MAX_RATIO * stored:
        raise _too_large(f"Images of {stored:,} bytes would decode to {claimed:,}")


def _too_large(what: str) -> SummaryStoreError:
    """A refusal, which is not damage: the stored bytes are intact."""
    return SummaryStoreError(
        f"{what}, which is beyond the limit for decoding. encoded() gives the stored file."
    )


def decode_image(data: bytes) -> np.ndarray:
    """Return the pixels, as HWC. An animation gives its first frame."""
    return decode_frames(data, every_frame=False)[0]


def decode_frames(data: bytes, *, every_frame: bool = True) -> np.ndarray:
    """Return the pixels of an animation, as THWC, each frame drawn over those before it."""
    check_size([data], every_frame=every_frame)
    array_type, image = image_type(data), _open(data)
    if array_type is None or (image.height, image.width) != array_type.shape[:2]:
        raise CorruptDataError("the image's header contradicts itself")
    frames = np.empty(
        (frame_count(data) if every_frame else 1, *array_type.shape), array_type.dtype
    )
    try:
        for number in range(len(frames)):
            with warnings.catch_warnings(action="ignore"):
                image.seek(number)
            if (image.height, image.width) != array_type.shape[:2]:
                raise ValueError(f"frame {number} is larger than the image")
            frame = (
                image.convert(_MODES[array_type.shape[2]]) if array_type.dtype == "uint8" else image
            )
            frames[number] = np.asarray(frame).reshape(array_type.shape)
    except Exception as error:
        raise CorruptDataError(f"the image does not decode ({error})") from None
    return frames


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wav(ArrayType):
    """The samples of a WAV file, as frames by channels, which lie from byte `start` on."""

    sample_rate: int
    sample_bytes: int
    start: int


def wav_header(data: bytes) -> Wav | None:
    """Read the header of an uncompressed WAV file, or return None for anything else."""
    position, form = 12, None
    while extension(data) == ".wav" and position + 8 <= len(data):
        name, length = struct.unpack_from("<4sI", data, position)
        position += 8
        if name == b"fmt " and position + 16 <= len(data):
            code, channels, rate, bits = struct.unpack_from("<HHI6xH", data, position)
            if code == _WAV_EXTENSIBLE:
                code = int.from_bytes(data[position + 24 : position + 26], "little")
            if not channels or (code, bits) not in _WAV_DTYPES:
                return None
            form = channels, rate, bits // 8, _WAV_DTYPES[code, bits]
        elif name == b"data" and form:
            channels, rate, width, dtype = form
            frames = min(length, len(data) - position) // (channels * width)
            return Wav(
                shape=(frames, channels),
                dtype=dtype,
                sample_rate=rate,
                sample_bytes=width,
                start=position,
            )
        position += length + length % 2
    return None


def decode_audio(data: bytes) -> np.ndarray:
    """Return frames by channels. 24-bit samples fill the high bytes of an int32."""
    wav = wav_header(data)
    if wav is None:
        raise SummaryStoreError("Only uncompressed WAV is decoded. encoded() gives the bytes.")
    raw = np.frombuffer(data, np.uint8, math.prod(wav.shape) * wav.sample_bytes, wav.start)
    if wav.sample_bytes == 3:
        raw = np.pad(raw.reshape(-1, 3), ((0, 0), (1, 0)))
    return raw.reshape(-1).view(wav.dtype).reshape(wav.shape)
