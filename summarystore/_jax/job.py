"""Names that every process of a job agrees on."""

import functools
import hashlib
import secrets
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from summarystore._jax.private import internals

_KEY = "summarystore/job"
_TIMEOUT_MS = 60_000


@functools.cache
def job_id() -> str:
    """Random, and shared by the processes of one `jax.distributed` job. A restart gets another."""
    mine = secrets.token_hex(8)
    if jax.process_count() == 1:
        return mine
    client = internals.coordinator() if internals else None
    if client is not None:
        # The first to ask decides, so no process waits for another.
        try:
            client.key_value_set(_KEY, mine)
        except jax.errors.JaxRuntimeError:
            return str(client.blocking_key_value_get(_KEY, _TIMEOUT_MS))
        return mine
    from jax.experimental import multihost_utils

    with jax.core.eval_context():
        shared = multihost_utils.broadcast_one_to_all(np.frombuffer(mine.encode(), np.uint8))
    return np.asarray(shared, np.uint8).tobytes().decode()


def site_id(name: str, devices: Iterable[Any]) -> str:
    """Identifies a call site. The devices tell one shared program from a local one on each host."""
    text = repr((name, [device.id for device in devices])).encode()
    return hashlib.blake2b(text, digest_size=8).hexdigest()
