"""Tells a mounted bucket from a disk, by Linux's mount table."""

import functools
import os
import re
import time

MOUNT_TABLE = "/proc/self/mounts"
# Mountpoint for S3, blobfuse and Kubernetes' gcsfuse driver all call themselves plain "fuse".
# Taking a disk for a bucket only makes its files smaller.
_BUCKET_TYPES = re.compile(
    r"fuse|(fuse\.)?(gcsfuse|s3fs|mountpoint-s3|goofys|geesefs|tigrisfs|rclone|blobfuse2?|ossfs)"
)


def is_bucket(path: str) -> bool:
    """Whether `path`, which need not exist, lies on a mounted bucket."""
    # Read at most once a second, since extraction asks for each of many files.
    mounts = _mounts(MOUNT_TABLE, int(time.monotonic()))
    if not any(mounts.values()):
        return False
    path = os.path.realpath(path)
    while path not in mounts and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return mounts.get(path, False)


@functools.lru_cache(maxsize=1)
def _mounts(table: str, second: int) -> dict[str, bool]:
    try:
        with open(table, errors="surrogateescape") as file:
            rows = [line.split(" ") for line in file]
    except OSError:
        return {}
    return {_unescape(row[1]): bool(_BUCKET_TYPES.fullmatch(row[2])) for row in rows if row[2:]}


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)
