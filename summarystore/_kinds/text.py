"""The kinds that are stored as the bytes of their file: text, any file, and protocol buffers."""

import codecs
import os
import textwrap
from collections.abc import Sequence

import numpy as np

from summarystore._kinds.arrays import as_array
from summarystore._kinds.protocol import ArrayLike, Attrs, Content, Kind, Preview

_TEXT_PREVIEW_BYTES = 256 << 10
_FILE_PREVIEW_BYTES = 4 << 10


class Verbatim(Kind):
    """The base of the kinds whose item is a vector of uint8 that extracts as it is."""

    @classmethod
    def export(cls, item: np.ndarray, attrs: Attrs) -> bytes:
        return item.tobytes()

    @classmethod
    def exports_exactly(cls, dtype: np.dtype, attrs: Attrs) -> bool:
        return True


class Text(Verbatim):
    """A `str`, stored as UTF-8. The writer wraps each bare `str` in one."""

    kind = "text"
    extension = ".txt"
    arrays = ()

    def __init__(self, text: str) -> None:
        self.text = text

    def content(self, tag: str) -> Content:
        # File names that the system could not decode hold lone surrogates.
        return Content(np.frombuffer(self.text.encode(errors="surrogatepass"), np.uint8))

    @classmethod
    def preview(
        cls, items: Sequence[np.ndarray], attrs: Attrs, files: Sequence[bytes]
    ) -> Sequence[Preview]:
        text = items[0][:_TEXT_PREVIEW_BYTES].tobytes().decode(errors="replace")
        if len(items[0]) > _TEXT_PREVIEW_BYTES:
            text += "\n\n(Cut short here. The summarystore tab has all of it.)"
        return [_text_preview(text)]


class File(Verbatim):
    """Wraps bytes that `extract` gives back as a file called `name`, with no extension added.

    `Summary.encoded` gives the bytes, and `Summary.read` gives them as a vector of uint8. Stock
    TensorBoard's Text dashboard shows the name, the size and, if they are text, the first 4 KiB.

    Args:
        data: Bytes, a vector of uint8 (traced or not), or a str, which is stored as UTF-8. It is
            the file's content and never its path.
        name: The file's name. A `/` in it makes folders.

    Raises:
        TypeError: From `write`, if `data` is of another type, such as a path.
        ValueError: From `write`, if `name` is empty or not a str.

    Example:
        ```python
        writer.write(0, {"config": ss.File(path.read_bytes(), "config.yaml")})
        ```
    """

    kind = "file"
    extension = ""

    def __init__(self, data: bytes | str | ArrayLike, name: str | os.PathLike[str]) -> None:
        if isinstance(data, str):
            data = data.encode(errors="surrogatepass")
        if isinstance(data, bytes | bytearray | memoryview):
            # As an array, it can be an argument of a jitted function.
            data = np.frombuffer(bytes(data), np.uint8)
        self.data = data
        self.name = name

    def content(self, tag: str) -> Content:
        label = f"File {tag!r}"
        name = os.fspath(self.name) if isinstance(self.name, os.PathLike) else self.name
        if not (isinstance(name, str) and name):
            raise ValueError(f"{label} has name={name!r:.80}. Pass a str, such as 'config.yaml'.")
        if not hasattr(self.data, "dtype"):
            raise TypeError(
                f"{label} has data of type {type(self.data).__name__}. Pass the file's bytes, "
                "such as path.read_bytes() or buffer.getvalue()."
            )
        data = as_array(self.data, tag)
        if data.dtype != np.uint8 or len(data.shape) != 1:
            raise TypeError(
                f"{label} is an array of dtype {data.dtype} and shape {data.shape}. Pass bytes or "
                "a vector of uint8, or write the array without File."
            )
        # Names without ids are refused under a trace, since they may differ from batch to batch.
        # This one does not, so it gets the id 0.
        return Content(data, {"name": name}, item_ndim=1, ids=np.int32(0), names=[name])

    @classmethod
    def preview(
        cls, items: Sequence[np.ndarray], attrs: Attrs, files: Sequence[bytes]
    ) -> Sequence[Preview]:
        data = items[0]
        text = f"{attrs['name']} ({len(data):,} bytes)"
        # The decoder is incremental because the cut may fall inside a character.
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            start = decoder.decode(data[:_FILE_PREVIEW_BYTES].tobytes())
        except UnicodeDecodeError:
            start = ""
        if start and "\0" not in start:
            text += f"\n\n{start}"
            if len(data) > _FILE_PREVIEW_BYTES:
                text += "\n..."
        # The dashboard renders Markdown, in which indented text is shown as it is.
        return [_text_preview(textwrap.indent(text, "    "))]


def _text_preview(text: str) -> Preview:
    return Preview(plugin="text", tensor=np.array(text.encode(errors="replace"), dtype=object))


class Graph(Verbatim):
    """A model's graph, or a trace of running it. Only other writers store these."""

    kind = "graph"
    extension = ".pb"


class Raw(Verbatim):
    """Another writer's protocol buffer that nothing here understands."""

    kind = "raw"
    extension = ".pb"
