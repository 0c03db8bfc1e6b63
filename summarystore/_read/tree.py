"""Puts the pytree of one write together again, for `Reader.tree`.

The writer stores each leaf under the path to it, joined by "/" (`flatten` in `_write/model.py`).
Those tags alone give nested dicts. To give the caller's own types, `_Filler` walks `like` by the
same paths as the writer did.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from summarystore import _arrays
from summarystore._kinds import Kind
from summarystore._read import lookup, statistics
from summarystore._read.patterns import listed
from summarystore._read.rows import SelectedRows
from summarystore._read.summary import Summaries, Summary

_PYTHON_SCALARS = bool, int, float, complex


def read_tree(rows: SelectedRows, tag: str, like: Any) -> Any:
    """Return the tree of the selected arrays, which are of one step, and at or below `tag`."""
    chosen = rows.current_if_any()
    summaries = list(Summaries.of(rows.index, chosen.entries))
    # Where a job wrote the tree again, no leaf of the earlier job's may be mixed into it.
    last_job = {each.tag: each.job for each in summaries}
    outdated = {each.job for each in summaries if each.job != last_job[each.tag]}
    summaries = [each for each in summaries if each.job not in outdated - {summaries[-1].job}]
    leaves, ats = {each.tag: each for each in summaries}, sorted({each.at for each in summaries})
    where = f"{tag!r} at step {summaries[0].step}"
    if len({(each.tag, each.at) for each in summaries}) > len(leaves):
        raise ValueError(f"{where} was written in a loop. Pass at= one of {listed(ats)}.")
    jobs = {each.job for each in summaries}
    everything = statistics.list_summaries(rows, statistics=True)
    measured = {each.tag for each in everything if each.job in jobs} - set(leaves)

    if like is None:
        if measured:
            lookup.warn(f"{where} lacks {listed(sorted(measured))}: only statistics were kept.")
        if chosen.column("torn").any():
            lookup.warn(f"{where} may lack leaves, since its write is damaged. See `losses`.")
        return _nested(leaves, tag)
    filler = _Filler(leaves, measured)
    tree = filler.fill(like, tag, in_model=False)
    if problems := filler.problems():
        raise ValueError(
            f"`like` does not match {where}. {' '.join(problems)} Without `like`, tree() gives "
            "what is stored as nested dicts."
        )
    return tree


def _nested(leaves: Mapping[str, Summary], root: str) -> Any:
    """A tag that has both a value and tags below it, as a tap's gradient is, has the key ""."""
    top: dict[str, Any] = {}
    paths = {("root", *tag[len(root) :].split("/")[1:]): leaf for tag, leaf in leaves.items()}
    parents = {path[:end] for path in paths for end in range(1, len(path))}
    for path, summary in paths.items():
        *above, key = (*path, "") if path in parents else path
        node = top
        for name in above:
            node = node.setdefault(name, {})
        node[key] = _value(summary)
    return top["root"]


def _value(summary: Summary) -> Any:
    if generator := summary.attrs.get("prng_impl"):
        return _arrays.as_keys(summary.read(), generator)
    return summary.read()


class _Filler:
    """Makes a copy of `like` with the stored leaves in it, and notes where the two differ."""

    def __init__(self, leaves: Mapping[str, Summary], measured: set[str]) -> None:
        self._unused, self._measured = dict(leaves), measured
        self._missing: list[str] = []
        self._misshapen: list[str] = []

    def fill(self, node: Any, path: str, *, in_model: bool) -> Any:
        if isinstance(node, _arrays.Sharded):
            return self.fill(node.data, path, in_model=in_model)
        if (children := _children(node)) is None:
            return self._leaf(node, path, in_model=in_model)
        in_model = in_model or not isinstance(node, Mapping | list | tuple)
        filled = {
            key: self.fill(
                child, path if key is None else f"{path}/{_part(key)}", in_model=in_model
            )
            for key, child in children
        }
        return _with_children(node, filled)

    def _leaf(self, like: Any, path: str, *, in_model: bool) -> Any:
        if like is None:
            return None
        shape = None if isinstance(like, Kind | type) else getattr(like, "shape", None)
        if (summary := self._unused.pop(path, None)) is None:
            # The writer passes over functions and float0, JAX's gradient of an integer. A model's
            # plain numbers are settings, which `eqx.filter` and the like leave out.
            if shape is not None:
                is_needed = getattr(like.dtype, "names", None) != ("float0",)
            else:
                is_needed = not in_model and isinstance(like, (*_PYTHON_SCALARS, str, Kind))
            if is_needed:
                self._missing.append(path)
            return like
        value = _value(summary)
        if shape is not None and np.shape(value) != tuple(shape):
            self._misshapen.append(f"{path!r} is stored as {np.shape(value)}, not {tuple(shape)}")
            return like
        if type(like) in _PYTHON_SCALARS and isinstance(value, np.ndarray) and not value.shape:
            return value.item()
        return _arrays.placed_like(value, like)

    def problems(self) -> list[str]:
        measured = [path for path in self._missing if path in self._measured]
        absent = [path for path in self._missing if path not in self._measured]
        sentences = {
            "The log lacks {}.": absent,
            "Only statistics were kept of {}.": measured,
            "`like` lacks {}.": list(self._unused),
        }
        found = [text.format(listed(paths)) for text, paths in sentences.items() if paths]
        if self._misshapen:
            found.append(f"Shapes differ: {listed(self._misshapen, str)}.")
        return found


def _part(key: object) -> str:
    return key.encode().decode() if isinstance(key, str) else str(key)  # Also for an enum of str.


def _children(node: Any) -> list[tuple[Any, Any]] | None:
    if node is None or isinstance(node, Kind | type):
        return None
    if isinstance(node, list | tuple):
        return list(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    found = None if type(node) is dict else _arrays.children(node)
    # The writer goes by a mapping's own keys. Its children as a pytree may be more basic than its
    # values, as the plain dicts inside a `FrozenDict` are, and only they give the same structure.
    if isinstance(node, Mapping) and (found is None or dict(found).keys() != set(node)):
        return list(node.items())
    if found is None and dataclasses.is_dataclass(node):
        return [(f.name, getattr(node, f.name)) for f in dataclasses.fields(node) if f.init]
    return found


def _with_children(node: Any, children: dict[Any, Any]) -> Any:
    if isinstance(node, list | tuple):
        return getattr(node, "_make", type(node))(children.values())
    registered = None if type(node) is dict else _arrays.children(node)
    if registered is not None and {key for key, _ in registered} == children.keys():
        return _arrays.with_children(node, [children[key] for key, _ in registered])
    return children if isinstance(node, Mapping) else dataclasses.replace(node, **children)
