"""Finds the event files at a path, by their names or else by their first bytes."""

import collections
import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from summarystore._errors import SummaryStoreError
from summarystore._foreign import projector, sniff
from summarystore._foreign.sniff import Sort
from summarystore._read import sidecars
from summarystore._read.files import EventFile
from summarystore._read.loss import Loss
from summarystore._read.projector import Projector
from summarystore._read.sidecars import Bounds, Sidecar, SidecarFile
from summarystore._storage import Entry, Lister, Location, archives
from summarystore._storage.archives import Member
from summarystore._threads import Pool

_In = TypeVar("_In")
_Out = TypeVar("_Out")
_Listed = Entry | Member

_REMOTE_THREADS = 16
_USUAL_NAME = "events.out.tfevents."
_EXTRACTION_MARKS = ("manifest.jsonl", ".summarystore-journal")
# Nobody renames a log to one of these, and a data set can hold millions of them.
_MEDIA = (
    *(".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".wav", ".flac", ".mp3"),
    *(".mp4", ".npy", ".npz", ".ply", ".safetensors", ".pt", ".pth", ".h5", ".parquet", ".pyc"),
)
# In a bucket, where each look is a request, these are taken at their word too.
_OTHER = (".json", ".jsonl", ".csv", ".tsv", ".yaml", ".py", ".pkl", ".ckpt", ".index", ".pbtxt")
_PASS = "Pass an event file, a folder, a URL, or a zip or tar archive."


class Listing(NamedTuple):
    files: list[EventFile]
    """In order of name. Some that are named like event files may turn out not to be."""
    is_one_file: bool
    losses: list[Loss]
    """The folders, members of an archive and embeddings that could not be reached."""
    sidecars: Sequence[Sidecar] = ()


def each(root: Location, work: Callable[[_In], _Out], inputs: list[_In]) -> list[_Out]:
    """Does `work` for each file of `root`; side by side, where a request takes a round trip."""
    if root.local_path is None and len(inputs) > 1:
        with Pool(_REMOTE_THREADS, "summarystore-read") as pool:
            return list(pool.map(work, inputs))
    return list(map(work, inputs))


class Finder:
    """Lists `root` again and again, and looks into each unchanged file only once."""

    def __init__(self, root: Location) -> None:
        self._root = root
        self._lister = Lister(root)
        self._sorts: dict[tuple[str, str], Sort] = {}
        self._files: dict[tuple[str, str, int], EventFile] = {}
        self._seen: object = None
        self._listing = Listing([], False, [])
        self._is_folder = False

    def find(self, *, may_be_missing: bool) -> Listing:
        """The very same listing as the last time, if nothing has changed."""
        root, losses = self._root, []

        def unlisted(folder: Location, error: SummaryStoreError) -> None:
            if folder == root:
                raise error
            run = str(folder).removeprefix(str(root)).strip("/")
            losses.append(Loss(run, None, None, None, str(error)))

        # A folder with files in it needs no look of its own, which in a bucket is two requests.
        entries = self._lister.entries(unlisted) if self._is_folder else []
        found = None if entries else root.stat()
        if not entries and found is None and not may_be_missing:
            raise SummaryStoreError(f"{root} does not exist. {_PASS}")
        if found and found.is_folder and not self._is_folder:
            entries = self._lister.entries(unlisted)
        self._is_folder = bool(entries)
        file = found if found and not found.is_folder else None
        if (seen := (file, entries, losses)) != self._seen:
            self._listing = self._of_file(file) if file else self._of_tree(entries, losses, root)
            self._seen = seen
        return self._listing

    def _of_file(self, file: Entry) -> Listing:
        head = file.location.read(0, min(file.size_bytes, sniff.HEAD_BYTES))
        archive = None if sniff.opens_with_a_record(head) else archives.listed(file, head)
        if archive is None:
            return Listing(self._event_files([file]), True, [])
        losses = [Loss(".", file.relative, None, None, flaw) for flaw in archive.flaws]
        listing = self._of_tree(archive.members, losses, None)
        if not listing.files:
            found = "".join(f" {what}." for what in [*listing.losses[:1], *listing.sidecars[:3]])
            raise SummaryStoreError(
                f"{self._root} is not an event file, and as an archive it holds none that can be "
                f"read.{found}"
            )
        return listing

    def _of_tree(
        self, entries: Sequence[_Listed], losses: list[Loss], root: Location | None
    ) -> Listing:
        """`root` is None for an archive."""
        named: list[_Listed] = []
        others: list[_Listed] = []
        for entry in entries:
            name = entry.relative.rpartition("/")[2]
            is_usual = name.startswith(_USUAL_NAME) and not _is_named_archive(name)
            (named if is_usual else others).append(entry)
        extractions = _extractions(others)
        others = [e for e in others if "tfevents" in _base(e) or not _is_within(e, extractions)]
        sorts = self._sort(others)
        named += [entry for entry in others if sorts.get(entry.relative) == Sort.EVENTS]
        losses = list(losses)
        files = self._event_files(_once_each(named) if root else _measured(named, losses))
        runs = {file.run for file in files}
        others = [entry for entry in others if sorts.get(entry.relative) != Sort.EVENTS]
        beside = _tools_files(others, sorts, runs, root)
        configs = [entry.relative for entry in others if _base(entry) == projector.CONFIG]
        listed = {entry.relative: entry for entry in others} if configs else {}
        for found in each(self._root, lambda name: Projector(name, root, listed), configs):
            files += filter(None, [found.file()])
            losses += found.losses
            beside.append(found.sidecar())
        files.sort(key=lambda file: file.name)
        return Listing(files, False, losses, sorted(beside, key=lambda s: (s.run, s.what)))

    def _sort(self, entries: Iterable[_Listed]) -> dict[str, Sort]:
        """What those files are that may be event files or archives."""
        skipped = _MEDIA if self._root.local_path else _MEDIA + _OTHER
        sorts, unknown = {}, {}
        for entry in entries:
            name = _base(entry)
            if _is_named_archive(name):
                sorts[entry.relative] = Sort.ARCHIVE
            elif "tfevents" in name or not (
                entry.size_bytes < sniff.LEAST_BYTES
                or name.lower().endswith(skipped)
                or name.startswith(".")
                or sidecars.tool_of(entry.relative, ())
            ):
                unknown[entry.relative, entry.version] = entry
        new = [key for key in unknown if key not in self._sorts]
        found = each(self._root, _sniff, [unknown[key] for key in new])
        self._sorts.update(zip(new, found, strict=True))
        self._sorts = {key: self._sorts[key] for key in unknown}
        return sorts | {name: sort for (name, _), sort in self._sorts.items()}

    def _event_files(self, entries: Iterable[_Listed]) -> list[EventFile]:
        known, self._files = self._files, {}
        for entry in entries:
            name, version, size = key = entry.relative, entry.version, entry.size_bytes
            self._files[key] = known.get(key) or EventFile(
                entry.location, name, _run(entry), size, version
            )
        return list(self._files.values())


def _base(entry: _Listed) -> str:
    return entry.relative.rpartition("/")[2]


def _run(entry: _Listed) -> str:
    return entry.relative.rpartition("/")[0] or "."


def _is_named_archive(name: str) -> bool:
    return name.lower().endswith(archives.EXTENSIONS) and not name.startswith(".")


def _extractions(entries: Iterable[_Listed]) -> set[str]:
    """The folders below the root that `extract` filled, whose files came out of a log."""
    return {_run(entry) for entry in entries if _base(entry) in _EXTRACTION_MARKS} - {"."}


def _is_within(entry: _Listed, folders: set[str]) -> bool:
    return bool(folders) and sidecars.run_above(entry.relative, folders) != "."


def _sniff(entry: _Listed) -> Sort:
    try:
        head = entry.location.read(0, min(entry.size_bytes, sniff.HEAD_BYTES))
    except SummaryStoreError:
        head = b""
    return sniff.sort_of(_base(entry), head)


def _once_each(entries: Sequence[_Listed]) -> Iterable[_Listed]:
    """Leaves out links to a file that its run already has. Only files of one version can be."""
    if not entries or entries[0].location.local_path is None:
        return entries
    versions = collections.Counter(entry.version for entry in entries)
    kept: dict[tuple[str, str], _Listed] = {}
    for entry in entries:
        path = entry.location.local_path or ""
        target = os.path.realpath(path) if versions[entry.version] > 1 else path
        kept.setdefault((_run(entry), target), entry)
    return kept.values()


def _measured(members: Iterable[_Listed], losses: list[Loss]) -> Iterable[Member]:
    """The members, as far as they can be read. Adds to `losses` where that is not all."""
    for member in members:
        assert isinstance(member, Member)
        measured = member.measured()
        if measured.problem:
            losses.append(Loss(_run(member), member.relative, None, None, measured.problem))
        if measured.size_bytes or not measured.problem:
            yield measured


def _tools_files(
    entries: Iterable[_Listed], sorts: dict[str, Sort], runs: set[str], root: Location | None
) -> list[Sidecar]:
    groups = collections.defaultdict(list)
    for entry in entries:
        sort, key = sorts.get(entry.relative), sidecars.tool_of(entry.relative, runs)
        if not key and sort == Sort.ARCHIVE:
            key = sidecars.run_above(entry.relative, runs), sidecars.ARCHIVE
        if key and _base(entry) != projector.CONFIG:
            groups[key].append(SidecarFile.of(entry))
    return [
        Sidecar(run, what, tuple(files), Bounds.of(root, run))
        for (run, what), files in groups.items()
    ]
