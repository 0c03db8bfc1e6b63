"""The tab's side of HTTP: it checks a request's parameters, and builds safe responses.

A log may come from anyone, and the tab serves its contents from TensorBoard's own origin. Every
response is therefore built here, with headers that keep a browser from running it.
"""

import gzip
import json
import re
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence

from werkzeug.wrappers import Response

_INT64 = range(-(2**63), 2**63)
_INTEGER = re.compile(r"-?[0-9]{1,19}")
_GZIP_FROM_BYTES = 16 * 1024

Json = Mapping[str, object] | Sequence[object] | int | None
"""What a route returns if it does not build its own response."""

JAVASCRIPT = "text/javascript; charset=utf-8"
BINARY = "application/octet-stream"


class RequestError(Exception):
    """A request that will not be served. The message is shown to the person who made it."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Query:
    """A request's parameters. Each accessor refuses, with status 400, one that is malformed."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def optional(self, name: str) -> str | None:
        return self._values.get(name)

    def text(self, name: str) -> str:
        if name not in self._values:
            raise RequestError(400, f"The parameter {name!r} is required.")
        return self._values[name]

    def choice(self, name: str, choices: Sequence[str]) -> str:
        """Return one of `choices`, by default the first."""
        value = self._values.get(name, choices[0])
        if value not in choices:
            raise RequestError(400, f"{name}={value!r} is not one of {', '.join(choices)}.")
        return value

    def integer(self, name: str, within: range = _INT64) -> int:
        return _integer(name, self.text(name), within)

    def optional_integer(self, name: str, within: range = _INT64) -> int | None:
        return self.integer(name, within) if name in self._values else None

    def integers(self, name: str, count: int, within: range) -> tuple[int, ...]:
        parts = self.text(name).split(",")
        if len(parts) != count:
            raise RequestError(400, f"{name} needs {count} integers with commas between them.")
        return tuple(_integer(name, part, within) for part in parts)

    def numbers(self, name: str, count: int) -> tuple[float, ...]:
        try:
            numbers = tuple(map(float, self.text(name).split(",")))
        except ValueError:
            numbers = ()
        if len(numbers) != count:
            raise RequestError(400, f"{name} needs {count} numbers with commas between them.")
        return numbers

    def layer(self, name: str) -> tuple[int, ...] | None:
        """Parse a summary's `at`, such as `3` or `3,1`. Return None if it is not given."""
        text = self._values.get(name)
        if text is None:
            return None
        return tuple(_integer(name, part, _INT64) for part in text.split(",") if text)

    def strings(self, name: str, max_count: int) -> list[str]:
        """Parse a list of strings. It travels as JSON, because a tag may hold any separator."""
        try:
            values = json.loads(self.text(name))
        except (ValueError, RecursionError):
            values = None
        if not isinstance(values, list) or not all(isinstance(v, str) for v in values):
            raise RequestError(400, f"{name} must be a JSON list of strings.")
        if len(values) > max_count:
            raise RequestError(
                413, f"{name} has {len(values)} entries; ask for at most {max_count}."
            )
        return values

    def optional_strings(self, name: str, max_count: int) -> list[str] | None:
        return self.strings(name, max_count) if name in self._values else None

    def index(self, name: str, shape: Sequence[int]) -> tuple[int | slice, ...]:
        """Parse an index such as `3,:,0:64`, and give it an entry with bounds for every axis."""
        text = self._values.get(name, "")
        parts = text.split(",") if text else []
        if len(parts) > len(shape):
            raise RequestError(400, f"{name}={text!r} has too many axes for shape {list(shape)}.")
        index: list[int | slice] = []
        for part, size in zip(parts + [":"] * len(shape), shape, strict=False):
            first, colon, last = part.partition(":")
            if colon:
                start = _integer(name, first or "0", range(size + 1))
                stop = _integer(name, last or str(size), range(start, size + 1))
                index.append(slice(start, stop))
            else:
                index.append(_integer(name, first, range(size)))
        return tuple(index)


def _integer(name: str, text: str, within: range) -> int:
    if not _INTEGER.fullmatch(text):
        raise RequestError(400, f"{name} needs an integer, not {text[:40]!r}.")
    if int(text) not in within:
        allowed = f"{within.start} to {within.stop - 1}" if within else "nothing, as it is empty"
        raise RequestError(400, f"{name} is out of range at {text}; it allows {allowed}.")
    return int(text)


def respond(body: bytes | Iterable[bytes], content_type: str, status: int = 200) -> Response:
    return Response(
        body,
        status,
        content_type=content_type,
        headers={
            "Cache-Control": "no-cache",
            "X-Content-Type-Options": "nosniff",
            # Even opened in a window of its own, nothing stored runs in TensorBoard's origin.
            "Content-Security-Policy": "default-src 'none'; img-src 'self'; sandbox",
        },
    )


def respond_json(value: object, *, may_gzip: bool) -> Response:
    body = json.dumps(value, allow_nan=False, separators=(",", ":")).encode()
    if not may_gzip or len(body) < _GZIP_FROM_BYTES:
        return respond(body, "application/json")
    response = respond(gzip.compress(body, 1), "application/json")
    response.headers["Content-Encoding"] = "gzip"
    return response


def respond_error(status: int, message: str) -> Response:
    return respond(message.encode(errors="replace"), "text/plain; charset=utf-8", status)


def as_download(response: Response, filename: str) -> Response:
    """Make a browser save the response, under a name that can hold no path and no header."""
    plain = re.sub(r'[\x00-\x1f\x7f/\\:*?"<>|]', "_", filename)[-200:]
    quoted = urllib.parse.quote(plain, safe="", errors="replace")
    response.headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{quoted}"
    return response
