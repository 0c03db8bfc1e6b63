"""Gives the names on which the devices and hosts of a job must agree: of the job, and of a call.

A reader joins the shards that several of them store by those names, so each has to arrive at the
same ones without waiting for the others. Importing this module does not import jax.
"""

import collections
import functools
import hashlib
import os
import threading

import numpy as np

from summarystore import _arrays
from summarystore._errors import SummaryStoreError

_LAUNCH_KEY = "summarystore/job"
_LAUNCH_TIMEOUT_MS = 60_000

_repeats: dict[tuple[str, int], tuple[int, int]] = {}
_openings: collections.Counter[str] = collections.Counter()
_lock = threading.RLock()
_is_forked = False


def shared_call_id(name: str, device: int, first_step: int, last_step: int) -> int:
    """Return an id that every device derives alike for its part of one call.

    `name` names the write and its devices. A step may be written more than once, so the id also
    counts how often the steps have failed to rise. Unlike a count of all calls, that stays in line
    with the other processes if this one misses a write.
    """
    with _lock:
        latest, repeats = _repeats.get((name, device), (None, 0))
        if latest is not None and first_step <= latest:
            repeats += 1
        _repeats[name, device] = last_step, repeats
    return digest(name, repeats, first_step)


def job_of_next_writer(folder: str) -> str:
    """Return the job of a new writer, which every host's n-th writer on this folder shares."""
    # A forked child cannot reach the other hosts through the client that it has inherited.
    if _is_forked or not _arrays.is_distributed():
        return os.urandom(8).hex()
    _openings[folder] += 1
    return f"{digest(folder, _openings[folder]):016x}"


def digest(*parts: object) -> int:
    """Return 63 bits that all processes derive alike from the parts, and no other launch does."""
    text = repr((_launch(), parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 1


@functools.cache
def _launch() -> str:
    """Return a random name that the processes of one `jax.distributed` job share."""
    import jax

    from summarystore._jax.compat import internals

    mine = os.urandom(8).hex()
    if not jax.distributed.is_initialized():
        if jax.process_count() > 1:  # The hosts of a TPU pod find each other by themselves.
            raise SummaryStoreError(
                f"This job has {jax.process_count()} processes, and without a coordinator they "
                "cannot agree on which of their shards belong together. Call "
                "jax.distributed.initialize() in each, before any other JAX call and before you "
                "open the Writer."
            )
        return mine
    client = internals.coordinator() if internals else None
    if client is not None:
        # The first to ask decides, so no process waits for another.
        try:
            client.key_value_set(_LAUNCH_KEY, mine)
        except jax.errors.JaxRuntimeError:
            return str(client.blocking_key_value_get(_LAUNCH_KEY, _LAUNCH_TIMEOUT_MS))
        return mine
    from jax.experimental import multihost_utils

    with jax.core.eval_context():
        shared = multihost_utils.broadcast_one_to_all(np.frombuffer(mine.encode(), np.uint8))
    return np.asarray(shared, np.uint8).tobytes().decode()


def _after_fork_in_child() -> None:
    global _is_forked, _lock
    _is_forked, _lock = True, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
