"""The routes that serve one item of a summary: its file, its picture, and what lies over that.

An item is one image, clip, sound, file or text. `gallery` lists and finds items, and the page then
asks here for each one that is on screen.
"""

import codecs
import colorsys
import contextlib
import io
import math
import re
import threading
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import GifImagePlugin, Image
from werkzeug.wrappers import Response

import summarystore as ss
from summarystore_tensorboard import arrays, web
from summarystore_tensorboard.arrays import StoredArray, read_member, spell
from summarystore_tensorboard.library import Library, Located
from summarystore_tensorboard.web import Json, Query, RequestError

Levels = tuple[float, ...]
"""The two values that are drawn as black and as white."""

# Only bytes that start like this are served as what they are, since neither a name nor a kind can
# be trusted. HTML and SVG are left out, because they can hold scripts.
_SIGNATURES = {
    rb"\x89PNG\r\n\x1a\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
    rb"RIFF....WAVE": "audio/wav",
    rb"ID3[\x02-\x04]": "audio/mpeg",
    rb"fLaC": "audio/flac",
    rb"OggS\x00": "audio/ogg",
    rb"....ftyp(isom|iso[2-9]|mp4[12]|avc1|dash|M4V )": "video/mp4",
    rb"\x1a\x45\xdf\xa3": "video/webm",
}
_MAX_ENCODED_BYTES = 256 * 2**20
_STREAM_FROM_BYTES = 32 * 2**20
_MAX_PREVIEW_BYTES = 256 * 1024
_MAX_HEX_BYTES = 1024
_MAX_WAVE_COLUMNS = 4096
_MAX_PLAYING_VALUES = 2**22
_THUMBNAIL_SIDES = range(16, 1025)
_DEFAULT_GIF_FRAME_MS = 100
_MAX_LABELS = 256
_MAX_BOXES = 2000

# A decoded photo is tens of MiB, and a gallery asks for many at once.
_decoders = threading.BoundedSemaphore(2)


def _requested_item(library: Library, query: Query) -> tuple[Located, int]:
    found = library.find(query)
    return found, query.optional_integer("item", range(found.summary.count)) or 0


def _cacheable(response: Response, found: Located, query: Query) -> Response:
    """Let a browser keep the response if its URL has the summary's id, which fixes the bytes."""
    if query.optional("id") == found.id:
        response.headers["Cache-Control"] = "private, max-age=86400"
    return response


def content_type(data: bytes) -> str:
    matches = (name for start, name in _SIGNATURES.items() if re.match(start, data, re.DOTALL))
    return next(matches, web.BINARY)


# Files, text and sound.


def serve_content(library: Library, query: Query) -> Response:
    """Give an item as its ordinary file. What a browser must not show is always a download."""
    found, item = _requested_item(library, query)
    summary = found.summary
    if _is_plain_bytes(summary) and summary.shape[0] > _STREAM_FROM_BYTES:
        parts = (summary.read(box).tobytes() for box in arrays.pieces(arrays.whole(summary.shape)))
        start, size_bytes = _start_and_size(summary, item)
        response = web.respond(parts, content_type(start))
        response.content_length = size_bytes
    else:
        data = _encoded(summary, item)
        response = web.respond(data, content_type(data))
    if "download" in query or response.content_type == web.BINARY:
        web.as_download(response, query.optional("download") or _filename(found, item))
    return _cacheable(response, found, query)


def serve_preview(library: Library, query: Query) -> Json:
    """Say how to show an item in place: as media, as text, or as the hex of its first bytes."""
    found, item = _requested_item(library, query)
    start, size_bytes = _start_and_size(found.summary, item)
    is_text = found.summary.kind == "text"
    preview = {
        "name": _filename(found, item),
        "path": found.name(item),
        "fields": describe_fields(found, item),
        "extension": found.summary.extension(item),
        "type": web.BINARY if is_text else content_type(start),
        "sizeBytes": size_bytes,
        "truncated": len(start) < size_bytes,
    }
    if preview["type"] != web.BINARY:
        return preview
    if is_text or b"\0" not in start:
        # The decoder is incremental, because the cut may fall inside a character.
        decoder = codecs.getincrementaldecoder("utf-8")("replace" if is_text else "strict")
        with contextlib.suppress(UnicodeDecodeError):
            return preview | {"text": decoder.decode(start, final=len(start) == size_bytes)}
    return preview | {"hex": start[:_MAX_HEX_BYTES].hex(), "truncated": size_bytes > _MAX_HEX_BYTES}


def serve_waveform(library: Library, query: Query) -> Json:
    """Give each channel's lowest and highest sample in each stretch of a clip. Full scale is 1."""
    found, item = _requested_item(library, query)
    summary = found.summary
    if summary.kind != "audio":
        raise RequestError(400, f"{summary.tag!r} is of kind {summary.kind}, not audio.")
    _check_size(summary)
    clip = arrays.widen(summary.read(item if summary.batch else ...))
    if not clip.size:
        return []
    clip = clip.reshape(len(clip), -1)
    count = min(len(clip), query.integer("columns", range(1, _MAX_WAVE_COLUMNS + 1)))
    starts = np.arange(count) * len(clip) // count
    ends = np.array([pick.reduceat(clip, starts) for pick in (np.fmin, np.fmax)], np.float64)
    if clip.dtype.kind in "iu":
        # Unsigned samples are silent in the middle of their range.
        ends = ends / 2.0 ** (8 * clip.itemsize - 1) - (clip.dtype.kind == "u")
    ends = np.nan_to_num(ends, posinf=1, neginf=-1)
    return [{"lows": lows, "highs": highs} for lows, highs in ends.transpose(2, 0, 1).tolist()]


def describe_fields(found: Located, item: int) -> Json:
    """Return pairs of name and exact value. A JSON object would reorder names that are numbers."""
    fields = found.run.data_cache.get(("fields", found.id), lambda: read_fields(found.summary))
    return [[name, spell(values[item : item + 1])[0]] for name, values in fields.items()]


def read_fields(summary: ss.Summary) -> dict[str, np.ndarray]:
    """Return each field that is intact, with a value for each item."""
    fields = {}
    for member in summary.arrays:
        if member.startswith("fields/"):
            # A failed read adds the damage to the run's `losses`, which the page shows.
            with contextlib.suppress(ss.CorruptDataError):
                fields[member.removeprefix("fields/")] = summary.arrays[member].reshape(-1)
    return fields


def _is_plain_bytes(summary: ss.Summary) -> bool:
    """Say whether the array is the file itself, so that any part of it can be read alone."""
    return summary.kind == "file" and len(summary.shape) == 1 and summary.dtype == np.uint8


def _start_and_size(summary: ss.Summary, item: int) -> tuple[bytes, int]:
    if _is_plain_bytes(summary):
        return summary.read(slice(0, _MAX_PREVIEW_BYTES)).tobytes(), summary.shape[0]
    data = _encoded(summary, item)
    return data[:_MAX_PREVIEW_BYTES], len(data)


def _encoded(summary: ss.Summary, item: int) -> bytes:
    if not summary.count:
        raise RequestError(404, f"{summary.tag!r} has no items at step {summary.step}.")
    _check_size(summary)
    return summary.encoded(item)


def _check_size(summary: ss.Summary) -> None:
    size_bytes = math.prod(summary.shape) * summary.dtype.itemsize // max(1, summary.count)
    if size_bytes > _MAX_ENCODED_BYTES:
        raise RequestError(
            413,
            f"This item is {size_bytes >> 20} MiB, too large to convert inside TensorBoard. "
            "Open it as an array, or use `summarystore extract`.",
        )


def _filename(found: Located, item: int) -> str:
    summary = found.summary
    extension = summary.extension(item)
    if path := found.name(item):
        name = path.rpartition("/")[2]
        return name if name.lower().endswith(extension.lower()) else name + extension
    number = f"_{item}" if summary.batch else ""
    return f"{summary.tag}_{summary.step:08d}{number}{extension}"


# Pictures.


def serve_picture(library: Library, query: Query) -> Response:
    """Give an image, or a clip's `frame`, drawn between `levels` or else in its own range."""
    found, item = _requested_item(library, query)
    frame = query.optional_integer("frame", range(2**31))
    with _decoders:
        data = draw(found, item, requested_levels(query), frame)
    response = web.respond(data, content_type(data))
    if "download" in query:
        web.as_download(response, query.text("download") or "picture.png")
    return _cacheable(response, found, query)


def requested_levels(query: Query) -> Levels | None:
    if "levels" not in query:
        return None
    low, high = levels = query.numbers("levels", 2)
    if not (low < high and math.isfinite(high - low)):
        raise RequestError(400, "levels needs two finite numbers, the lower first.")
    return levels


def draw(found: Located, item: int, levels: Levels | None, frame: int | None = None) -> bytes:
    """Return the item's own file wherever that shows what is asked for, and else a new PNG."""
    summary = found.summary
    # The files of 8 and 16 bits hold the stored values, and so take no notice of a range.
    ignores_range = summary.dtype.name in ("uint8", "uint16")
    if summary.kind == "video":
        if frame is None and levels is None:
            return _encoded(summary, item)
    elif frame is not None:
        return _gif_frame(_encoded(summary, item), frame)
    elif summary.kind == "image" and (levels or (ignores_range and "value_range" in summary.attrs)):
        _check_size(summary)
    else:
        return _encoded(summary, item)
    stored = StoredArray(found=found, item=item)
    if 0 in stored.shape or (frame or 0) >= stored.shape[0]:
        raise RequestError(404, f"Item {item} of {summary.tag!r} has no such frame, or no pixels.")
    box = arrays.whole(stored.shape)
    if summary.kind == "video":
        pixels = stored.read(arrays.box_of([frame or 0, *box[1:]]))[0]
    else:
        pixels = stored.read(box)
    levels = levels or summary.attrs.get("value_range")
    if levels is not None and ignores_range:
        pixels = pixels.astype(np.float32)
    return ss.Image.export(pixels, {"value_range": levels})


def _gif_frame(data: bytes, frame: int) -> bytes:
    try:
        gif = Image.open(io.BytesIO(data))
        gif.seek(frame)
        return ss.Image.export(np.asarray(gif.convert("RGBA")), {})
    except (EOFError, OSError) as error:
        raise RequestError(404, f"This item has no frame {frame}.") from error


def serve_thumbnail(library: Library, query: Query) -> Response:
    """Give a picture of at most `side` pixels each way."""
    found, item = _requested_item(library, query)
    side, levels = query.integer("side", _THUMBNAIL_SIDES), requested_levels(query)
    key = ("thumbnail", found.id, item, side, levels)
    data = found.run.data_cache.get(key, lambda: _thumbnail(found, item, side, levels))
    return _cacheable(web.respond(data, content_type(data)), found, query)


def _thumbnail(found: Located, item: int, side: int, levels: Levels | None) -> bytes:
    summary = found.summary
    shape = summary.shape[summary.batch :]
    is_video = summary.kind == "video"
    # The first frame stands in for a video that is too large to play in a tile.
    is_large = is_video and (max(shape[1:3]) > side or math.prod(shape) > _MAX_PLAYING_VALUES)
    with _decoders:
        data = draw(found, item, levels, 0 if is_large else None)
        try:
            image: Image.Image = Image.open(io.BytesIO(data))
            if max(image.size) <= side and (is_video or len(data) < 2**16):
                return data
            if image.mode.startswith("I"):  # Pillow would clip 16 bits instead of scaling them.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            elif image.mode not in ("L", "RGB"):
                image = image.convert("RGBA")
            image.thumbnail((side, side), Image.Resampling.BICUBIC)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            message = f"Item {item} of {summary.tag!r} is no picture: {error}"
            raise RequestError(422, message) from error
    return _compressed(image)


def _compressed(image: Image.Image) -> bytes:
    file = io.BytesIO()
    if image.mode == "RGBA":
        image.save(file, "PNG", compress_level=1)
    else:
        image.save(file, "JPEG", quality=88)
    return file.getvalue()


def serve_drawing(library: Library, query: Query) -> Json:
    """Give the range that an item is drawn in, the finite extremes of its values, and its frames.

    Without `item`, the extremes are those of the whole batch if it has statistics.
    """
    found, item = _requested_item(library, query)
    summary = found.summary
    if arrays.is_text(summary.dtype):
        raise RequestError(400, f"{summary.tag!r} holds text, not numbers.")
    of_batch = batch_range(summary) if "item" not in query or summary.count == 1 else None
    if of_batch:
        return {**of_batch, **_motion(summary, item)}
    levels, extremes = _own_levels(summary), None
    # Bytes that are drawn in their full range cannot be clipped, so they need not be decoded.
    if summary.dtype != np.uint8 or tuple(levels) != (0, 255) or "levels" in query:
        stored = StoredArray(found=found, item=item)
        key = ("extremes", found.id, item)
        extremes = found.run.data_cache.get(key, lambda: _finite_range(stored))
    return {"levels": levels, "extremes": extremes, **_motion(summary, item)}


def batch_range(summary: ss.Summary) -> dict[str, object] | None:
    """Return the range that a batch is drawn in and that of its values, if it has statistics."""
    if summary.stats is None or summary.stats.min is None:
        return None
    return {"levels": _own_levels(summary), "extremes": [summary.stats.min, summary.stats.max]}


def _own_levels(summary: ss.Summary) -> Sequence[float]:
    dtype = arrays.plain_dtype(summary.dtype)
    white = 65535 if dtype == np.uint16 else 255 if dtype.kind in "iu" else 1
    return summary.attrs.get("value_range") or (0, white)


def _finite_range(stored: StoredArray) -> list[float] | None:
    ends = []
    for piece in arrays.pieces(arrays.whole(stored.shape)):
        values = arrays.widen(stored.read(piece))
        finite = values[np.isfinite(values)]
        ends += [float(finite.min()), float(finite.max())] if finite.size else []
    return [min(ends), max(ends)] if ends else None


def _motion(summary: ss.Summary, item: int) -> dict[str, float | None]:
    if summary.kind == "video":
        return {"frames": summary.shape[summary.batch], "fps": summary.attrs["fps"]}
    if summary.extension(item) == ".gif":  # Other writers store a clip as an image.
        gif = Image.open(io.BytesIO(_encoded(summary, item)))
        if isinstance(gif, GifImagePlugin.GifImageFile) and gif.n_frames > 1:
            duration = gif.info.get("duration") or _DEFAULT_GIF_FRAME_MS
            return {"frames": gif.n_frames, "fps": 1000 / duration}
    return {"frames": None, "fps": None}


# Masks and boxes.


def serve_overlays(library: Library, query: Query) -> Json:
    """Give an item's size, masks with the labels in each, boxes, and each label's legend."""
    found, item = _requested_item(library, query)
    masks, boxes, labels = [], [], set()
    for member in found.summary.arrays:
        group, _, name = member.partition("/")
        if group == "masks":
            present = np.unique(read_member(found, member, item)).astype(np.int64).tolist()
            masks.append({"name": name, "labels": present[:_MAX_LABELS], "count": len(present)})
            labels.update(present[:_MAX_LABELS])
        elif group == "boxes" and "/" not in name:
            listed = _boxes(found, member, item)
            boxes.append({"name": name, "boxes": listed[:_MAX_BOXES], "count": len(listed)})
            labels.update(box["label"] for box in listed if box["label"] is not None)
    names = found.summary.attrs.get("classes") or ()
    if not isinstance(names, Mapping):
        names = {str(number): name for number, name in enumerate(names)}
    classes = [
        {"label": label, "name": str(names.get(str(label), label)), "colour": _colour(label)}
        for label in sorted(labels)
    ]
    size = StoredArray(found=found, item=item).shape[:2]
    return {"size": size, "masks": masks, "boxes": boxes, "classes": classes}


def _boxes(found: Located, member: str, item: int) -> list[dict[str, object]]:
    corners = read_member(found, member, item)
    labels: Sequence[int | None] = [None] * len(corners)
    scores: Sequence[str | None] = [None] * len(corners)
    if f"{member}/labels" in found.summary.arrays:
        labels = read_member(found, f"{member}/labels", item).tolist()
    if f"{member}/scores" in found.summary.arrays:
        scores = spell(read_member(found, f"{member}/scores", item))
    return [
        {"corners": spell(box), "label": label, "score": score}
        for box, label, score in zip(corners, labels, scores, strict=True)
        if label != -1  # This label marks padding.
    ]


def serve_mask(library: Library, query: Query) -> Response:
    """Give a mask in its labels' colours, and transparent where the label is among `hidden`.

    With `side`, a larger mask keeps only every nth row and column, down to about that size.
    """
    found, item = _requested_item(library, query)
    mask = read_member(found, f"masks/{query.text('mask')}", item)
    if not mask.size:
        raise RequestError(404, "This mask is empty.")
    if side := query.optional_integer("side", _THUMBNAIL_SIDES):
        stride = max(1, max(mask.shape) // side)
        mask = mask[::stride, ::stride]
    hidden = query.optional_strings("hidden", _MAX_LABELS) or []
    labels, places = np.unique(mask.astype(np.int64), return_inverse=True)
    colours = [(*_colour(label), 255 * (str(label) not in hidden)) for label in labels.tolist()]
    pixels = np.array(colours, np.uint8)[places.reshape(mask.shape)]
    return _cacheable(web.respond(_compressed(Image.fromarray(pixels)), "image/png"), found, query)


def _colour(label: int) -> tuple[int, ...]:
    # Turning by the golden angle gives neighbouring labels hues that lie far apart.
    hue, saturation = (0.7 + label * 0.381966) % 1, 0.85 - 0.25 * (label // 8 % 2)
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, saturation, 1))
