"""DEST/manifest.jsonl, which has a line for each file and so records which files are ours.

Lines are sorted by path and hold no clock of ours, so the same log gives the same manifest. It is
written once, at the end. Until then new lines go to small journal files, which the next extraction
reads if this one is killed. Each journal is a file of its own, because a bucket cannot append.

Several extractions may share a DEST. They take turns to save, and each lays its own changes over
the manifest as it is by then.
"""

import contextlib
import itertools
import json
import os
import random
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NotRequired, TypedDict

from summarystore._errors import SummaryStoreError
from summarystore._extract import names
from summarystore._extract.destination import Destination

_JOURNAL, _CLAIM = ".jsonl", ".lock"
_JOURNAL_SECS = 2.0
_RENEW_SECS = 1.0
_STALE_SECS = 10.0  # A claim that nobody has renewed for this long is a killed process's.
_LINES_PER_BLOCK = 2048

_to_json = json.JSONEncoder(ensure_ascii=False).encode


class PieceOf(TypedDict):
    """Where a surviving piece lies in a damaged array, which would have had the path `of`."""

    of: str
    start: Sequence[int]
    shape: Sequence[int] | None


class ManifestLine(TypedDict):
    """One line of the manifest, as in docs/reference/files.md. Keys are written as they came."""

    path: str
    run: str
    tag: str | None
    name: str | None
    step: int | None
    at: Sequence[int] | None
    job: str | None
    call: str | None
    kind: str
    dtype: str | None
    shape: Sequence[int] | None
    source: str
    id: str
    # Only a file of one item has these.
    wall_time: NotRequired[float | None]
    attrs: NotRequired[Mapping[str, object]]
    item: NotRequired[int | None]
    array: NotRequired[str]
    item_id: NotRequired[int]
    partial: NotRequired[PieceOf]
    # Only a file of many rows or items has these.
    count: NotRequired[int]
    incomplete: NotRequired[bool]
    filters: NotRequired[str]  # Of a shard that has only some of its tag's items.
    # Every line gets these once its file is written.
    size_bytes: NotRequired[int]
    sha256: NotRequired[str]


class Manifest:
    """The lines of DEST's manifest, as earlier extractions left it and as this one changes it.

    Lines are kept as JSON text, which takes a fraction of the memory of a dict for each.

    Attributes:
        texts: Each listed path, and its line. Change it only through the methods.
        saved_ns: When a manifest on a disk was last written. A newer file has been touched since.

    Raises:
        SummaryStoreError: Something that we did not write has the manifest's name.
    """

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._changes: dict[str, str] = {}  # The lines that this extraction added or forgot.
        self._unjournaled: list[str] = []
        self._journaled_at = time.monotonic()
        self.saved_ns = 0
        if destination.obstacle(f"{names.JOURNAL}/0") is not None:
            raise self._not_ours(names.JOURNAL)
        # If another extraction saves meanwhile, the files change under us, so read them again.
        while True:
            self._version, self._journals = self._current_version(), self._current_journals()
            try:
                self.texts = self._load(self._journals)
            except SummaryStoreError:
                if not self._was_saved_since():
                    raise
            else:
                if not self._was_saved_since():
                    break

    def get(self, path: str) -> ManifestLine | None:
        text = self.texts.get(path)
        return None if text is None else json.loads(text)

    def add(self, line: ManifestLine) -> None:
        text = _to_json(line)
        if not text.isprintable():  # Lone surrogates, and what some readers take for line ends.
            text = json.dumps(line)
        self.texts[line["path"]] = self._changes[line["path"]] = text
        self._unjournaled.append(text)

    def forget(self, path: str) -> None:
        self._changes[path] = self.texts.pop(path)

    def checkpoint(self, *, now: bool) -> None:
        """Write the new lines to a journal, if `now` or if the last was written a while ago."""
        if self._unjournaled and (now or time.monotonic() - self._journaled_at > _JOURNAL_SECS):
            path = _new_path(_JOURNAL)
            self._write_in_journal_folder(path, list(_blocks(self._unjournaled)))
            self._journals.append(path)
            self._unjournaled.clear()
            self._journaled_at = time.monotonic()

    def save(self) -> None:
        """Write the manifest, if it has changed or is missing, and clear the journals away."""
        if self._version is not None and not self._changes and not self._journals:
            return
        with self._lock():
            version, journals = self._current_version(), self._current_journals()
            if version != self._version or journals != sorted(self._journals):
                self.texts = self._with_our_changes(self._load(journals))
            blocks = _blocks(self.texts[path] for path in sorted(self.texts))
            (self._destination.root / names.MANIFEST).write(blocks, overwrite=True, durable=True)
            # The oldest goes first: if we are killed here, what is left must not undo newer lines.
            for path in journals:
                (self._destination.root / path).remove()

    def _with_our_changes(self, texts: dict[str, str]) -> dict[str, str]:
        for path, ours in self._changes.items():
            if (theirs := texts.get(path, ours)) != ours:
                # Both have dealt with this file, so only its content tells which came last.
                their_sha256, our_sha256 = (json.loads(text)["sha256"] for text in (theirs, ours))
                if our_sha256 != their_sha256 == self._destination.sha256(path):
                    continue
            if path in self.texts:
                texts[path] = ours
            else:
                texts.pop(path, None)
        return texts

    def _load(self, journals: list[str]) -> dict[str, str]:
        texts = {}
        for file in [names.MANIFEST, *journals]:
            status, blocks = self._destination.lstat(file), self._destination.read(file)
            if status is not None:
                if blocks is None:
                    raise self._not_ours(file)
                self.saved_ns = max(self.saved_ns, status.st_mtime_ns)
            for raw in filter(None, map(bytes.strip, split_lines(blocks or ()))):
                if (path := _listed_path(raw)) is not None:
                    texts[path] = raw.decode()
                elif file == names.MANIFEST:
                    raise self._not_ours(file)
                else:
                    break  # A power cut tore this journal. Its files get recognised by content.
        return texts

    def _not_ours(self, path: str) -> SummaryStoreError:
        return SummaryStoreError(
            f"{self._destination.root / path} is not as summarystore writes it, and will not be "
            "overwritten. Move it away, or extract to another folder."
        )

    def _was_saved_since(self) -> bool:
        if self._journals and not set(self._journals) <= set(self._current_journals()):
            return True
        return self._current_version() != self._version

    def _current_version(self) -> str | None:
        entry = (self._destination.root / names.MANIFEST).stat()
        return None if entry is None else f"{entry.version} {entry.size_bytes}"

    def _current_journals(self) -> list[str]:
        """List the journals of all extractions, oldest first."""
        return sorted(self._list_journal_folder(_JOURNAL))

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        """Wait until no other extraction is saving, and keep the others waiting within the block.

        Whoever wants the lock leaves a claim in the journal folder, and has the lock if a listing
        then shows no other. That asks of storage only that a listing shows a finished write, so it
        is the same on a disk and in a bucket. The holder renews its claim to show that it lives.
        """
        claim, released = _new_path(_CLAIM), threading.Event()

        def renew() -> None:
            while not released.wait(_RENEW_SECS):
                with contextlib.suppress(SummaryStoreError):  # The save itself will report it.
                    self._write_in_journal_folder(claim, [os.urandom(8)])

        renewal = threading.Thread(target=renew, daemon=True)
        try:
            self._acquire(claim)
            with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
                renewal.start()
            yield
        finally:
            released.set()
            if renewal.is_alive():
                renewal.join()
            (self._destination.root / claim).remove()
            self._destination.prune(names.JOURNAL)

    def _acquire(self, claim: str) -> None:
        first_seen: dict[tuple[str, str], float] = {}
        pause_secs = 0.005
        while True:
            self._write_in_journal_folder(claim, [os.urandom(8)])
            others = self._list_journal_folder(_CLAIM)
            others.pop(claim, None)
            if not others:
                return
            (self._destination.root / claim).remove()
            now = time.monotonic()  # We time a claim ourselves, as another machine's clock may err.
            for other, version in others.items():
                if now - first_seen.setdefault((other, version), now) > _STALE_SECS:
                    (self._destination.root / other).remove()
            pause_secs = min(2 * pause_secs, 0.5)
            # Forked processes share the state of `random`, and would collide again and again.
            time.sleep(random.SystemRandom().uniform(0, pause_secs))

    def _list_journal_folder(self, extension: str) -> dict[str, str]:
        """Return the path and the version of each file that has this extension."""
        return {
            f"{names.JOURNAL}/{entry.relative}": entry.version
            for entry in (self._destination.root / names.JOURNAL).walk()
            if entry.relative.endswith(extension)
        }

    def _write_in_journal_folder(self, path: str, content: list[bytes]) -> None:
        file = self._destination.root / path
        # On a disk, another extraction may remove the folder from under us while it is empty.
        for _ in range(0 if file.local_path is None else 4):
            with contextlib.suppress(SummaryStoreError):
                return file.write(content, overwrite=True)
        file.write(content, overwrite=True)


def _new_path(extension: str) -> str:
    return f"{names.JOURNAL}/{time.time_ns():020d}-{os.urandom(4).hex()}{extension}"


def _listed_path(raw: bytes) -> str | None:
    """Return the path that a line lists, or None if the line is not as we write it."""
    try:
        line = json.loads(raw.decode())
        texts = [line[key] for key in ("path", "run", "kind", "sha256", "id", "source")]
        is_valid = isinstance(line["size_bytes"], int) and set(map(type, texts)) == {str}
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    # A listed file may be replaced or removed, so no line may point outside DEST.
    return line["path"] if is_valid and names.is_inside(line["path"]) else None


def split_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the lines of a file that comes in blocks, without their line ends."""
    rest = b""
    for block in itertools.chain(blocks, [b"\n"]):
        *lines, rest = (rest + block).split(b"\n")
        yield from lines


def _blocks(lines: Iterable[str]) -> Iterator[bytes]:
    remaining = iter(lines)
    while block := list(itertools.islice(remaining, _LINES_PER_BLOCK)):
        yield ("\n".join(block) + "\n").encode()
