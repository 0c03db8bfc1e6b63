"""S3 and the servers that speak its protocol, through s3fs."""

import base64
import contextlib
import os
import zlib
from typing import Any

from botocore import exceptions
from s3fs import S3FileSystem

from summarystore._storage.disk import FileStatus
from summarystore._storage.store import PART_BYTES, RETRY_STATUSES, ListingPage, RequestData, Store


class S3Store(Store):
    """Adds listing by range, uploads that only create, and checksums that the server verifies."""

    refuses_to_replace = True
    _RETRY_CODES = frozenset(
        {
            "BadDigest",
            "ExpiredToken",
            "IncompleteBody",
            "RequestTimeout",
            "XAmzContentChecksumMismatch",
            "XAmzContentSHA256Mismatch",
        }
    )

    def __init__(self, filesystem: S3FileSystem) -> None:
        super().__init__(filesystem)
        # The defaults nest two loops of retries, 25 requests in all, inside ours.
        filesystem.retries = 1
        filesystem.config_kwargs = {
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": 64,
            **filesystem.config_kwargs,
        }

    def list_page(
        self, path: str, *, after: str, token: str | None, count: int, timeout: float
    ) -> ListingPage:
        bucket, key, _ = self.filesystem.split_path(path)
        prefix = key and key + "/"
        options: dict[str, Any] = {"Bucket": bucket, "Prefix": prefix, "MaxKeys": count}
        if token:
            options["ContinuationToken"] = token
        elif after:
            options["StartAfter"] = prefix + after
        page = self._call("call_s3", timeout, "list_objects_v2", **options)
        files = [
            FileStatus(
                relative=each["Key"][len(prefix) :],
                size_bytes=each["Size"],
                version=each.get("ETag", ""),
            )
            for each in page.get("Contents", ())
        ]
        return ListingPage(files=files, token=page.get("NextContinuationToken"))

    def lists_ranges(self, path: str) -> bool:
        return not path.partition("/")[0].endswith("--x-s3")  # Directory buckets keep no order.

    def read(self, path: str, start: int, end: int, timeout: float) -> bytes:
        try:
            return super().read(path, start, end, timeout)
        except OSError as error:
            if _http_status(error)[0] == 416:
                return b""
            raise

    def put(self, path: str, source: memoryview | str, *, overwrite: bool, timeout: float) -> None:
        try:
            self._put(path, source, overwrite or not self.refuses_to_replace, timeout)
        except OSError as error:
            status = _http_status(error)[0]
            if status == 412:
                raise FileExistsError(path) from None
            if status != 501 or overwrite:
                raise
            self.refuses_to_replace = False  # An older server, without create-only uploads.
            with contextlib.suppress(FileNotFoundError):
                self.stat(path, timeout)
                raise FileExistsError(path) from None
            self._put(path, source, True, timeout)

    def _put(self, path: str, source: memoryview | str, overwrite: bool, timeout: float) -> None:
        options: dict[str, Any] = {"mode": "overwrite" if overwrite else "create"}
        if isinstance(source, memoryview):
            # The server refuses a body that does not match. Left to botocore, the sum would be
            # taken on the one thread that all uploads share.
            checksum = base64.b64encode(zlib.crc32(source).to_bytes(4, "big")).decode()
            options.update(ChecksumCRC32=checksum, chunksize=len(source) + 1)
            self._call("pipe_file", timeout, path, RequestData(source), **options)
        else:
            part_bytes = max(PART_BYTES, os.path.getsize(source) // 9000)  # 10,000 parts at most.
            options.update(chunksize=part_bytes, max_concurrency=4)
            self._call("put_file", timeout, source, path, **options)

    def is_transient(self, error: Exception) -> bool:
        status, code = _http_status(error)
        if status:
            return status in RETRY_STATUSES or code in self._RETRY_CODES
        broken = (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            exceptions.CredentialRetrievalError,
        )
        return isinstance(error, broken) or super().is_transient(error)


def _http_status(error: Exception) -> tuple[int | None, str | None]:
    """Return the HTTP status and S3's code, which s3fs blurs when it turns them into an errno."""
    response = getattr(error.__cause__ or error, "response", None)
    if not isinstance(response, dict):
        return None, None
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status, response.get("Error", {}).get("Code")
