"""Copies arrays into memory that earlier copies have finished with.

Fresh memory is mapped a page at a time as it is touched, which costs more than the copy does.
"""

import collections
import contextlib
import weakref

import numpy as np

_MIN_BYTES = 1 << 20
_IDLE_BYTES = 64 << 20

# No lock, since finalisers run on any thread at any moment. A race costs only an allocation.
_idle: collections.deque[memoryview] = collections.deque()


def copy(array: np.ndarray) -> np.ndarray:
    """A row-major copy of `array`."""
    if not _MIN_BYTES <= array.nbytes <= _IDLE_BYTES:
        return np.array(array, order="C")
    block = _take(array.nbytes)
    # Its base is no array, so every view of it keeps this very object alive.
    owner = np.frombuffer(block, np.uint8)
    weakref.finalize(owner, _give_back, block).atexit = False
    copied = owner.view(array.dtype).reshape(array.shape)
    np.copyto(copied, array)
    return copied


def forget() -> None:
    """Frees the memory that is waiting to be used again."""
    _idle.clear()


def _take(size_bytes: int) -> memoryview:
    with contextlib.suppress(IndexError):
        for _ in range(len(_idle)):
            block = _idle.pop()
            if len(block) == size_bytes:
                return block
            _idle.appendleft(block)
    return np.empty(size_bytes, np.uint8).data


def _give_back(block: memoryview) -> None:
    _idle.append(block)
    with contextlib.suppress(IndexError):
        while sum(map(len, _idle.copy())) > _IDLE_BYTES:
            _idle.popleft()
