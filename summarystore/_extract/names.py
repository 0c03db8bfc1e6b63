"""Gives each run, tag and item a path that is safe, and distinct, on Linux, macOS and Windows.

Nothing here touches a disk, so the same log always gives the same paths. `run_folders` places the
runs, and a `RunPaths` places all that is within one run.

Where two things want one path, a folder beats a file, a run beats a tag, a tag beats an item's
name, a name that needed no change beats one that did, and otherwise the first keeps it. The other
gets `~2`, `~3` and so on.
"""

import collections
import hashlib
import posixpath
import re
import unicodedata
from collections.abc import Container, Iterable, Sequence
from typing import Literal

import msgspec

MANIFEST = "manifest.jsonl"
JOURNAL = ".summarystore-journal"
SCALARS = "scalars.csv"
STATISTICS = "statistics.csv"

# One rule bounds every name: what is too long is cut short, and ends in a hash of the whole. A
# path's folders get 512 bytes, and any deeper ones count as one short name. That keeps whole paths
# under the 1,024 bytes that macOS and buckets allow.
_NAME_BYTES = 255
_FOLDERS_BYTES = 512
_DEEP_NAME_BYTES = 64

_UNSAFE = re.compile(r'[\x00-\x1f\x7f-\x9f<>:"/\\|?*\ud800-\udfff\ufffe\uffff]')
# Windows devices, with any extension; and a log must not be able to plant a repository.
_RESERVED = re.compile(r"(?i)(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|$)|\.git$")
_IGNORED_BY_HFS = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_MAY_CHANGE = re.compile(f"[.~%]|{_UNSAFE.pattern}")
_OTHER_SPELLING = {".jpg": ".jpeg", ".jpeg": ".jpg"}

_Role = Literal["run", "tag", "array", "name"]
_FIXED = "a folder, or a file such as scalars.csv"  # The owner of the paths that no item can take.


def run_folders(runs: Iterable[str], with_statistics: Container[str] = ()) -> dict[str, str]:
    """Return each run's folder, as a prefix: "" for the root run, else ending in a slash."""
    owners = _Owners(in_every_folder=SCALARS)
    owners.reserve(MANIFEST)
    owners.reserve(JOURNAL)
    folders = {}
    for run in [".", *unchanged_first(set(runs) - {"."})]:
        folders[run] = "" if run == "." else owners.folder("run", "", run)
        if run in with_statistics:
            owners.reserve(folders[run] + STATISTICS)
    return folders


def unchanged_first(texts: Iterable[str]) -> list[str]:
    """Sort runs or tags into the order in which they choose their folders."""

    def needs_change(text: str) -> bool:
        return any(_safe_name(part) != part for part in text.split("/"))

    return sorted(texts, key=lambda text: (needs_change(text), text))


class NamedItem(msgspec.Struct, kw_only=True, eq=False, gc=False):
    """What decides the paths of one item. Two that look alike are still two items.

    A plan holds one for every item at once, so they are kept from the garbage collector, whose
    passes over them would make a large extraction slower for each file than a small one.

    Attributes:
        name: The name that the user gave it, if any.
        position: Its place in a batch, or None if the summary is no batch.
        extensions: It has a file for each. An empty one stands for whatever its name ends in.
    """

    tag: str
    step: int
    at: tuple[int, ...] = ()
    name: str | None
    position: int | None
    extensions: tuple[str, ...]


class RunPaths:
    """The paths within one run's folder.

    An item's path can depend on later items, so use it in three rounds: `add_tag` for every tag,
    `survey` for every item, and then `paths` for every item. Items go in the order of the log.

    Args:
        folder: The run's folder.
        taken: The folders of all runs, and the path of this run's statistics if it has any.
    """

    def __init__(self, folder: str, taken: Iterable[str]) -> None:
        self._folder, self._owners = folder, _Owners()
        self.tag_folders: dict[str, str] = {}
        self._tag_files: dict[tuple[str, str], str] = {}
        self._first_of_name: dict[tuple[str, str], NamedItem] = {}
        self._recurring: set[tuple[str, str | None]] = set()
        for name in (SCALARS,) if folder else (SCALARS, MANIFEST, JOURNAL):
            self._owners.reserve(folder + name)
        for other in taken:
            if other != folder and other.startswith(folder):
                self._owners.reserve(folder + other[len(folder) :].partition("/")[0])

    def add_tag(self, tag: str) -> None:
        self.tag_folders[tag] = self._owners.folder("tag", self._folder, tag)

    def array_folder(self, tag: str, array: str) -> str:
        """Reserve and return the folder for one of a tag's further arrays, such as `masks/seg`."""
        return self._owners.folder("array", self.tag_folders[tag], array)

    def tag_file(self, tag: str, name: str) -> str:
        """Reserve and return the path of a file that lists a tag's items, as metadata.csv does."""
        if (tag, name) not in self._tag_files:
            parents, slash, last = name.rpartition("/")
            folder = self.array_folder(tag, parents) if slash else self.tag_folders[tag]
            stem, extension = posixpath.splitext(last)
            self._tag_files[tag, name] = self._owners.fix(folder, stem, extension)
        return self._tag_files[tag, name]

    def survey(self, item: NamedItem) -> None:
        """Note whether the item's name recurs, and claim its paths if the name needs no change."""
        if item.name is None:
            return
        folder, stem, extensions = self._parts(item)
        first = self._first_of_name.setdefault((item.tag, item.name), item)
        if first is item:
            paths = [folder + _safe_name(stem, "", extension) for extension in extensions]
            if folder + item.name.rpartition("/")[2] in paths:
                self._owners.claim(paths, item)
        elif (first.step, first.at) != (item.step, item.at):
            self._recurring.add((item.tag, item.name))

    def paths(self, item: NamedItem) -> list[str]:
        """Return a path for each of the item's extensions. They share one stem."""
        folder, stem, extensions = self._parts(item)
        recurs = (item.tag, item.name) in self._recurring
        suffix = "~" + numbered_stem(item.step, item.at) if recurs else ""
        return self._owners.files(item, folder, stem, suffix, extensions)

    def array_paths(
        self, tag: str, array: str, item_path: str, extensions: Sequence[str]
    ) -> list[str]:
        """Return the paths for an item's part of a further array, which mirror the item's own."""
        parents, slash, name = item_path.removeprefix(self.tag_folders[tag]).rpartition("/")
        folder = self.array_folder(tag, array) + parents + slash
        return self._owners.files(object(), folder, posixpath.splitext(name)[0], "", extensions)

    def _parts(self, item: NamedItem) -> tuple[str, str, tuple[str, ...]]:
        """Return the item's folder, stem and extensions, the last as its name spells them."""
        folder, extensions = self.tag_folders[item.tag], item.extensions
        if item.name is None:
            return folder, numbered_stem(item.step, item.at, item.position), extensions
        parents, slash, name = item.name.rpartition("/")
        if slash:
            folder = self._owners.folder("name", folder, parents)
        stem, _, ending = name.rpartition(".")
        own = "." + ending
        for index, extension in enumerate(extensions if stem else ()):
            # An odd ending stays in the stem, where it is escaped and shortened.
            if own.lower() in (extension, _OTHER_SPELLING.get(extension)) or (
                not extension and ending.isalnum() and len(own) <= 16
            ):
                return folder, stem, (*extensions[:index], own, *extensions[index + 1 :])
        return folder, name, extensions


def numbered_stem(step: int, at: tuple[int, ...], position: int | None = None) -> str:
    """Return the stem of an item without a name, such as `00000120@3,1_0`."""
    loops = "@" + ",".join(map(str, at)) if at else ""
    return f"{step:08d}{loops}" if position is None else f"{step:08d}{loops}_{position}"


def piece_path(whole: str, start: tuple[int, ...]) -> str:
    """Return the path for a surviving piece of a damaged array, by its first element's index."""
    folder, name = posixpath.split(whole)
    piece = _safe_name("_".join(["at", *map(str, start)]), "", ".npy")
    return f"{folder}/{_safe_name(name, '', '.partial')}/{piece}"


def clash_key(name: str) -> str:
    """Return a text that any two names, or stems, which may want one file name have in common.

    It is the start of the name, which no escape, suffix, extension, cut or change of case alters.
    """
    start = _MAY_CHANGE.split(name.rpartition("/")[2], maxsplit=1)[0]
    return _folded(start).strip("_ ")[:48]  # No cut leaves fewer characters than this.


def is_inside(path: str) -> bool:
    """Tell whether `path` has the form that this module gives, and so cannot lead out of DEST."""
    return all(part.strip(". ") and not _UNSAFE.search(part) for part in path.split("/"))


class _Owners:
    """Records who has each path, as a file system that ignores case and normalisation sees it.

    Args:
        in_every_folder: The name of a file that any folder may hold, so that no subfolder gets it.
    """

    def __init__(self, in_every_folder: str = "") -> None:
        self._in_every_folder = in_every_folder
        self._owners: dict[str, object] = {}
        self._folders: dict[tuple[_Role, str, str], str] = {}
        self._clashes: collections.Counter[str] = collections.Counter()

    def reserve(self, path: str) -> None:
        """Keep `path` from all items. One that had claimed it will get a suffix."""
        self._owners[_folded(path)] = _FIXED

    def folder(self, role: _Role, parent: str, text: str) -> str:
        """Return the folder for `text` below `parent`. Different roles never share one."""
        if (role, parent, text) in self._folders:
            return self._folders[role, parent, text]
        folder, parts = parent, text.split("/")
        for depth, part in enumerate(parts):
            if len((folder + _safe_name(part)).encode()) > _FOLDERS_BYTES:
                folder = self._subfolder(role, folder, "/".join(parts[depth:]), _DEEP_NAME_BYTES)
                break
            folder = self._subfolder(role, folder, part, _NAME_BYTES)
        self._folders[role, parent, text] = folder
        return folder

    def _subfolder(self, role: _Role, parent: str, name: str, limit: int) -> str:
        if (role, parent, name) not in self._folders:
            if self._in_every_folder:
                self.reserve(parent + self._in_every_folder)
            self._folders[role, parent, name] = self.fix(parent, name, "", limit) + "/"
        return self._folders[role, parent, name]

    def fix(self, folder: str, stem: str, extension: str, limit: int = _NAME_BYTES) -> str:
        """Reserve and return the first such path that is not reserved yet."""
        path = wanted = folder + _safe_name(stem, "", extension, limit)
        while self._owners.get(_folded(path)) is _FIXED:
            path = folder + _safe_name(stem, self._next_suffix(wanted + "/"), extension, limit)
        self.reserve(path)
        return path

    def files(
        self, owner: object, folder: str, stem: str, suffix: str, extensions: Sequence[str]
    ) -> list[str]:
        """Give `owner` the first set of paths, one for each extension, that are all free."""
        paths = wanted = [folder + _safe_name(stem, suffix, end) for end in extensions]
        while not self.claim(paths, owner):
            numbered = suffix + self._next_suffix(wanted[0])
            paths = [folder + _safe_name(stem, numbered, end) for end in extensions]
        return paths

    def claim(self, paths: list[str], owner: object) -> bool:
        """Give `owner` all the paths, or none if another has one of them."""
        keys = list(map(_folded, paths))
        for key in keys:
            if self._owners.get(key, owner) is not owner:
                return False
        for key in keys:
            self._owners[key] = owner
        return True

    def _next_suffix(self, wanted: str) -> str:
        """Go on where the last search for this path ended, so that many twins take linear time."""
        key = _folded(wanted)
        self._clashes[key] += 1
        return f"~{self._clashes[key] + 1}"


def _safe_name(stem: str, suffix: str = "", extension: str = "", limit: int = _NAME_BYTES) -> str:
    """Join the three into a name that every system allows. Only the stem is ever changed."""
    safe = _UNSAFE.sub(lambda match: _percent(match[0]), stem)
    ending = suffix + extension
    if not extension and safe.endswith((".", " ")):  # Windows drops them; "." and ".." end so.
        kept = safe.rstrip(". ")
        safe = kept + _percent(safe[len(kept) :])
    if not safe or _RESERVED.match(safe + ending):
        safe = "_" + safe
    encoded, room = safe.encode(), limit - len(ending.encode())
    if len(encoded) > room:
        digest = "~" + hashlib.sha256(encoded).hexdigest()[:8]
        safe = encoded[: room - len(digest)].decode(errors="ignore") + digest
    return safe + ending


def _percent(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode(errors="surrogatepass"))


def _folded(path: str) -> str:
    """Return a text that is equal for any two paths that some file system takes for one."""
    if path.isascii():
        return path.lower()
    # NTFS compares in upper case, and APFS folded and decomposed.
    decomposed = unicodedata.normalize("NFD", _IGNORED_BY_HFS.sub("", path))
    return unicodedata.normalize("NFD", decomposed.upper().casefold())
