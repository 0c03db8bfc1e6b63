"""A string-to-string map whose memory is bounded, for the million files of a large run."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from summarystore._errors import SummaryStoreError

if TYPE_CHECKING:
    import sqlite3

_MAX_RECENT = 50_000


class Table:
    """A dict until it grows large, then a temporary SQLite file behind a dict of recent changes.

    Used by one thread. The file has no name, so nothing is left of it after a kill.
    """

    def __init__(self) -> None:
        self._recent: dict[str, str | None] = {}  # None marks a removal.
        self._spilled: sqlite3.Connection | None = None

    def get(self, key: str) -> str | None:
        if self._spilled is None or key in self._recent:
            return self._recent.get(key)
        row = self._spilled.execute("SELECT value FROM map WHERE key = ?", (key,)).fetchone()
        return row and row[0]

    def set(self, key: str, value: str | None) -> None:
        """Stores `value`, or removes the key if it is None."""
        self._recent[key] = value
        if len(self._recent) >= _MAX_RECENT:
            self._spill()

    def values(self) -> Iterator[str]:
        """Yields the values in order of key. The table must not change meanwhile."""
        if self._spilled is None:
            yield from (value for _, value in sorted(self._recent.items()) if value is not None)
        else:
            query = "SELECT value FROM map WHERE value IS NOT NULL ORDER BY key"
            yield from (value for (value,) in self._spill().execute(query))

    def close(self) -> None:
        if self._spilled is not None:
            self._spilled.close()

    def _spill(self) -> "sqlite3.Connection":
        import sqlite3

        try:
            if self._spilled is None:
                self._spilled = sqlite3.connect("")
                self._spilled.executescript(
                    "PRAGMA journal_mode = OFF; PRAGMA cache_size = -16384;"
                    "CREATE TABLE map (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID"
                )
            with self._spilled:
                self._spilled.executemany(
                    "INSERT OR REPLACE INTO map VALUES (?, ?)", sorted(self._recent.items())
                )
        except sqlite3.OperationalError as error:
            raise SummaryStoreError(
                f"Cannot keep the list of files in the temporary folder: {error}. "
                "Set TMPDIR to a folder with room."
            ) from error
        self._recent.clear()
        return self._spilled
