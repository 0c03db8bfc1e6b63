"""Checks a call of `Writer.write`, and makes a `WriteSpec` of it. A wrong call raises here.

`flatten` turns the caller's pytrees into a `Value` for each tag. `check_call` puts those into the
spec, along with the step and the options, which `model` calls the controls.
"""

import math
import numbers
import operator
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from summarystore import _arrays
from summarystore._arrays import Sharded
from summarystore._kinds import ArrayLike, Kind, Value, value_of
from summarystore._write.failures import CallSite, describe
from summarystore._write.model import WriteSpec

OPTIONS = frozenset(
    {"at", "every", "stats_every", "stats_axis", "when", "keep", "on_nonfinite", "wall_time"}
)

_MAX_DEPTH = 100
_LEAF_TYPES = (np.ndarray, np.generic, int, float, complex, str, Kind)
_INT64 = range(-(1 << 63), 1 << 63)


def flatten(values: object) -> list[Value]:
    """Return the leaves of a mapping of pytrees, checked and tagged, in the order given."""
    if not isinstance(values, Mapping):
        raise TypeError(
            f"The values to write must be a mapping from tag to value, not "
            f"{type(values).__name__}. Pass {{'my_tag': value}}."
        )
    leaves: dict[str, Value] = {}
    for key, tree in values.items():
        if not isinstance(key, str):
            raise TypeError(f"The tag {key!r} is of type {type(key).__name__}. Use a str.")
        _add_leaves(leaves, _checked_key(key, ""), tree, depth=0, in_model=False)
    return list(leaves.values())


def _add_leaves(leaves: dict[str, Value], tag: str, node: Any, depth: int, in_model: bool) -> None:
    inner = node.data if isinstance(node, Sharded) else node
    # float0 is JAX's gradient of an integer, which has a shape and no values.
    if inner is None or getattr(getattr(inner, "dtype", None), "names", None) == ("float0",):
        return
    children = _children(node)
    if children is None:
        if in_model and callable(inner) and not hasattr(inner, "__array__"):
            return  # A model may hold functions, such as an Equinox module's activation.
        if tag in leaves:
            raise ValueError(
                f"Two values of one write have the tag {tag!r}, since keys are joined by '/'. "
                "Rename one of them."
            )
        leaves[tag] = value_of(tag, node)
        return
    if depth > _MAX_DEPTH:
        raise ValueError(f"The value at {tag[:80]!r} contains itself. Pass a tree without cycles.")
    in_model = in_model or not isinstance(inner, Mapping | list | tuple)
    for key, child in children:
        # A box with one unnamed child, such as a flax variable, adds nothing to the path.
        path = tag if key is None else f"{tag}/{_checked_key(key, tag)}"
        _add_leaves(leaves, path, child, depth + 1, in_model)


def _children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(node, _LEAF_TYPES):
        return None
    if isinstance(node, Sharded):
        return _sharded_children(node)
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return zip(node._fields, node, strict=True)
    if isinstance(node, list | tuple):
        return enumerate(node)
    return _arrays.children(node)


def _sharded_children(node: Sharded) -> Iterable[tuple[Any, Any]] | None:
    """Hand `Sharded` down a tree, giving each child its own part of a tree of specs."""
    if isinstance(node.data, Sharded):
        return [(None, node.data)]
    children = _children(node.data)
    if children is None:
        return None
    found = list(children)
    specs = None if node.spec is None else _children(node.spec)
    by_key = {key: node.spec for key, _ in found} if specs is None else dict(specs)
    if missing := [key for key, _ in found if key not in by_key]:
        raise ValueError(
            f"The tree of specs given to Sharded has none for {describe(missing)}. Pass one "
            "PartitionSpec for all values, or a tree with the same keys as theirs."
        )
    return [(key, Sharded(child, by_key[key])) for key, child in found]


def _checked_key(key: object, parent: str) -> str:
    if isinstance(key, int | np.integer):
        return str(key)
    where = f" under {parent!r}" if parent else ""
    if not isinstance(key, str):
        raise TypeError(
            f"The key {key!r}{where} cannot be part of a tag. Use a str or an int as the key."
        )
    if not key:
        raise ValueError(f"The tag ''{where} is empty. Give the value a name.")
    try:
        return key.encode().decode()  # This gives a plain str, also for an enum.
    except UnicodeEncodeError:
        raise ValueError(f"The tag {key!r}{where} is not valid Unicode. Rename it.") from None


def check_call(
    writer: object, step: Any, values: Sequence[Value], **options: Any
) -> tuple[WriteSpec, dict[str, ArrayLike]]:
    """Return the spec of a call, and those of its controls that are JAX arrays."""
    tags = tuple([value.tag for value in values])
    if isinstance(writer, np.ndarray | np.generic):  # This handle came back from a checkpoint.
        writer = int(np.ravel(writer)[0])
    controls = check_controls(tags, step, **options) | {"writer": writer}
    on_device = {
        name: control
        for name, control in controls.items()
        if not isinstance(control, int) and _arrays.is_array(control)
    }
    spec = WriteSpec(
        call_site=_call_site(tags),
        values=values,
        known={name: control for name, control in controls.items() if name not in on_device},
        at=None if options["at"] is None else tuple(n for n in controls if n.startswith("at")),
        stats_axis=None if options["stats_axis"] is None else int(options["stats_axis"]),
        ignores_inf=isinstance(options["on_nonfinite"], str),
        wall_time=None if options["wall_time"] is None else float(options["wall_time"]),
    )
    return spec, on_device


def check_controls(
    tags: Sequence[str],
    step: Any,
    *,
    at: Any = None,
    every: Any = 1,
    stats_every: Any = None,
    stats_axis: Any = None,
    when: Any = None,
    keep: Any = False,
    on_nonfinite: Any = False,
    wall_time: Any = None,
) -> dict[str, Any]:
    """Return the step and the options as controls. The tags only serve the error messages."""
    if _is_untraced_float(step) and float(step).is_integer():
        step = int(step)
    if isinstance(on_nonfinite, str) and on_nonfinite == "nan":
        on_nonfinite = True
    controls = {
        "step": _integer("The step", step, tags, "one integer first, as in write(step, {...})"),
        "every": _period("`every`", every, tags),
        "stats_every": _period("`stats_every`", stats_every, tags),
        "when": when is None or _flag("`when`", when, tags, "one bool"),
        "keep": _keep(keep, tags),
        "on_nonfinite": _flag(
            "`on_nonfinite`", on_nonfinite, tags, "one bool, or 'nan' to ignore infinities"
        ),
    }
    if at is not None:
        for number, place in enumerate(at if isinstance(at, tuple | list) else [at]):
            controls[f"at{number}"] = _integer(
                "`at`", place, tags, "an integer, or a tuple of them"
            )
    if stats_axis is not None:
        _check_stats_axis(stats_axis, stats_every, tags)
    if wall_time is not None and not (
        isinstance(wall_time, numbers.Real) and math.isfinite(wall_time)
    ):
        raise TypeError(
            f"`wall_time` for {describe(tags)} is {wall_time!r:.80}. Pass seconds since 1970 "
            "as a Python number, as time.time() gives them."
        )
    return controls


def _check_stats_axis(axis: Any, stats_every: Any, tags: Sequence[str]) -> None:
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(
            f"`stats_axis` for {describe(tags)} is {axis!r:.80}. Pass one axis as a Python int. "
            "Under jit it must be static, since it decides how many rows there are."
        )
    if stats_every is None:
        raise ValueError(
            f"`stats_axis` for {describe(tags)} has no effect, since no statistics are stored. "
            "Pass `stats_every` too."
        )


def _is_untraced_float(given: Any) -> bool:
    dtype = getattr(given, "dtype", None)
    if dtype is None:
        return isinstance(given, float)
    # bfloat16 is of the kind "V", and torch's dtypes have no kind.
    is_float = getattr(dtype, "kind", "V") in "fV" and "float" in str(dtype)
    return is_float and not given.shape and not _arrays.is_tracer(given)


def _integer(name: str, given: Any, tags: Sequence[str], wanted: str) -> int | ArrayLike:
    if type(given) is not int and _arrays.is_array(given):
        _check_scalar(name, given, "iu", tags, "one integer, with .astype(int) if need be")
        return given
    try:
        number = None if isinstance(given, bool) else operator.index(given)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} for {describe(tags)} is {given!r:.80}. Pass {wanted}.")
    if number not in _INT64:
        raise ValueError(f"{name} for {describe(tags)} is {number}. Pass one that fits in int64.")
    return number


def _period(name: str, given: Any, tags: Sequence[str]) -> int | ArrayLike:
    if given is None:
        return 0
    if _arrays.is_array(given) and not _arrays.is_tracer(given) and given.dtype.kind in "iu":
        given = np.asarray(given)
    period = _integer(name, given, tags, "a positive integer, or None for never")
    if isinstance(period, int) and period < 1:
        raise ValueError(f"{name} for {describe(tags)} is {period}. Pass 1 or more, or None.")
    return period


def _flag(name: str, given: Any, tags: Sequence[str], wanted: str) -> bool | ArrayLike:
    if type(given) is bool:
        return given
    if not _arrays.is_array(given):
        _check_scalar(name, np.asarray(given), "biu", tags, wanted)
        return bool(given)
    _check_scalar(name, given, "biu", tags, wanted)
    return given if given.dtype == bool else given.astype(bool)


def _keep(given: Any, tags: Sequence[str]) -> bool | ArrayLike:
    """Take nothing but a bool, since a loss that is passed by mistake would always be true."""
    if given is None or type(given) is bool:
        return bool(given)
    wanted = "one bool, as in keep=~jnp.isfinite(loss) or keep=(losses > 10).any()"
    if not (_arrays.is_array(given) or isinstance(given, np.ndarray | np.generic)):
        raise TypeError(f"`keep` for {describe(tags)} is {given!r:.80}. Pass {wanted}.")
    _check_scalar("`keep`", given, "b", tags, wanted)
    return given if _arrays.is_array(given) else bool(given)


def _check_scalar(
    name: str, array: ArrayLike, kinds: str, tags: Sequence[str], wanted: str
) -> None:
    if array.shape or getattr(array.dtype, "kind", "V") not in kinds:
        raise TypeError(
            f"{name} for {describe(tags)} has dtype {array.dtype} and shape {array.shape}. "
            f"Pass {wanted}."
        )


def _call_site(tags: tuple[str, ...]) -> CallSite:
    """Return the innermost line outside this package, which is the one that is writing."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("summarystore."):
        frame = frame.f_back
    return CallSite(file=frame.f_code.co_filename, line=frame.f_lineno, tags=tags)
