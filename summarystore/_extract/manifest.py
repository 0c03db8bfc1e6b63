"""DEST/manifest.jsonl: a line for each file, and so the record of which files are ours.

Lines are sorted by path and hold no clock of ours, so the same log gives the same manifest.
Meanwhile new lines go to small journal files, which the next extraction reads if this one is
killed. Journals rather than appends, because a bucket cannot append.
"""

import itertools
import json
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

from summarystore._errors import SummaryStoreError
from summarystore._extract import naming
from summarystore._extract.destination import Destination
from summarystore._extract.table import Table

Line = dict[str, Any]

_REQUIRED = {
    "size_bytes": int,
    **dict.fromkeys(["path", "run", "kind", "sha256", "id", "source"], str),
}
_JOURNAL_SECS = 2.0
_LINES_PER_BLOCK = 2048
_dumps = json.JSONEncoder(ensure_ascii=False).encode


class Manifest:
    """The lines of DEST's manifest, as earlier extractions left it and as this one changes it."""

    def __init__(self, destination: Destination, table: Table) -> None:
        self._destination = destination
        self._lines = table
        self._unjournaled: list[str] = []
        self._journaled_at = time.monotonic()

        self.saved_ns = 0
        """When a local manifest was last written. A file that is newer has been touched since."""
        self.resumed = False
        """Whether an earlier extraction left any lines."""

        if destination.obstacle(f"{naming.JOURNAL}/0") is not None:
            raise self._not_ours(naming.JOURNAL)
        journals = (destination.root / naming.JOURNAL).walk()
        self._journals = sorted(f"{naming.JOURNAL}/{entry.relative}" for entry in journals)
        self._version = self._current_version()
        self._changed = self._version is None or bool(self._journals)
        for path in [naming.MANIFEST, *self._journals]:
            for key, text in self._read(path):
                table.set(key, text)
                self.resumed = True

    def get(self, path: str) -> Line | None:
        text = self._lines.get(path)
        return None if text is None else json.loads(text)

    def __iter__(self) -> Iterator[Line]:
        return map(json.loads, self._lines.values())

    def add(self, line: Line) -> None:
        text = _dumps(line)
        if not text.isprintable():  # Lone surrogates, and what some readers take for line ends.
            text = json.dumps(line)
        self._lines.set(line["path"], text)
        self._unjournaled.append(text)
        self._changed = True

    def forget(self, path: str) -> None:
        if self._lines.get(path) is not None:
            self._lines.set(path, None)
            self._changed = True

    def checkpoint(self, *, now: bool = False) -> None:
        """Journals the new lines, if it is time to."""
        if self._unjournaled and (now or time.monotonic() - self._journaled_at > _JOURNAL_SECS):
            path = f"{naming.JOURNAL}/{time.time_ns():020d}-{os.urandom(4).hex()}.jsonl"
            (self._destination.root / path).write(_blocks(self._unjournaled), overwrite=False)
            self._journals.append(path)
            self._unjournaled.clear()
            self._journaled_at = time.monotonic()

    def save(self) -> None:
        """Writes the manifest, if it has changed, and clears the journals away."""
        if not self._changed:
            return
        root = self._destination.root
        if self._current_version() != self._version:
            # Another extraction, of other runs or tags perhaps, finished in the meantime.
            for key, text in self._read(naming.MANIFEST):
                if self._lines.get(key) is None and (root / key).stat() is not None:
                    self._lines.set(key, text)
        (root / naming.MANIFEST).write(_blocks(self._lines.values()), overwrite=True, durable=True)
        # Oldest first: if we are killed here, what is left must not undo newer lines.
        for path in self._journals:
            (root / path).remove()
        self._destination.prune(naming.JOURNAL)

    def _current_version(self) -> str | None:
        entry = (self._destination.root / naming.MANIFEST).stat()
        return None if entry is None else entry.version

    def _read(self, path: str) -> Iterator[tuple[str, str]]:
        """Yields the path and text of each line of a manifest or journal."""
        is_local = self._destination.root.local_path is not None
        status = self._destination.lstat(path) if is_local else None
        blocks = self._destination.blocks(path)
        if status is not None:
            if blocks is None:
                raise self._not_ours(path)
            self.saved_ns = max(self.saved_ns, status.st_mtime_ns)
        for raw in _split_lines(blocks or ()):
            try:
                text = raw.decode()
                line = json.loads(text)
                valid = all(isinstance(line[key], type_) for key, type_ in _REQUIRED.items())
            except (ValueError, KeyError, TypeError, RecursionError):
                valid = False
            # Listed files may be replaced or removed, so no line may point outside DEST.
            if not valid or not naming.is_inside(line["path"]):
                if path == naming.MANIFEST:
                    raise self._not_ours(path)
                return  # A journal that a power cut tore: its files get recognised by content.
            yield line["path"], text

    def _not_ours(self, path: str) -> SummaryStoreError:
        return SummaryStoreError(
            f"{self._destination.root / path} is not as summarystore writes it, and will not be "
            "overwritten. Move it away, or extract to another folder."
        )


def _split_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for block in itertools.chain(blocks, [b"\n"]):
        *lines, rest = (rest + block).split(b"\n")
        yield from filter(None, map(bytes.strip, lines))


def _blocks(lines: Iterable[str]) -> Iterator[bytes]:
    remaining = iter(lines)
    while block := list(itertools.islice(remaining, _LINES_PER_BLOCK)):
        yield ("\n".join(block) + "\n").encode()
