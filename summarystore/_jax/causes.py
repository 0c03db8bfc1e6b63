"""Runs a jaxpr one operation at a time, and follows each NaN and Inf back to where it was made.

`explain` is built on this. Every element that is not finite carries a label, which is the number of
its `Cause`. An operation hands the labels of its operands on to the elements that they reach, and
is itself the cause of any others. A finite element has no label, so a NaN that `where` drops, or
the -inf of a mask that `exp` turns to zero, is forgotten there.

There is no rule for each primitive. To learn which elements of a result depend on some elements of
the operands, the operation is run once more, on harmless numbers with NaN in just those places.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from summarystore._jax import jaxprs
from summarystore._jax.sites import Site

_ENTERED = ("jit", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call")
_FINITE = -1  # The label of a finite element.
_HARMLESS = 0.5  # Sums, roots, logarithms and powers of it are finite, and keep a NaN beside it.


@dataclasses.dataclass(kw_only=True, eq=False)
class Cause:
    """Some NaNs or Infs that one operation made, or that an argument or a constant held.

    Attributes:
        number: Its place in execution order, which is also its label.
        site: Where it happened. An argument has an empty one.
        array: The array that holds them.
        elements: Their flat indices in that array.
        eqn: The operation, or None for an argument or a constant.
        operands: What the operation was given.
        argument: The name of the argument, if it is one.
        infinity: Where the Inf came from, if the operation made these NaNs out of an Inf.
        next_use: Where they were first used outside the forward pass of the call that made them.
    """

    number: int
    site: Site
    array: np.ndarray
    elements: np.ndarray
    eqn: JaxprEqn | None = None
    operands: Sequence[Any] = ()
    argument: str | None = None
    infinity: "Cause | None" = None
    next_use: Site | None = None

    @property
    def is_deliberate(self) -> bool:
        """Whether it is an Inf that the program meant to have, as a mask or a bound does."""
        value = self.array.flat[self.elements[0]]
        return self.eqn is None and bool(value == -np.inf if self.argument else np.isinf(value))

    @property
    def first(self) -> "Cause":
        """The cause to blame, which for a NaN is the overflow that led to it, if there was one."""
        return self if self.infinity is None or self.infinity.is_deliberate else self.infinity


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Labelled:
    """An array, and a label for each of its elements unless all are finite."""

    array: Any
    labels: np.ndarray | None = None

    def all_labels(self) -> np.ndarray:
        return np.full(np.shape(self.array), _FINITE) if self.labels is None else self.labels


def find_cause(jaxpr: Any, arguments: Sequence[tuple[str, Any]]) -> tuple[Cause, int] | None:
    """Return what made the result of a jaxpr non-finite, or None if the result is finite.

    The second value is the flat index of an element of `cause.first` that reaches the result.
    """
    cause = _Run().cause_of_result(jaxpr, arguments)
    if cause is None:
        return None
    # The operation may also have made NaNs that were dropped later, as in padding. So search for
    # the fewest leading elements that reach the result. Mostly the first does, at the first try.
    first = cause.first
    too_few, enough, count = 0, len(first.elements), 1
    while enough - too_few > 1:
        again = _Run(split=(first.number, count)).cause_of_result(jaxpr, arguments)
        if again is not None and again.first.number == first.number:
            enough = count
        else:
            too_few = count
        count = (too_few + enough) // 2
    return cause, int(first.elements[enough - 1])


class _Run:
    """One evaluation of a jaxpr.

    Args:
        split: The number of a cause, and how many of its elements to keep. The rest of them
            become a cause of their own.
    """

    def __init__(self, split: tuple[int, int] = (-1, 0)) -> None:
        self._split = split
        self._causes: list[Cause] = []
        self._has_run_backward = False

    def cause_of_result(self, jaxpr: Any, arguments: Sequence[tuple[str, Any]]) -> Cause | None:
        given = [self._given(array, Site(), argument=name) for name, array in arguments]
        reaching = self._causes_in(self._evaluate(jaxpr, given, Site()))
        return min(
            reaching,
            key=lambda cause: (cause.is_deliberate, cause.first.number, not cause.infinity),
            default=None,
        )

    def _evaluate(self, jaxpr: Any, operands: Sequence[_Labelled], outer: Site) -> list[_Labelled]:
        body = jaxprs.opened(jaxpr)
        constants = dict(zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True))
        values = dict(zip(body.invars, operands, strict=True))

        def read(atom: Any, site: Site) -> _Labelled:
            if isinstance(atom, Literal):
                return self._given(atom.val, site)
            if atom in constants:
                values[atom] = self._given(constants.pop(atom), site)
            return values[atom]

        last_use = {x: eqn for eqn in body.eqns for x in eqn.invars if isinstance(x, Var)}
        kept = {x for x in body.outvars if isinstance(x, Var)}
        for eqn in body.eqns:
            if not eqn.outvars:
                continue  # It is a write or a print, and must not happen again.
            site = outer.of(eqn, follows_gradient=self._has_run_backward)
            self._has_run_backward |= site.is_backward
            results = self._apply(eqn, [read(atom, site) for atom in eqn.invars], site)
            values.update(zip(eqn.outvars, results, strict=True))
            for x in eqn.invars:
                if isinstance(x, Var) and last_use[x] is eqn and x not in kept:
                    values.pop(x, None)
        return [read(atom, outer) for atom in body.outvars]

    def _apply(self, eqn: JaxprEqn, operands: list[_Labelled], site: Site) -> list[_Labelled]:
        name, _ = jaxprs.name_and_params(eqn)
        if name in _ENTERED:
            return self._evaluate(next(jaxprs.within(eqn.params)), operands, site)
        if name == "cond":
            branch = eqn.params["branches"][int(operands[0].array)]
            return self._evaluate(branch, operands[1:], site)
        if name == "scan" and eqn.params["length"]:
            return self._scan(eqn.params, operands, site)
        if name == "while":
            return self._while(eqn.params, operands, site)
        return self._operation(jaxprs.without_writes(eqn), operands, site)

    def _scan(self, params: Any, operands: list[_Labelled], site: Site) -> list[_Labelled]:
        constant, carried = jaxprs.scan_counts(params)
        carry, xs = operands[constant : constant + carried], operands[constant + carried :]
        direction = -1 if params["reverse"] else 1
        ys = []
        for i in range(params["length"])[::direction]:
            given = [*operands[:constant], *carry, *(_row(x, i) for x in xs)]
            results = self._evaluate(params["jaxpr"], given, site.in_iteration(i))
            carry = results[:carried]
            ys.append(results[carried:])
        return [*carry, *map(_stacked, zip(*ys[::direction], strict=True))]

    def _while(self, params: Any, operands: list[_Labelled], site: Site) -> list[_Labelled]:
        start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = operands[end:]
        for i in itertools.count():
            inner = site.in_iteration(i)
            (test,) = self._evaluate(params["cond_jaxpr"], [*operands[:start], *carry], inner)
            going = np.asarray(test.array)
            if not going.any():
                break
            results = self._evaluate(params["body_jaxpr"], [*operands[start:end], *carry], inner)
            carry = [_in_lanes(going, new, old) for new, old in zip(results, carry, strict=True)]
        return carry

    def _operation(self, eqn: JaxprEqn, operands: list[_Labelled], site: Site) -> list[_Labelled]:
        """Run one operation, and label what is not finite in its results."""
        for first in (cause.first for cause in self._causes_in(operands)):
            if first.next_use is None and (site.is_backward or site.line != first.site.line):
                first.next_use = site
        results = _execute(eqn, [x.array for x in operands])
        return [self._labelled(eqn, operands, site, i, x) for i, x in enumerate(results)]

    def _labelled(
        self, eqn: JaxprEqn, operands: list[_Labelled], site: Site, which: int, result: Any
    ) -> _Labelled:
        array = _if_nonfinite(result)
        if array is None:
            return _Labelled(array=result)
        labels = np.full(array.shape, _FINITE, np.int32)
        unexplained = ~np.isfinite(array)
        made = {"site": site, "array": array, "eqn": eqn, "operands": [x.array for x in operands]}
        suspects = list(self._suspects(operands))
        for cause, is_nan, places in suspects:
            if not unexplained.any():
                break
            reached = unexplained & _reached(eqn, operands, places, which)
            np.copyto(labels, cause.number, where=reached)
            if not is_nan:
                self._add(labels, reached & np.isnan(array), infinity=cause, **made)
            unexplained &= ~reached
        if suspects and unexplained.any():
            # A sort puts an Inf elsewhere than the NaN that stood in for it. What turns finite
            # when the operands do was only handed on.
            finite = _execute(eqn, [_made_finite(x) for x in operands])[which]
            handed_on = unexplained & np.isfinite(np.asarray(finite))
            np.copyto(labels, suspects[0][0].number, where=handed_on)
            unexplained &= ~handed_on
        for kind in _kinds(array):
            self._add(labels, unexplained & kind, **made)
        return _Labelled(array=result, labels=labels)

    def _suspects(
        self, operands: list[_Labelled]
    ) -> Iterator[tuple[Cause, bool, list[np.ndarray | None]]]:
        """Yield each cause among the operands, whether these are NaNs, and where they are.

        The likeliest cause comes first: NaNs, then +Inf, then -Inf, then what was deliberate.
        """
        kinds = [None if x.labels is None else _kinds(np.asarray(x.array)) for x in operands]
        causes = sorted(self._causes_in(operands), key=lambda cause: cause.first.number)
        for deliberate, kind, cause in itertools.product((False, True), range(3), causes):
            if cause.is_deliberate == deliberate:
                places = [
                    None if masks is None else masks[kind] & (x.labels == cause.number)
                    for x, masks in zip(operands, kinds, strict=True)
                ]
                if any(place is not None and place.any() for place in places):
                    yield cause, kind == 0, places

    def _causes_in(self, values: Sequence[_Labelled]) -> list[Cause]:
        found = {n for x in values if x.labels is not None for n in np.unique(x.labels).tolist()}
        return [self._causes[number] for number in sorted(found - {_FINITE})]

    def _given(self, value: Any, site: Site, argument: str | None = None) -> _Labelled:
        """Label an argument or a constant."""
        array = _if_nonfinite(value)
        if array is None:
            return _Labelled(array=value)
        labels = np.full(array.shape, _FINITE, np.int32)
        for kind in _kinds(array):
            self._add(labels, kind, site=site, array=array, argument=argument)
        return _Labelled(array=value, labels=labels)

    def _add(self, labels: np.ndarray, where: np.ndarray, **fields: Any) -> None:
        """Record a new cause for the elements in `where`, if there are any, and label them."""
        elements = np.flatnonzero(where)
        number, count = self._split
        for part in np.split(elements, [count] if number == len(self._causes) else []):
            if len(part):
                labels.flat[part] = len(self._causes)
                self._causes.append(Cause(number=len(self._causes), elements=part, **fields))


def _execute(eqn: JaxprEqn, arrays: Sequence[Any]) -> list[Any]:
    with eqn.ctx.manager:
        return jaxprs.rebind(eqn, *arrays)


def _reached(
    eqn: JaxprEqn, operands: list[_Labelled], places: list[np.ndarray | None], which: int
) -> np.ndarray:
    """Return the elements of a result that depend on those places in the operands."""
    if jaxprs.is_call(eqn):
        return np.array(True)  # It might never end on made-up numbers, or do something twice.
    probes = []
    for x, place in zip(operands, places, strict=True):
        marks = np.zeros(np.shape(x.array), bool) if place is None else place
        is_float = _is_float(x.array)
        probes.append(_like(x.array, np.where(marks, np.nan, _HARMLESS)) if is_float else x.array)
    return np.isnan(np.asarray(_execute(eqn, probes)[which]))


def _made_finite(x: _Labelled) -> Any:
    if x.labels is None:
        return x.array
    return _like(x.array, np.where(x.labels == _FINITE, np.asarray(x.array), _HARMLESS))


def _like(original: Any, values: np.ndarray) -> Any:
    """Return the values with the type of `original`, and spread over the same devices."""
    values = values.astype(jax.typeof(original).dtype)
    is_spread = isinstance(original, jax.Array) and len(original.devices()) > 1
    return jax.device_put(values, original.sharding) if is_spread else values


def _is_float(value: Any) -> bool:
    aval = jax.typeof(value)
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)


def _if_nonfinite(value: Any) -> np.ndarray | None:
    """Return the value as a numpy array if it holds a NaN or an Inf."""
    if not _is_float(value):
        return None
    array = np.asarray(value)
    return None if np.isfinite(array).all() else array


def _kinds(array: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return where the array is NaN, +Inf and -Inf."""
    nan, negative = np.isnan(array), array == -np.inf
    return nan, ~(np.isfinite(array) | nan | negative), negative


def _row(x: _Labelled, i: int) -> _Labelled:
    array = lax.dynamic_index_in_dim(x.array, i, keepdims=False)
    return _Labelled(array=array, labels=None if x.labels is None else x.labels[i, ...])


def _stacked(rows: Sequence[_Labelled]) -> _Labelled:
    is_finite = all(row.labels is None for row in rows)
    labels = None if is_finite else np.stack([row.all_labels() for row in rows])
    return _Labelled(array=jnp.stack([row.array for row in rows]), labels=labels)


def _in_lanes(going: np.ndarray, new: _Labelled, old: _Labelled) -> _Labelled:
    """Return `new`, but `old` in the lanes of a `vmap` whose loop has already ended."""
    if going.all():
        return new
    lanes = going.reshape(going.shape + (1,) * (np.ndim(new.array) - going.ndim))
    labels = np.where(lanes, new.all_labels(), old.all_labels())
    array = jnp.where(lanes, new.array, old.array)
    return _Labelled(array=array, labels=None if (labels == _FINITE).all() else labels)
