"""Turns a run's curves and statistics into one track of magnitudes for each place.

A place is a tag and an `at`. The rules of `check` each look at one whole track, so the log is read
a few tags at a time, and memory does not grow with the number of tags. No array is read.

The numbers alone cannot tell a sparse reward from a spike of the loss, or a counter from a drift.
So each track also has a `Role`, which comes from the words in its tag.
"""

import dataclasses
import enum
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from summarystore import _kinds
from summarystore._read import contents, grouping, statistics
from summarystore._read.grouping import Columns
from summarystore._read.restarts import Restarts
from summarystore._read.rows import SelectedRows, select

Place = tuple[str, tuple[int, ...]]

SMALL_FLOATS = "float16", "float8"
"""How the names of the dtypes begin that ordinary values can overflow."""

_ROWS_AT_ONCE = 1 << 21
_KINDS_WITH_A_LEVEL = _kinds.SCALAR, _kinds.STATISTICS, _kinds.Tensor.kind, _kinds.Histogram.kind


class Role(enum.Enum):
    """What a place's values are, which decides how far they may move in a healthy run."""

    LOSS = enum.auto()
    SHIFTING_LOSS = enum.auto()
    """A loss whose magnitude may rise: a held-out one, an agent's, or one that goes below zero."""
    GRADIENT = enum.auto()
    VALUES = enum.auto()
    """Activations, parameters and other arrays, and the curves of their norms."""
    METRIC = enum.auto()
    """Any other curve. Little is known of how it should move."""
    EXEMPT = enum.auto()
    """Schedules, rewards, accuracies, counters, timings, integers and media, which move freely."""


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\b({pattern})s?\b")


_REWARD = _words("reward|rew|return|advantage|episode|episodic")
_LOSS_SCALE = _words("loss scale|loss scaling|grad scale|scaler")
_LOSS = _words(r"\w*loss|losses|cost|nll|xent|cross ?entropy|perplexity|ppl|mse")
_DATA = _words("batch|input|example|image|label|target")
_HELD_OUT = _words("val|valid|validation|eval|evaluation|test|dev")
_GRADIENT = _words("grad|gradient|gradnorm|gnorm|update")
_MAGNITUDE = _words("norm|rms|std|max|absmax|logit|act|activation|param|weight")
_RESULT = _words("acc|accuracy|precision|recall|f1|auc|iou|bleu|success|done|lr|learning ?rate")
_SETTING_OR_TIME = _words(
    "rate|schedule|epsilon|temperature|momentum|decay|coeff?|loss weight|count|num|frac|fraction|"
    "time|timing|sec|second|ms|duration|runtime|speed|throughput|fps|sps|flop|flo|mfu|memory|mem"
)
# These also occur in the names of losses, such as "loss/total" and "train_loss_epoch".
_COUNTER = _words("step|epoch|iter|iteration|total|token|sample|example|frame|length|len|size|byte")


def _in_words(tag: str) -> str:
    """A tag's words in lower case, with a space between them."""
    return " ".join(re.findall(r"[fF]1|[A-Z]?[a-z]+|[A-Z]+(?![a-z])", tag)).lower()


def _role(tag: str, *, is_curve: bool, has_rewards: bool) -> Role:
    words, last = _in_words(tag), _in_words(tag.rpartition("/")[2])
    # An array's path names the modules around it, so only its last part says what it holds.
    own = words if is_curve else last
    is_result = (_REWARD.search(own) or _RESULT.search(own)) and not _LOSS.search(last)
    if is_result or _LOSS_SCALE.search(own) or (is_curve and _SETTING_OR_TIME.search(words)):
        return Role.EXEMPT
    if _GRADIENT.search(words):
        return Role.GRADIENT
    if _LOSS.search(own):
        return Role.SHIFTING_LOSS if has_rewards or _HELD_OUT.search(words) else Role.LOSS
    if not is_curve or _MAGNITUDE.search(own):
        return Role.VALUES
    return Role.EXEMPT if _COUNTER.search(words) else Role.METRIC


def describe_place(tag: str, at: Sequence[int]) -> str:
    """Return a place as a message names it, such as "act/mlp at layer 3"."""
    if not at:
        return tag
    # A loss or a batch has rows for examples, or for seeds, more often than for layers.
    last = _in_words(tag.rpartition("/")[2])
    axis = "index" if _LOSS.search(last) or _DATA.fullmatch(last) else "layer"
    return f"{tag} at {axis} {at[0]}" if len(at) == 1 else f"{tag} at {tuple(at)}"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Track:
    """One place over its steps. Of several writes at one step, the largest counts.

    Attributes:
        dtype: The name of the dtype that the values had.
        is_curve: Whether each write is a single number.
        is_scaled: Whether it is a gradient that a loss scaler may have multiplied.
        has_only_arrays: Whether it has neither scalars nor rows of statistics. It may then have
            been stored only at the steps that had a NaN or Inf.
        rms: The root mean square of the finite values, or NaN where the log lacks that.
        peak: The largest finite magnitude, or NaN if no value was finite.
        is_negative: Whether the value with that magnitude was negative.
        is_nonfinite: Whether there was a NaN, or an Inf that was not declared as expected.
    """

    place: Place
    role: Role
    dtype: str
    is_curve: bool
    is_scaled: bool
    has_only_arrays: bool
    steps: np.ndarray
    rms: np.ndarray
    peak: np.ndarray
    is_negative: np.ndarray
    is_nonfinite: np.ndarray
    has_nan: np.ndarray


def tracks(rows: SelectedRows) -> Iterator[Track]:
    """Yield the track of each selected place."""
    infos = contents.describe(rows)
    lasts = {last.tag: last for last in contents.last_summaries(rows) if last}
    measured = {info.tag for info in infos if info.kind in (_kinds.SCALAR, _kinds.STATISTICS)}
    words = " , ".join(map(_in_words, rows.index.tags))
    has_rewards, has_scaler = bool(_REWARD.search(words)), bool(_LOSS_SCALE.search(words))
    counts: Counter[str] = Counter()
    for info in infos:
        counts[info.tag] += info.count
    # In the index's order, tags that share a block of statistics are read together.
    in_order = [tag for tag in rows.index.tag_names.values if tag in counts]
    for part in grouping.batches(np.array([counts[tag] for tag in in_order], int), _ROWS_AT_ONCE):
        for (tag, at), columns in _read(rows.narrow(in_order[part])):
            kind, dtype, is_curve = _kinds.STATISTICS, "", False
            if last := lasts.get(tag):  # Damage to a tag's last rows must not hide the others.
                kind, is_curve = last.kind, not last.shape
                dtype = last.source_dtype or last.dtype.name
            has_level = kind in _KINDS_WITH_A_LEVEL and not re.match("u?int|bool", dtype)
            role = _role(tag, is_curve=is_curve, has_rewards=has_rewards)
            if role is Role.LOSS and is_curve and columns["is_negative"].any():
                role = Role.SHIFTING_LOSS
            may_be_scaled = has_scaler or dtype.startswith(SMALL_FLOATS)
            yield Track(
                place=(tag, at),
                role=role if has_level else Role.EXEMPT,
                dtype=dtype,
                is_curve=is_curve,
                is_scaled=role is Role.GRADIENT and not is_curve and may_be_scaled,
                has_only_arrays=tag not in measured,
                **columns,
            )


def _read(rows: SelectedRows) -> Iterator[tuple[Place, Columns]]:
    """Each place with the columns of its `Track`."""
    names = rows.index.tag_names
    parts = []
    for block in statistics.statistics_blocks(rows):
        peak, has_nan = np.fmax(-block["min"], block["max"]), block["nan_count"] > 0
        parts.append(
            {
                "tag": np.fromiter(map(names.numbers.__getitem__, block["tag"]), np.int32),
                "at": block["at"],
                "steps": block["step"],
                "rms": block["rms"],
                "peak": peak,
                "is_negative": -block["min"] > block["max"],
                "is_nonfinite": has_nan | ((block["inf_count"] > 0) & ~block["ignores_inf"]),
                "has_nan": has_nan,
            }
        )
    if not parts:
        return
    columns = statistics.concatenate(parts)
    tags, ats = columns.pop("tag"), columns.pop("at")
    order = grouping.order_by(tags, *ats.T)
    for own in np.split(order, np.flatnonzero(grouping.starts([tags, *ats.T], order))[1:]):
        place = names.values[tags[own[0]]], grouping.unpadded(ats[own[:1]])[0]
        yield place, _one_for_each_step(grouping.take(columns, own))


def _one_for_each_step(columns: Columns) -> Columns:
    firsts = np.flatnonzero(grouping.starts([columns["steps"]]))
    if len(firsts) == len(columns["steps"]):
        return columns
    return {name: np.fmax.reduceat(column, firsts) for name, column in columns.items()}


def abandoned_jobs(rows: SelectedRows) -> Iterator[SelectedRows]:
    """Yield all that is selected of each job that has abandoned steps, those steps included."""
    restarts = rows.index.cached(Restarts)
    for job in restarts.jobs if restarts.happened else ():
        if rows.selection.job in (None, job):
            selection = dataclasses.replace(rows.selection, job=job, current=False)
            own = select(rows.index, selection, rows.tags)
            if contents.describe(own) != contents.describe(own.current()):
                yield own


def execution_orders(
    rows: SelectedRows, tags: Collection[str], steps: Collection[int]
) -> dict[tuple[int, Place], list[int]]:
    """Return a key for each of these steps and the places written at it, which sorts them as run.

    The keys are equal where the log does not know the order, as for another writer's values.
    """
    found: dict[tuple[int, Place], list[int]] = {}
    for block in statistics.statistics_blocks(rows.narrow(tags, steps)):
        places = zip(block["tag"].tolist(), grouping.unpadded(block["at"]), strict=True)
        keys = zip(block["step"].tolist(), places, strict=True)
        for key, order in zip(keys, block["order"].tolist(), strict=True):
            found.setdefault(key, order)
    return found
