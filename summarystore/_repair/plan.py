"""Decides, from the index alone, which values go into one repaired run and in what order.

The order matters because of how stock TensorBoard reads a run. It takes the files in order of name.
Its Rust loader forgets a tag's steps from any step that comes again or goes back. Its Python loader
keeps them all, but at a restart marker it forgets the later steps of every tag.

A value's *place* is its record's offset in the file plus its position within the record.
"""

import collections
import dataclasses
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from summarystore._errors import SummaryStoreError
from summarystore._format import codecs, tables
from summarystore._format.records import INCOMPLETE, TORN, UNCOUNTED, Call, Note
from summarystore._read import grouping
from summarystore._read.blocks import statistics_positions
from summarystore._read.contents import describe, distinct_steps, incomplete_summaries, torn_calls
from summarystore._read.file_index import FileIndex
from summarystore._read.restarts import Restarts
from summarystore._read.rows import SelectedRows, select, spread
from summarystore._read.run_index import RunIndex
from summarystore._read.selection import Selection, takes_whole_runs

# The plan has one such row for each scalar and each chunk.
_VALUE = np.dtype(
    [
        ("place", "i8"),
        ("origin", "i4"),  # The number of its old run and tag.
        ("tag", "i4"),  # The number of its new tag.
        ("step", "i8"),
        ("call", "u8"),
        ("host", "i4"),
        ("clock", "f8"),
        ("preview", "u8"),  # What its preview knows it by: its call, or in version 1 its job.
        ("selected", "?"),
        ("current", "?"),  # No restart abandoned it.
        ("ours", "?"),  # It is in our format, and not another writer's.
        ("chunk", "?"),
        ("partial", "?"),  # It is a chunk of a batch, some of whose items a restart replaced.
        ("kept", "?"),  # This and the next are what the plan decides. See `FilePlan`.
        ("moved", "?"),
    ]
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FilePlan:
    """What stays of one old file.

    Attributes:
        run: Its old run.
        name: The name of its copy.
        kept: The sorted places of its values that stay.
        moved: Those of them that must go to the end of the run, to be put in order of step.
        replaced: For the offset of each chunk of a batch that stays only in part, the positions
            in the stored array of the items that a restart replaced.
        statistics: Which rows of statistics are selected, by a file's name and a block's offset.
        notes: Notes that say which damage has been reported, so that the copy verifies.
    """

    run: str
    index: FileIndex
    name: str
    kept: np.ndarray
    moved: np.ndarray
    replaced: Mapping[int, frozenset[int]]
    statistics: Mapping[tuple[str, int], np.ndarray]
    notes: Sequence[Note]


class RunPlan:
    """The plan for the one new run that `runs` become.

    Args:
        runs: What `selection` selects of each old run.
        renames: The new name of each tag that changes.
        sorts: Whether to sort a tag whose steps were written out of order.

    Attributes:
        files: The old files, in the order in which TensorBoard will read their copies.
        is_whole: Whether the selection takes all of each of the old runs.
        keeps_restarts: Whether restart markers stay.
        settled: For each of our jobs, a note of what the whole log shows about its restarts, which
            a part of the log might not show. It is None for a plain copy, which needs no new notes.
        thinned_steps: With `at_most`, the steps that stay of each new tag.
        sorted_tags: The new tags whose values have to be put in order of step.
        left_out: For a call and its step, how many of its summaries are left out on purpose.
        abandoned: How many selected summaries are left out because a restart abandoned them.
        shared_steps: How many steps of joined tags have values from several of them.

    Raises:
        SummaryStoreError: A rename would lose a value, or cannot be made.
    """

    def __init__(
        self,
        runs: Sequence[SelectedRows],
        selection: Selection,
        renames: Mapping[str, str],
        *,
        sorts: bool,
    ) -> None:
        self.selection, self.renames, self._sorts = selection, renames, sorts
        self._origins = grouping.Numbering[tuple[str, str]]()
        self._tags = grouping.Numbering[str]()
        self.is_merged, self.is_whole = len(runs) > 1, takes_whole_runs(selection)
        # One run's marker would hide another's steps, and thinning may drop the step that rewinds.
        self.keeps_restarts = not (selection.current or self.is_merged or selection.at_most)
        # Thinning comes last, since it spreads over the steps of the joined tags together.
        asked = dataclasses.replace(selection, at_most=None)
        candidates = dataclasses.replace(asked, current=not self.keeps_restarts)
        runs = [select(rows.index, candidates) for rows in runs]
        self.is_empty = not any(map(describe, runs))
        self.thinned_steps = self._thin(runs, selection.at_most) if selection.at_most else None

        self.settled: dict[str, Note] | None = None
        if renames or self.is_merged or not self.is_whole:
            self.settled = {} if self.is_merged else self._settle(runs[0].index)

        replaced = _replaced_items(runs)
        files = [(rows.run, index) for rows in runs for index in rows.index.files]
        files.sort(key=lambda pair: _name_of_copy(pair[1]))
        by_file = dict(pair for rows in runs for pair in self._gather(rows, asked, replaced))
        ends = np.cumsum([len(by_file[index.file.name]) for _, index in files])
        values = np.concatenate([by_file.pop(index.file.name) for _, index in files])
        self.abandoned = self.shared_steps = 0
        self.sorted_tags: set[str] = set()
        self._decide(values)

        ours = values[values["ours"]]
        self._require_distinct(ours[ours["kept"]])
        self.left_out = _left_out(ours)
        chunks = ours[ours["kept"] & ours["chunk"]]
        self._kept_arrays = set(chunks[~chunks["partial"]][["origin", "step", "preview"]].tolist())
        if not selection.current:
            self.abandoned += _count(chunks[chunks["partial"]])

        notes = _notes_of_damage(runs)
        statistics = {rows.run: statistics_positions(rows) for rows in runs}
        self.files = [
            FilePlan(
                run=run,
                index=index,
                name=_name_of_copy(index),
                kept=own["place"][own["kept"]],
                moved=own["place"][own["moved"]],
                replaced=replaced[index.file.name],
                statistics=statistics[run],
                notes=notes[index.file.name],
            )
            for (run, index), own in zip(files, np.split(values, ends[:-1]), strict=True)
        ]

    def rename(self, tag: str) -> str:
        return self.renames.get(tag, tag)

    def keeps_array(self, run: str, tag: str, call: Call) -> bool:
        """Tell whether the array that a preview was made of stays, with all of its items."""
        known_by = int(call.job, 16) if call.count == UNCOUNTED else call.id
        return (self._origins.numbers.get((run, tag)), call.step, known_by) in self._kept_arrays

    def _settle(self, index: RunIndex) -> dict[str, Note]:
        restarts, tags = index.cached(Restarts), collections.defaultdict(list)
        if len(restarts.jobs) < 2 and not restarts.happened:
            return {}
        # Without restarts the copy holds nothing abandoned, and so has nothing to mark.
        for number, tag in enumerate(index.tag_names.values) if self.keeps_restarts else ():
            if self.selection.has_tag(tag):
                tags[self.rename(tag)].append(number)
        return {job: restarts.settled_note(job, tags) for job in restarts.jobs}

    def _thin(self, runs: Sequence[SelectedRows], at_most: int) -> dict[str, np.ndarray]:
        steps = collections.defaultdict(list)
        for rows in runs:
            for tag in {info.tag for info in describe(rows)}:
                steps[self.rename(tag)].append(distinct_steps(rows.narrow([tag])))
        return {tag: spread(grouping.union(steps[tag]), at_most) for tag in steps}

    def _gather(
        self, rows: SelectedRows, asked: Selection, replaced: Mapping[str, Iterable[int]]
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name of each of a run's files, and its values in order of place.

        Where the run holds copies of a value, only one of them is given.
        """
        present, selected, current = (
            select(rows.index, selection).places()
            for selection in (Selection(), asked, Selection(current=True))
        )
        for number, index in enumerate(rows.index.files):
            found = index.tables
            values = np.concatenate(
                [self._values(rows.run, found, each) for each in (found.scalars, found.chunks)]
            )
            values = values[np.argsort(values["place"], kind="stable")]
            values["selected"] = np.isin(values["place"], selected[number])
            values["current"] = np.isin(values["place"], current[number])
            values["partial"] = np.isin(values["place"], [*replaced[index.file.name]])
            yield index.file.name, values[np.isin(values["place"], present[number])]

    def _values(self, run: str, found: tables.Tables, rows: np.ndarray) -> np.ndarray:
        """Turn a file's table of scalars, or of chunks, into rows of the plan."""
        values = np.zeros(len(rows), _VALUE)
        values["place"], values["ours"] = tables.places(rows), ~tables.is_foreign(rows)
        values["step"], values["call"], values["clock"] = rows["step"], rows["call"], rows["clock"]
        values["chunk"] = rows is found.chunks

        lines, numbers = np.unique(rows["series"], return_inverse=True)
        tags = [found.series(line).tag for line in lines.tolist()]
        values["origin"] = self._origins.column((run, tag) for tag in tags)[numbers]
        values["tag"] = self._tags.column(map(self.rename, tags))[numbers]
        for number in np.unique(numbers[rows["slot"] < 0]).tolist():  # Such as a graph.
            if tags[number] in self.renames:
                raise SummaryStoreError(
                    f"{tags[number]!r} cannot be renamed: its events have no tag of their own."
                )

        lines, numbers = np.unique(rows["context"], return_inverse=True)
        contexts = list(map(found.context, lines.tolist()))
        values["host"] = np.array([context.host for context in contexts])[numbers]
        jobs = np.array([int(context.job, 16) for context in contexts], "u8")[numbers]
        is_version_1 = np.array([context.count == UNCOUNTED for context in contexts], bool)[numbers]
        values["preview"] = np.where(is_version_1, jobs, rows["call"])
        return values

    def _decide(self, values: np.ndarray) -> None:
        """Fill in "kept" and "moved", given all the values in TensorBoard's order of reading."""
        values["kept"] = values["selected"] & (values["current"] | self.keeps_restarts)
        self.abandoned += _count(values[values["selected"] & ~values["kept"]])
        for number, at in grouping.groups(values["tag"]):
            tag = self._tags.values[number]
            values["kept"][at] = kept = self._keep_of_tag(tag, values[at])
            values["moved"][at] = kept & (tag in self.sorted_tags)

    def _keep_of_tag(self, tag: str, values: np.ndarray) -> np.ndarray:
        """Narrow down which values of one new tag stay, and note whether they must be sorted."""
        steps, kept = values["step"], values["kept"].copy()
        if self.thinned_steps is not None:
            kept &= np.isin(steps, self.thinned_steps.get(tag, ()))
        is_joined = len(np.unique(values["origin"][kept])) > 1
        if not is_joined and not (self._sorts and _is_out_of_order(values)):
            # An abandoned step stays only if the step that made TensorBoard hide it stays too.
            revived = kept & ~values["current"] & _is_hidden(values)
            revived[kept] &= ~_is_hidden(values[kept])
            self.abandoned += _count(values[revived])
            return kept & ~revived
        # In order of step nothing would hide an abandoned value, so they all go.
        self.abandoned += _count(values[kept & ~values["current"]])
        kept &= values["current"]
        replaced = _is_replaced(values[kept])
        if self.selection.latest:
            kept[kept] = ~replaced
        elif replaced.any():
            self.shared_steps += len(np.unique(steps[kept][replaced]))
            self.sorted_tags.add(tag)
        if (np.diff(steps[kept]) < 0).any():
            self.sorted_tags.add(tag)
        return kept

    def _require_distinct(self, values: np.ndarray) -> None:
        """Refuse to give two values of one call the same tag, since they would read as one."""
        if not self.renames:
            return
        old = [tag for _, tag in self._origins.values]
        keys = [values[name] for name in ("call", "step", "host", "tag")]
        old_tags = grouping.Numbering[str]().column(old)[values["origin"]]
        twin = grouping.matches(keys, keys)
        for at in np.flatnonzero(old_tags != old_tags[twin])[:1]:
            first, second = sorted(old[values["origin"][each]] for each in (at, twin[at]))
            raise SummaryStoreError(
                f"{first!r} and {second!r} would both be {self.rename(first)!r}, but one write "
                f"stored both at step {values['step'][at]}, and a write has one value for a tag. "
                "Leave one out with --exclude, or choose another name."
            )


def _name_of_copy(index: FileIndex) -> str:
    """Return a name for a file's copy. TensorBoard opens only those with "tfevents" in them."""
    name = posixpath.basename(index.file.name).removesuffix(".gz")
    if "tfevents" in name:
        return name
    return f"events.out.tfevents.{max(0, int(index.opened))}.{name[:100]}"


def _is_out_of_order(values: np.ndarray) -> bool:
    """Tell whether the steps go back, although no restart says so and none is written again."""
    steps = values["step"][values["current"]]
    distinct = steps[grouping.starts([steps])]
    return bool((np.diff(distinct) < 0).any()) and len(np.unique(distinct)) == len(distinct)


def _is_hidden(values: np.ndarray) -> np.ndarray:
    """Mark a tag's values that have a current one after them, at the same or an earlier step."""
    steps = np.where(values["current"], values["step"], grouping.LAST_STEP)
    return np.minimum.accumulate(steps[::-1])[::-1] <= values["step"]


def _is_replaced(values: np.ndarray) -> np.ndarray:
    """Mark the values at a step that another of the joined tags wrote later."""
    order = np.lexsort((values["clock"], values["step"]))
    steps, origins = values["step"][order], values["origin"][order]
    replaced = np.zeros(len(values), bool)
    replaced[order] = origins != origins[np.searchsorted(steps, steps, side="right") - 1]
    return replaced


def _summaries(values: np.ndarray) -> np.ndarray:
    """Return a row for each of our summaries, however many chunks it has."""
    fields = ["call", "step", "origin", "host"]
    return np.unique(values[fields].astype([(name, _VALUE[name]) for name in fields]))


def _count(values: np.ndarray) -> int:
    return len(_summaries(values[values["ours"]])) + int(np.count_nonzero(~values["ours"]))


def _left_out(values: np.ndarray) -> dict[tuple[int, int], int]:
    gone = values[~values["kept"]]
    of_kept_calls = gone[np.isin(gone["call"], values["call"][values["kept"]])]
    return collections.Counter(_summaries(of_kept_calls)[["call", "step"]].tolist())


def _replaced_items(runs: Iterable[SelectedRows]) -> Mapping[str, dict[int, frozenset[int]]]:
    """Return `FilePlan.replaced` for each old file."""
    found: dict[str, dict[int, frozenset[int]]] = collections.defaultdict(dict)
    for rows in runs:
        for entry, items in rows.replaced_items.items():
            stored = rows.index.chunks_of(np.array([entry]))
            files = [rows.index.files[number] for number in stored.file.tolist()]
            chunks = [
                f.tables.chunk_row(row) for f, row in zip(files, stored.row.tolist(), strict=True)
            ]
            # The reader counts items without the padding that a sharded batch is stored with.
            is_item = np.ones(chunks[0].header().shape[0], bool)
            for box in (chunk.box(chunk.header()) for chunk in chunks):
                if box.codec == codecs.PADDING:
                    is_item[box.start[0] : box.start[0] + box.size[0]] = False
            positions = frozenset(np.flatnonzero(is_item)[list(items)].tolist())
            for file, chunk in zip(files, chunks, strict=True):
                found[file.file.name][chunk.offset] = positions
    return found


def _notes_of_damage(runs: Iterable[SelectedRows]) -> Mapping[str, list[Note]]:
    """Return the notes that mark incomplete arrays and torn calls as known, by old file."""
    notes = collections.defaultdict(list)
    for rows in runs:
        for summary in incomplete_summaries(rows):
            fields = {"event": INCOMPLETE, "tag": summary.tag, "step": summary.step}
            notes[summary.source].append(Note(wall_time=summary.wall_time, fields=fields))
        ours = [index.file.name for index in rows.index.files if index.stretches]
        for call in torn_calls(rows):
            notes[ours[-1]].append(Note(wall_time=0.0, fields={"event": TORN, "call": call}))
    return notes
