"""Puts the values that TensorBoard shows in order of step, by way of a temporary file."""

import itertools
import operator
import pickle
from collections.abc import Iterator
from typing import IO, Any


class Sorter:
    """Takes our records, or other writers' events as bytes."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._keys: list[tuple[str, int, float, int, bool]] = []

    def add(self, tag: str, step: int, wall_time: float, record: object) -> None:
        self._keys.append((tag, step, wall_time, self._scratch.tell(), isinstance(record, bytes)))
        pickle.dump(record, self._scratch)

    def stretches(self) -> Iterator[tuple[bool, Iterator[Any]]]:
        """Gives them by tag and step, in stretches that are all foreign (True) or all ours."""
        self._keys.sort()
        for is_foreign, keys in itertools.groupby(self._keys, operator.itemgetter(4)):
            yield is_foreign, (self._load(key[3]) for key in keys)

    def _load(self, offset: int) -> Any:
        self._scratch.seek(offset)
        return pickle.load(self._scratch)
