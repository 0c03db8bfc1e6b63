"""Google Cloud Storage, through gcsfs's session and credentials.

Uploads speak the JSON API themselves. gcsfs sends no checksum, so damage would be found only
once it is stored, and replacing an object needs the right to delete.
"""

import base64
import hashlib
import json
import mimetypes
import os
import re
import time
import types
import urllib.parse
from collections.abc import Mapping
from typing import Any

# gcsfs's default class also speaks gRPC, which does not survive a fork.
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError, is_retriable

from summarystore._errors import SummaryStoreError
from summarystore._storage import disk
from summarystore._storage.disk import FileStatus
from summarystore._storage.store import PART_BYTES, RETRY_STATUSES, ListingPage, RequestData, Store

_RESUMABLE_BYTES = 4 << 20
_PART_PAUSES_SECS = (0.1, 0.5, 2.0, 4.0)
_Answer = tuple[Mapping[str, str], bytes]
"""The headers and the body of a response."""

_BINARY = "application/octet-stream"
_MISMATCH = re.compile(r"(md5|crc32c|checksum).*match", re.I)
_ZONAL = re.compile(r"appendable object|zonal (bucket|object)", re.I)


class GcsStore(Store):
    """Adds listing by range, and uploads with a checksum that the server verifies."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(GCSFileSystem(**options))
        self._has_timeouts = True
        # An object that was uploaded with `Content-Encoding: gzip` is read as the bytes that are
        # stored, since its listed size and its ranges refer to those. Readers unpack it themselves.
        settings = self.filesystem.session_kwargs
        headers = {**settings.get("headers", {}), "Accept-Encoding": "identity"}
        self.filesystem.session_kwargs = {**settings, "headers": headers, "auto_decompress": False}
        # Six retries of its own, inside ours, would turn every cause into a time-out.
        if once := getattr(GCSFileSystem._request, "__wrapped__", None):
            self.filesystem._request = types.MethodType(once, self.filesystem)

    def _call(self, method: str, timeout: float, *args: Any, **kwargs: Any) -> Any:
        try:
            return super()._call(method, timeout, *args, **kwargs)
        except RuntimeError:
            if not getattr(getattr(self.filesystem, "_session", None), "closed", False):
                raise
            # gcsfs closes it at exit, and the program's own exit handler may write after that.
            self.filesystem._session = None
            raise ConnectionError("the session was closed") from None
        except (HttpError, ValueError) as error:  # The second is what gcsfs makes of some 400s.
            if _MISMATCH.search(str(error)):
                raise ConnectionError("the upload was damaged on its way") from None
            if _ZONAL.search(str(error)):
                raise SummaryStoreError(
                    "this is a zonal (Rapid Storage) bucket, which summarystore does not support. "
                    "Use a regional, dual-region or multi-region bucket."
                ) from None
            raise

    def list_page(
        self, path: str, *, after: str, token: str | None, count: int, timeout: float
    ) -> ListingPage:
        bucket, key, _ = self.filesystem.split_path(path)
        prefix = key and key + "/"
        page = self._call(
            "call",
            timeout,
            "GET",
            "b/{}/o",
            bucket,
            prefix=prefix,
            startOffset=prefix + after if after else None,
            pageToken=token,
            maxResults=count,
            fields="items(name,size,generation),nextPageToken",
            json_out=True,
        )
        if "error" in page:  # gcsfs takes HTTP 499 for success.
            raise ConnectionError("the server cancelled the listing")
        files = [
            FileStatus(
                relative=each["name"][len(prefix) :],
                size_bytes=int(each["size"]),
                version=str(each["generation"]),
            )
            for each in page.get("items", ())
        ]
        return ListingPage(files=files, token=page.get("nextPageToken"))

    def lists_ranges(self, path: str) -> bool:
        return True

    def read(self, path: str, start: int, end: int, timeout: float) -> bytes:
        # Unless gzip is accepted, the server unpacks such an object and ignores the range.
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "gzip"}
        try:
            return self._call("call", timeout, "GET", self.filesystem.url(path), headers=headers)[1]
        except HttpError as error:
            if error.code == 416:
                return b""
            raise

    def put(self, path: str, source: memoryview | str, *, overwrite: bool, timeout: float) -> None:
        bucket, key, _ = self.filesystem.split_path(path)
        content_type = _BINARY if isinstance(source, memoryview) else mimetypes.guess_type(key)[0]
        metadata = {"name": key, "md5Hash": _md5(source), "contentType": content_type or _BINARY}
        service = self.filesystem.base.removesuffix("/storage/v1/")
        url = f"{service}/upload/storage/v1/b/{urllib.parse.quote(bucket, safe='')}/o"
        url += "?" if overwrite else "?ifGenerationMatch=0&"
        # A multipart upload is one request instead of two. A resumable one saves a copy of the
        # data, and keeps a last "\r", which a server can take for part of a multipart boundary.
        try:
            if isinstance(source, str) or len(source) >= _RESUMABLE_BYTES or source[-1:] == b"\r":
                answer = self._put_resumable(url, metadata, source, timeout)
            else:
                answer = self._put_multipart(url, metadata, source, timeout)
        except OSError as error:
            if "storage.objects.delete" in str(error):
                raise FileExistsError(path) from None
            raise
        # gcsfs takes HTTP 499 for success. Only the object's metadata prove that it was stored.
        stored = json.loads(answer)
        if "name" not in stored:
            raise ConnectionError("the server did not confirm the upload")
        if stored.get("md5Hash", metadata["md5Hash"]) != metadata["md5Hash"]:
            raise OSError("the server ignored the checksum, and stored other bytes than were sent")

    def _put_multipart(
        self, url: str, metadata: dict[str, str], data: memoryview, timeout: float
    ) -> bytes:
        boundary = os.urandom(16).hex()
        head = (
            f"--{boundary}\nContent-Type: application/json; charset=UTF-8\n\n"
            f"{json.dumps(metadata)}\n--{boundary}\nContent-Type: {_BINARY}\n\n"
        )
        body = b"".join([head.encode(), data, f"\n--{boundary}--".encode()])
        headers = {"Content-Type": f'multipart/related; boundary="{boundary}"'}
        return self._post(url + "uploadType=multipart", timeout, headers=headers, data=body)[1]

    def _put_resumable(
        self, url: str, metadata: dict[str, str], source: memoryview | str, timeout: float
    ) -> bytes:
        headers, _ = self._post(url + "uploadType=resumable", timeout, json=metadata)
        if not (session := headers.get("Location")):
            raise ConnectionError("the server did not begin the upload")
        size = len(source) if isinstance(source, memoryview) else os.path.getsize(source)
        start = 0
        while True:
            end = min(start + PART_BYTES, size)
            request = {"Content-Range": f"bytes {start}-{end - 1}/{size}", "Content-Type": _BINARY}
            if end == size:
                request["X-Goog-Hash"] = f"md5={metadata['md5Hash']}"
            try:
                headers, answer = self._put_part(session, request, source, start, end, timeout)
            except (FileNotFoundError, HttpError) as error:
                if getattr(error, "code", 404) in (404, 410):
                    raise ConnectionError("the server lost the upload's session") from None
                raise
            if "Range" not in headers or (end == size and answer):
                return answer
            # The server may keep less than it was sent.
            kept = int(headers["Range"].rpartition("-")[2]) + 1
            if not start < kept < size:
                raise ConnectionError("the upload made no progress")
            start = kept

    def _put_part(
        self,
        session: str,
        headers: dict[str, str],
        source: memoryview | str,
        start: int,
        end: int,
        timeout: float,
    ) -> _Answer:
        def send() -> _Answer:
            if isinstance(source, memoryview):
                data = RequestData(source, slice(start, end))
                return self._post(session, timeout, headers=headers, data=data)
            with memoryview(disk.read(source, start, end - start)) as part:
                return self._post(session, timeout, headers=headers, data=RequestData(part))

        # Once parts are stored, one 503 should not cost them all.
        for pause in _PART_PAUSES_SECS if start else ():
            try:
                return send()
            except HttpError as error:
                if not self.is_transient(error):
                    raise
            time.sleep(pause)
        return send()

    def _post(self, url: str, timeout: float, **request: Any) -> _Answer:
        return self._call("call", timeout, "POST", url, **request)

    def is_transient(self, error: Exception) -> bool:
        if type(error).__module__.startswith("google.auth"):
            return type(error).__name__ in ("RefreshError", "TimeoutError", "TransportError")
        if isinstance(error, HttpError):
            # gcsfs reports a token that failed to refresh as a 401 that it calls retriable.
            return error.code in RETRY_STATUSES or is_retriable(error)
        return (
            isinstance(error, json.JSONDecodeError)
            or is_retriable(error)
            or super().is_transient(error)
        )


def _md5(source: memoryview | str) -> str:
    if isinstance(source, memoryview):
        digest = hashlib.md5(source, usedforsecurity=False)
    else:
        with open(source, "rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
    return base64.b64encode(digest.digest()).decode()
