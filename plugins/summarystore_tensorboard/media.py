"""Routes that serve one item: its file, a thumbnail, or its text."""

import codecs
import io
import json
import math
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from werkzeug.wrappers import Response

import summarystore as ss
from summarystore_tensorboard import web
from summarystore_tensorboard.library import Found, Library
from summarystore_tensorboard.values import pieces
from summarystore_tensorboard.web import Query, Refusal

# Only these are served as what they are. Neither a name nor a kind is trusted, and HTML and SVG,
# which can hold scripts, are not here.
_SIGNATURES = {
    rb"\x89PNG\r\n\x1a\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
    rb"RIFF....WAVE": "audio/wav",
    rb"ID3[\x02-\x04]": "audio/mpeg",
    rb"fLaC": "audio/flac",
    rb"OggS\x00": "audio/ogg",
    rb"....ftyp(isom|iso[2-6]|mp4[12]|avc1|M4V )": "video/mp4",
    rb"\x1a\x45\xdf\xa3": "video/webm",
}
_OPAQUE = "application/octet-stream"
_MAX_ENCODED_BYTES = 256 * 2**20
_MAX_PREVIEW_BYTES = 256 * 1024
_MAX_HEX_BYTES = 1024
_MAX_PLAYING_VALUES = 2**22

# A decoded photo is tens of MiB, and a gallery asks for many at once.
_decoders = threading.BoundedSemaphore(2)


def content_type(data: bytes) -> str:
    matches = (name for start, name in _SIGNATURES.items() if re.match(start, data, re.DOTALL))
    return next(matches, _OPAQUE)


def serve_content(library: Library, query: Query) -> Response:
    """An item as its ordinary file."""
    found, item = _item(library, query)
    summary = found.summary
    if _is_plain_bytes(summary) and summary.shape[0] > _MAX_ENCODED_BYTES // 8:
        parts = (summary.read(piece).tobytes() for piece in pieces((slice(0, summary.shape[0]),)))
        response = web.respond(parts, content_type(_start(summary, item)[0]))
        response.content_length = summary.shape[0]
    else:
        data = _encoded(summary, item)
        response = web.respond(data, content_type(data))
    if "download" in query or response.content_type == _OPAQUE:
        web.as_download(response, _filename(summary, item))
    return _cacheable(response, found, query)


def serve_thumbnail(library: Library, query: Query) -> Response:
    found, item = _item(library, query)
    side = query.integer("side", range(16, 1025))
    key = ("thumbnail", found.id, item, side)
    data = found.run.arrays.get(key, lambda: _thumbnail(found.summary, item, side), len)
    return _cacheable(web.respond(data, content_type(data)), found, query)


def serve_preview(library: Library, query: Query) -> Any:
    """How to show an item in place: as media, as text, or as the hex of its first bytes."""
    found, item = _item(library, query)
    start, size_bytes = _start(found.summary, item)
    preview = {
        "name": _filename(found.summary, item),
        "type": _OPAQUE if found.summary.kind == "text" else content_type(start),
        "sizeBytes": size_bytes,
        "truncated": len(start) < size_bytes,
    }
    if preview["type"] != _OPAQUE:
        return preview
    is_text = found.summary.kind == "text"
    # Incremental, because the cut may fall inside a character.
    decoder = codecs.getincrementaldecoder("utf-8")("replace" if is_text else "strict")
    try:
        if is_text or b"\0" not in start:
            return {**preview, "text": decoder.decode(start, final=len(start) == size_bytes)}
    except UnicodeDecodeError:
        pass
    return {
        **preview,
        "hex": start[:_MAX_HEX_BYTES].hex(),
        "truncated": size_bytes > _MAX_HEX_BYTES,
    }


def serve_hparams(library: Library, query: Query) -> Any:
    """Each setting's value as JSON text. Without a step, a run's latest; null if it has none."""
    if "step" in query:
        summary = library.find(query).summary
    else:
        run = library.run(query.text("run"))
        summaries = run.reader.summaries(run.name, query.text("tag"), kind="hparams")
        if not summaries:
            return None
        summary = summaries[-1]
    if summary.kind != "hparams":
        raise Refusal(400, f"{summary.tag!r} is of kind {summary.kind}, not hparams.")
    return dict(_flattened(json.loads(summary.read()), ""))


def _flattened(settings: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            # As text, because JavaScript would round a large integer, such as a seed.
            yield prefix + name, json.dumps(value, ensure_ascii=False)


def _item(library: Library, query: Query) -> tuple[Found, int]:
    found = library.find(query)
    return found, query.integer("item", range(found.summary.count)) if "item" in query else 0


def _cacheable(response: Response, found: Found, query: Query) -> Response:
    """A URL that carries the summary's id will never mean other bytes."""
    if query.optional("id") == found.id:
        response.headers["Cache-Control"] = "private, max-age=86400"
    return response


def _is_plain_bytes(summary: ss.Summary) -> bool:
    return summary.kind == "file" and len(summary.shape) == 1 and summary.dtype == np.uint8


def _start(summary: ss.Summary, item: int) -> tuple[bytes, int]:
    """The first bytes of an item's file, and the size of the whole."""
    if _is_plain_bytes(summary):
        return summary.read(slice(0, _MAX_PREVIEW_BYTES)).tobytes(), summary.shape[0]
    data = _encoded(summary, item)
    return data[:_MAX_PREVIEW_BYTES], len(data)


def _encoded(summary: ss.Summary, item: int) -> bytes:
    if not summary.count:
        raise Refusal(404, f"{summary.tag!r} has no items at step {summary.step}.")
    size_bytes = math.prod(summary.shape) * summary.dtype.itemsize // summary.count
    if size_bytes > _MAX_ENCODED_BYTES:
        raise Refusal(
            413,
            f"This item is {size_bytes >> 20} MiB, too large to convert inside TensorBoard. "
            "Open it as an array, or use `summarystore extract`.",
        )
    return summary.encoded(item)


def _filename(summary: ss.Summary, item: int) -> str:
    extension = summary.extension(item)
    if summary.names and (path := summary.names[item]):
        name = path.rpartition("/")[2]
        return name if name.lower().endswith(extension.lower()) else name + extension
    number = f"_{item}" if summary.batch else ""
    return f"{summary.tag}_{summary.step:08d}{number}{extension}"


def _first_frame(summary: ss.Summary, item: int, side: int) -> bytes | None:
    """Stands in for a video that is too large to play in a tile."""
    shape = summary.shape[summary.batch :]
    if summary.kind != "video" or 0 in shape:
        return None
    if max(shape[1:3]) <= side and math.prod(shape) <= _MAX_PLAYING_VALUES:
        return None
    return ss.Image.export(summary.read((item, 0) if summary.batch else 0), summary.attrs)


def _thumbnail(summary: ss.Summary, item: int, side: int) -> bytes:
    from PIL import Image

    with _decoders:
        data = _first_frame(summary, item, side) or _encoded(summary, item)
        try:
            image: Image.Image = Image.open(io.BytesIO(data))
            if max(image.size) <= side and (summary.kind == "video" or len(data) < 2**16):
                return data
            if image.mode.startswith("I"):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            elif image.mode not in ("L", "RGB"):
                image = image.convert("RGBA")
            image.thumbnail((side, side), Image.Resampling.BICUBIC)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise Refusal(422, f"Item {item} of {summary.tag!r} is no picture: {error}") from error
    file = io.BytesIO()
    if image.mode == "RGBA":
        image.save(file, "PNG", compress_level=1)
    else:
        image.save(file, "JPEG", quality=88)
    return file.getvalue()
