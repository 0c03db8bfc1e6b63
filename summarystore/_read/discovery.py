"""Finds the event files at a path: the first step of a read.

The path may be one file, a folder, a URL or an archive. A file with the usual name is taken for an
event file at once, and any other is judged by its first bytes. What tools keep beside the event
files is listed as sidecars. `file_index` goes on from the `FoundFiles`.
"""

import collections
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence

from summarystore._errors import SummaryStoreError
from summarystore._foreign import projector, sniff
from summarystore._foreign.sniff import FileType
from summarystore._read import sidecars
from summarystore._read.embeddings import Projector
from summarystore._read.files import EventFile, map_files
from summarystore._read.losses import Loss
from summarystore._read.sidecars import Listed, Sidecar
from summarystore._storage import Entry, Lister, Location, archives

_USUAL_NAME = "events.out.tfevents."
_EXTRACTION_MARKS = ("manifest.jsonl", ".summarystore-journal")
# Nobody renames a log to one of these, and a data set can hold millions of them.
_MEDIA = (
    *(".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".wav", ".flac", ".mp3"),
    *(".mp4", ".npy", ".npz", ".ply", ".safetensors", ".pt", ".pth", ".h5", ".parquet", ".pyc"),
)
# In a bucket, where each look is a request, files with these extensions are skipped too.
_OTHER = (".json", ".jsonl", ".csv", ".tsv", ".yaml", ".py", ".pkl", ".ckpt", ".index", ".pbtxt")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FoundFiles:
    """What lies at the reader's path."""

    files: Sequence[EventFile] = ()
    """In order of name. Some that are named like event files may turn out not to be."""
    is_one_file: bool = False
    losses: Sequence[Loss] = ()
    """The folders, members of an archive and embeddings that could not be reached."""
    sidecars: Sequence[Sidecar] = ()


class Finder:
    """Lists `root` at each refresh, and looks into each unchanged file only once."""

    def __init__(self, root: Location) -> None:
        self._root = root
        self._lister = Lister(root)
        self._is_folder = False
        self._seen: object = None
        self._listing = FoundFiles()
        self._types: dict[tuple[str, str], FileType] = {}

    def find(self, *, may_be_missing: bool) -> FoundFiles:
        """List the root. If nothing has changed, the result is the same object as last time."""
        root, losses = self._root, []

        def on_error(folder: Location, error: SummaryStoreError) -> None:
            if folder == root:
                raise error
            run = str(folder).removeprefix(str(root)).strip("/")
            losses.append(_unreached(run, None, str(error)))

        # A root with files below it is a folder. Asking a bucket would cost two more requests.
        entries = self._lister.entries(on_error) if self._is_folder else []
        file = None
        if not entries:
            found = root.stat()
            if found is None and not may_be_missing:
                raise SummaryStoreError(
                    f"{root} does not exist. Pass an event file, a folder, a URL, or a zip or tar "
                    "archive."
                )
            if found and not found.is_folder:
                file = found
            elif found and not self._is_folder:
                entries = self._lister.entries(on_error)
        self._is_folder = bool(entries)
        if (seen := (file, entries, losses)) != self._seen:
            self._listing = self._of_file(file) if file else self._of_tree(entries, losses, root)
            self._seen = seen
        return self._listing

    def _of_file(self, file: Entry) -> FoundFiles:
        head = file.location.read(0, min(file.size_bytes, sniff.HEAD_BYTES))
        archive = None if sniff.opens_with_a_record(head) else archives.listed(file, head)
        if archive is None:
            return FoundFiles(files=[_event_file(file)], is_one_file=True)
        losses = [_unreached(".", file.relative, flaw) for flaw in archive.flaws]
        listing = self._of_tree(archive.members, losses, None)
        if not listing.files:
            found = "".join(f" {what}." for what in [*listing.losses[:1], *listing.sidecars[:3]])
            raise SummaryStoreError(
                f"{self._root} is not an event file, and as an archive it holds none that can be "
                f"read.{found}"
            )
        return listing

    def _of_tree(
        self, entries: Sequence[Listed], unreached: Sequence[Loss], folder: Location | None
    ) -> FoundFiles:
        """Classify the files below `folder`, or those of an archive if it is None."""
        logs: list[Listed] = []
        others: list[Listed] = []
        for entry in entries:
            name = _base_name(entry)
            is_usual = name.startswith(_USUAL_NAME) and not _is_named_archive(name)
            (logs if is_usual else others).append(entry)
        others = _outside_extractions(others)
        types = self._sniff(others)
        logs += [entry for entry in others if types.get(entry.relative) == FileType.EVENTS]
        others = [entry for entry in others if types.get(entry.relative) != FileType.EVENTS]

        losses = list(unreached)
        readable = _without_links(logs) if folder else _readable_members(logs, losses)
        files = list(map(_event_file, readable))
        beside = _sidecars(others, types, {file.run for file in files}, folder)

        configs = [entry.relative for entry in others if _base_name(entry) == projector.CONFIG]
        by_name = {entry.relative: entry for entry in others} if configs else {}
        for found in map_files(self._root, lambda name: Projector(name, folder, by_name), configs):
            files += filter(None, [found.file()])
            losses += found.losses
            beside.append(found.sidecar())
        return FoundFiles(
            files=sorted(files, key=lambda file: file.name),
            losses=losses,
            sidecars=sorted(beside, key=lambda sidecar: (sidecar.run, sidecar.what)),
        )

    def _sniff(self, entries: Iterable[Listed]) -> dict[str, FileType]:
        """Find the type of each file that could be an event file or an archive."""
        skipped = _MEDIA if self._root.local_path else _MEDIA + _OTHER
        types, candidates = {}, {}
        for entry in entries:
            name = _base_name(entry)
            if _is_named_archive(name):
                types[entry.relative] = FileType.ARCHIVE
            elif "tfevents" in name or not (
                entry.size_bytes < sniff.LEAST_BYTES
                or name.lower().endswith(skipped)
                or name.startswith(".")
                or sidecars.tool_of(entry.relative, ())
            ):
                candidates[entry.relative, entry.version] = entry
        new = [key for key in candidates if key not in self._types]
        found = map_files(self._root, _type_of, [candidates[key] for key in new])
        self._types.update(zip(new, found, strict=True))
        self._types = {key: self._types[key] for key in candidates}
        return types | {name: file_type for (name, _), file_type in self._types.items()}


def _event_file(entry: Listed) -> EventFile:
    return EventFile(
        location=entry.location,
        name=entry.relative,
        run=_run(entry),
        size_bytes=entry.size_bytes,
        version=entry.version,
    )


def _base_name(entry: Listed) -> str:
    return entry.relative.rpartition("/")[2]


def _run(entry: Listed) -> str:
    return entry.relative.rpartition("/")[0] or "."


def _unreached(run: str, file: str | None, reason: str) -> Loss:
    return Loss(run=run, file=file, start=None, end=None, reason=reason)


def _is_named_archive(name: str) -> bool:
    return name.lower().endswith(archives.EXTENSIONS) and not name.startswith(".")


def _outside_extractions(entries: list[Listed]) -> list[Listed]:
    """Leave out what `extract` wrote below the root: those files came out of a log."""
    filled = {_run(entry) for entry in entries if _base_name(entry) in _EXTRACTION_MARKS} - {"."}
    if not filled:
        return entries
    return [
        entry
        for entry in entries
        if "tfevents" in _base_name(entry) or sidecars.run_above(entry.relative, filled) == "."
    ]


def _type_of(entry: Listed) -> FileType:
    try:
        head = entry.location.read(0, min(entry.size_bytes, sniff.HEAD_BYTES))
    except SummaryStoreError:
        head = b""  # The name alone decides. Reading the file will report the error.
    return sniff.file_type(_base_name(entry), head)


def _without_links(entries: Sequence[Listed]) -> Iterable[Listed]:
    """Leave out each link to a file that its run already has."""
    if not entries or entries[0].location.local_path is None:
        return entries
    # Resolving a path is slow, and only files with equal versions can be the same file.
    versions = collections.Counter(entry.version for entry in entries)
    kept: dict[tuple[str, str], Listed] = {}
    for entry in entries:
        path = entry.location.local_path or ""
        target = os.path.realpath(path) if versions[entry.version] > 1 else path
        kept.setdefault((_run(entry), target), entry)
    return kept.values()


def _readable_members(members: Iterable[Listed], losses: list[Loss]) -> Iterator[Listed]:
    """Yield an archive's members as far as they can be read, and add the rest to `losses`."""
    for member in members:
        assert isinstance(member, archives.Member)
        measured = member.measured()
        if measured.problem:
            losses.append(_unreached(_run(member), member.relative, measured.problem))
        if measured.size_bytes or not measured.problem:
            yield measured


def _sidecars(
    entries: Iterable[Listed], types: dict[str, FileType], runs: set[str], folder: Location | None
) -> list[Sidecar]:
    """Group the files of tools, and the archives, by run. The projector's are found apart."""
    groups = collections.defaultdict(list)
    for entry in entries:
        key = sidecars.tool_of(entry.relative, runs)
        if not key and types.get(entry.relative) == FileType.ARCHIVE:
            key = sidecars.run_above(entry.relative, runs), sidecars.ARCHIVE
        if key and _base_name(entry) != projector.CONFIG:
            groups[key].append(entry)
    return [
        Sidecar(run=run, what=what, files=tuple(files), folders=sidecars.own_folders(folder, run))
        for (run, what), files in groups.items()
    ]
