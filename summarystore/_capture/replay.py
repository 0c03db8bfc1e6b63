"""Traces a function with marks, and evaluates it again with the chosen ones recorded."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax import lax

from summarystore._capture import marks
from summarystore._capture.choice import Choice
from summarystore._capture.marks import Mark
from summarystore._capture.tapping import Recorder, marker
from summarystore._errors import warn
from summarystore._jax import jaxprs

# Axis names are part of the key under which jit, scan and remat keep a function's trace. So a trace
# from before the capture, which has no marks, is not used in it, nor one from it afterwards.
_CACHE_KEY = [("summarystore_capture", 1)]


def trace(function: Callable[[], Any]) -> Callable[[Recorder, Choice], Any]:
    """What computes `function()`, with a recorder applied to the marks that are chosen."""
    token = marker.set(marks.mark)
    try:
        jaxpr, rebuild = jaxprs.trace(function, axis_env=_CACHE_KEY)
    finally:
        marker.reset(token)

    def evaluate(record: Recorder, choice: Choice) -> Any:
        finder = _Finder()
        found = finder.within(jaxpr)
        paths = choice.paths(dict.fromkeys(mark.path for mark in found))
        chosen = {m for m in found if m.path in paths and (choice.grad or not m.is_gradient)}
        return rebuild(_Replay(record, chosen, finder).function(jaxpr)())

    return evaluate


class _Finder:
    """Finds marks, in order of execution, looking at a jaxpr once however often it is called."""

    def __init__(self) -> None:
        self._found: dict[Any, dict[Mark, None]] = {}

    def within(self, jaxpr: Any) -> dict[Mark, None]:
        jaxpr = jaxprs.opened(jaxpr)
        if jaxpr not in self._found:
            self._found[jaxpr] = dict.fromkeys(m for eqn in jaxpr.eqns for m in self.of(eqn))
        return self._found[jaxpr]

    def of(self, eqn: Any) -> Iterator[Mark]:
        if eqn.primitive is marks.mark_p:
            yield eqn.params["mark"]
        for jaxpr in jaxprs.within(eqn.params):
            yield from self.within(jaxpr)


class _Replay:
    def __init__(self, record: Recorder, chosen: set[Mark], finder: _Finder) -> None:
        self._record, self._chosen, self._finder = record, chosen, finder

    def function(self, jaxpr: Any) -> jaxprs.Function:
        """`jaxpr` as a function of its arguments."""
        return jaxprs.function(jaxpr, self._replacement)

    def _replacement(self, eqn: Any) -> jaxprs.Function | None:
        chosen = self._chosen.intersection(self._finder.of(eqn))
        if eqn.params.get("differentiated"):  # Remat computes the values for the second time here.
            chosen = {mark for mark in chosen if mark.is_gradient}
        inner = _Replay(self._record, chosen, self._finder).function
        if eqn.primitive is marks.mark_p:
            if chosen:
                return functools.partial(eqn.params["mark"].record, self._record)
            return lambda *operands: list(operands)
        if not chosen:
            return None
        if rule := _RULES.get(eqn.primitive.name):
            return functools.partial(rule, inner, eqn.params)
        if "call_jaxpr" in eqn.params:
            return functools.partial(_beside, inner(eqn.params["call_jaxpr"]), eqn)
        lost = sorted({mark.path for mark in chosen})
        warn(
            f"capture cannot record {', '.join(lost)} inside {eqn.primitive.name}. Capture "
            "within that function, or leave these out with exclude=."
        )
        return None


_Function = Callable[[Any], jaxprs.Function]


def _beside(body: jaxprs.Function, eqn: Any, *operands: Any) -> list[Any]:
    """Leaves a function with its own derivative as it is, and records from a copy of its body.

    The compiler computes only once what the two have in common.
    """
    body(*map(lax.stop_gradient, operands))
    return jaxprs.rebind(eqn, *operands)


def _jit(function: _Function, params: Mapping[str, Any], *operands: Any) -> list[Any]:
    return jaxprs.inline_jit(function(params["jaxpr"]), params, operands)


def _remat(function: _Function, params: Mapping[str, Any], *operands: Any) -> list[Any]:
    if params["differentiated"] and params["prevent_cse"]:  # As jax lowers it.
        operands = lax.optimization_barrier(operands)
    options = {"policy": params["policy"], "prevent_cse": params["prevent_cse"]}
    return jax.checkpoint(function(params["jaxpr"]), **options)(*operands)


def _scan(function: _Function, params: Mapping[str, Any], *operands: Any) -> list[Any]:
    return jaxprs.scan(function(params["jaxpr"]), params, operands)


def _while(function: _Function, params: Mapping[str, Any], *operands: Any) -> list[Any]:
    test, body = function(params["cond_jaxpr"]), function(params["body_jaxpr"])
    first = params["cond_nconsts"]
    last = first + params["body_nconsts"]
    return lax.while_loop(
        lambda carry: test(*operands[:first], *carry)[0],
        lambda carry: list(body(*operands[first:last], *carry)),
        list(operands[last:]),
    )


def _cond(function: _Function, params: Mapping[str, Any], index: Any, *operands: Any) -> list[Any]:
    return lax.switch(index, [function(branch) for branch in params["branches"]], *operands)


def _shard_map(function: _Function, params: Mapping[str, Any], *operands: Any) -> list[Any]:
    body = function(params["jaxpr"])
    mapped = jaxprs.shard_map(lambda *shards: tuple(body(*shards)), params, params["out_specs"])
    return list(mapped(*operands))


_RULES: dict[str, Callable[..., list[Any]]] = {
    "cond": _cond,
    "jit": _jit,
    "remat2": _remat,
    "scan": _scan,
    "shard_map": _shard_map,
    "while": _while,
}
