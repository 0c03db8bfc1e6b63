"""Tells URLs from local paths, and keeps credentials out of what is said about them."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from summarystore._errors import SummaryStoreError
from summarystore._format.records import Frozen

# Links of an fsspec chain, the scheme, and "user:password@". A password may hold a slash, as AWS
# secrets do, which only a port number tells from a path with an "@" in it.
_HEAD = re.compile(
    r"(?P<links>(?:[A-Za-z]\w+::)*)(?P<scheme>[A-Za-z][\w+.-]+)://"
    r"(?P<user>[^/@:]*:(?!:|\d+/)[^@]*@|[^/:]*@)?"
)
_COLLAPSED = re.compile(r"(?:^|/)(s3a?|gs|gcs|az|abfss?|hdfs|https?|memory):(?:/|$)")
_COLONS = re.compile(r"::(?![\da-f:]*\])")  # Not those of an IPv6 address.
# "::" starts the next link of a chain after a filesystem that wraps another. In a bucket it is
# part of a name, and elsewhere it is unless a URL follows.
_WRAPPERS = {"dir", "libarchive", "reference", "tar", "zip"}
_BUCKETS = {"abfs", "abfss", "az", "gcs", "gs", "s3", "s3a"}
_USER = re.compile(r"(?<=://)[^/@:\s]*:(?!:|\d+/)[^@\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]+")
_SECRET_NAME = re.compile(r"key|secret|token|pass|credential|auth|sig|cookie|connection", re.I)
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|FSSPEC|GOOGLE|HF)_.*(KEY|SECRET|TOKEN|PASS|CONNECTION)")
TOKEN_KINDS = {"anon", "browser", "cache", "cloud", "google_default"}  # gcsfs's kinds of `token`.


class Url(Frozen, frozen=True, kw_only=True):
    """A URL in parts, so that a path can grow between what comes before and after it."""

    links: str
    """The links of an fsspec chain before the scheme, such as `simplecache::`."""
    scheme: str
    user: str
    """Any `user:password@`."""
    path: str
    tail: str
    """An HTTP query, or the later links of a chain."""

    @property
    def is_chained(self) -> bool:
        return bool(self.links) or self.tail.startswith("::")

    def for_fsspec(self) -> str:
        """Return the URL to make a filesystem from, with credentials and no "::" but a chain's."""
        return f"{self.links}{self.scheme}://{self.user}{_COLONS.sub('_', self.path)}{self.tail}"

    @property
    def _has_secret_user(self) -> bool:
        return ":" in self.user or bool(self.user and self.scheme.startswith("http"))

    def without_credentials(self) -> "Url":
        """Return the URL without a password or a query, which may be a signature."""
        tail = "" if self.tail.startswith("?") else _QUERY.sub(r"\1", _USER.sub("", self.tail))
        return self.replace(user="" if self._has_secret_user else self.user, tail=tail)

    def __repr__(self) -> str:
        """Show the URL without its credentials. This is its `str` too."""
        user = "***@" if self._has_secret_user else self.user
        tail = "?***" if self.tail.startswith("?") else _hide_in_urls(self.tail)
        return f"{self.links}{self.scheme}://{user}{self.path}{tail}"


def parse(text: str) -> Url | str:
    """Return the URL that `text` is, or else its absolute local path."""
    head = _HEAD.match(text)
    if head is None:
        return _absolute(text)
    links, scheme, user = head["links"], head["scheme"].lower(), head["user"] or ""
    if scheme in ("file", "local") and not links:
        return _absolute(text.partition("://")[2])
    rest = text[head.end() :]
    end = None
    if scheme.startswith("http"):
        end = re.search(r"\?", rest)
    elif scheme in _WRAPPERS or (scheme not in _BUCKETS and "://" in rest):
        end = _COLONS.search(rest)
    path, tail = (rest[: end.start()], rest[end.start() :]) if end else (rest, "")
    return Url(links=links, scheme=scheme, user=user, path=path.rstrip("/") or path[:1], tail=tail)


def _absolute(path: str) -> str:
    if not path:
        raise ValueError("The path is empty. Pass '.' for the current folder.")
    if (collapsed := _COLLAPSED.search(path)) and not os.path.lexists(path[: collapsed.end()]):
        scheme = collapsed[1]
        raise SummaryStoreError(
            f"This path has a folder named '{scheme}:', so it looks like a URL that lost a slash, "
            f"as happens in pathlib.Path and os.path.abspath. Pass '{scheme}://...' as a string."
        )
    path = os.path.expanduser(path)
    # Dropping "link/.." by its spelling alone would land somewhere else.
    return os.path.realpath(path) if os.pardir in path.split(os.sep) else os.path.abspath(path)


def scrub(text: str, url: Url, options: Mapping[str, Any]) -> str:
    """Return a client's message without the credentials that it may quote."""
    secrets = set(_secrets_in(options))
    secrets.update(value for name, value in os.environ.items() if _SECRET_VARIABLE.match(name))
    if ":" in url.user:
        password = url.user[:-1].partition(":")[2]
        secrets.update([url.user[:-1], url.user.partition("/")[0], password, *password.split("/")])
    if url.tail.startswith("?"):
        secrets.add(url.tail[1:])
    text = _hide_in_urls(text)
    for secret in sorted(secrets - TOKEN_KINDS, key=len, reverse=True):
        if len(secret) >= 4:
            text = text.replace(secret, "***")
    return text


def _hide_in_urls(text: str) -> str:
    return _QUERY.sub(r"\1?***", _USER.sub("***@", text))


def _secrets_in(value: object, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets_in(item, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(item, is_secret)
    elif is_secret and isinstance(value, str):
        yield from (value, repr(value)[1:-1])
