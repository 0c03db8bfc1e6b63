"""Finds the writes in a jaxpr, and follows the step of each back to where it comes from.

`jit` and `rewrite` ask three things of a step:

- Is it an argument of the function, unchanged? Then the host knows it, and can choose a program
  without the writes that are not due. A variable that is an argument has that as its *origin*.
- Which arguments is it computed from? JAX narrows those to 32 bits, so `jit` checks that they fit.
- Does it change within a loop? Then that is the loop of steps, and not a loop over layers.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from summarystore._jax import jaxprs
from summarystore._jax.detached import DetachedSpec
from summarystore._jax.primitive import write_p

Origins = Mapping[Var, Hashable]
"""For some variables of a jaxpr, the argument of the outermost function that each one is."""

Inner = tuple[Any, Origins]
"""A jaxpr inside an equation, and the origins of its variables."""

_Sources = frozenset[Hashable]
"""The labels of the inputs that a variable is computed from."""

_MAX_STACKED_STEPS = 100
_CALLS = ("jit", "remat2", "custom_jvp_call", "custom_vjp_call", "closed_call", "eval_jaxpr")


def has_writes(eqn: JaxprEqn) -> bool:
    """Return whether there is a write in an equation's jaxprs, at any depth."""
    return write_p in jaxprs.primitives_in(eqn.params)


def specs_in(eqn: JaxprEqn) -> Iterator[DetachedSpec]:
    """Yield the writes in an equation, at any depth."""
    if eqn.primitive is write_p:
        yield eqn.params["spec"]
    for jaxpr in jaxprs.within(eqn.params) if has_writes(eqn) else ():
        for inner in jaxprs.opened(jaxpr).eqns:
            yield from specs_in(inner)


def can_output(eqn: JaxprEqn) -> bool:
    """Return whether the writes in an equation leave as outputs, and not by callback.

    Outputs reach the host when the program ends, and take memory until then. That is too late and
    too much for a scan that holds a whole training run.
    """
    name, params = jaxprs.name_and_params(eqn)
    if name == "scan":
        return not is_loop_of_steps(eqn) or _step_count(eqn) <= _MAX_STACKED_STEPS
    is_cond = name == "cond" and not params.get("branches_platforms")
    return is_cond or name in ("shard_map", *_CALLS)


# Steps that are arguments.


def origins_in(
    jaxpr: Any, arguments: Sequence[Hashable], constants: Sequence[Hashable] = ()
) -> Origins:
    """Return the origins in a jaxpr, given those of its first arguments and constants, or None."""
    jaxpr = jaxprs.opened(jaxpr)
    pairs = [
        *zip(jaxpr.invars, arguments, strict=False),
        *zip(jaxpr.constvars, constants, strict=False),
    ]
    origins = {variable: origin for variable, origin in pairs if origin is not None}
    for eqn in jaxpr.eqns if origins else ():
        if _is_copy(eqn) and (origin := _operand_origins(eqn, origins)[0]) is not None:
            origins[eqn.outvars[0]] = origin
    return origins


def inner_jaxprs(eqn: JaxprEqn, origins: Origins) -> list[Inner]:
    given = _operand_origins(eqn, origins)
    if eqn.primitive.name == "cond":
        given = given[1:]  # The first operand picks the branch.
    elif eqn.primitive.name == "scan":
        given = given[: jaxprs.scan_counts(eqn.params)[0]]  # The others change in the loop.
    return [(jaxpr, origins_in(jaxpr, given)) for jaxpr in jaxprs.within(eqn.params)]


def control_origins(eqn: JaxprEqn, origins: Origins) -> dict[str, Hashable]:
    """Return which arguments a write's step and writer are, if they are any."""
    pairs = zip(eqn.params["spec"].traced, _operand_origins(eqn, origins), strict=False)
    return {name: x for name, x in pairs if x is not None and name in ("step", "writer")}


def output_writes(
    jaxpr: Any, origins: Origins
) -> Iterator[tuple[DetachedSpec, dict[str, Hashable]]]:
    """Yield each write that leaves as an output, with its `control_origins`."""
    for eqn in jaxprs.opened(jaxpr).eqns:
        if eqn.primitive is write_p:
            yield eqn.params["spec"], control_origins(eqn, origins)
        elif has_writes(eqn) and can_output(eqn):
            for inner, inner_origins in inner_jaxprs(eqn, origins):
                yield from output_writes(inner, inner_origins)


def _operand_origins(eqn: JaxprEqn, origins: Origins) -> list[Hashable]:
    return [origins.get(atom) if isinstance(atom, Var) else None for atom in eqn.invars]


def _is_copy(eqn: Any) -> bool:
    """Return whether an equation passes on an integer, changing only its weak type or mesh axes."""
    if eqn.primitive.name not in ("convert_element_type", "copy", "pvary") or len(eqn.invars) > 1:
        return False
    given, result = eqn.invars[0].aval, eqn.outvars[0].aval
    return not given.shape and given.dtype == result.dtype and given.dtype.kind in "iu"


# Steps that are computed.


def step_sources(
    jaxpr: Any, given: Mapping[Var, _Sources]
) -> Iterator[tuple[DetachedSpec, _Sources]]:
    """Yield each write whose step may be computed from the given variables, with their labels.

    Each result of an equation counts as computed from all of its operands.
    """
    sources = dict(given)
    for eqn in jaxprs.opened(jaxpr).eqns:
        operands = [sources.get(x) if isinstance(x, Var) else None for x in eqn.invars]
        if not any(operands):
            continue
        sources |= dict.fromkeys(eqn.outvars, frozenset().union(*filter(None, operands)))
        if eqn.primitive is write_p:
            spec = eqn.params["spec"]
            if found := spec.split(operands)[0].get("step"):
                yield spec, found
        for inner in map(jaxprs.opened, jaxprs.within(eqn.params)) if has_writes(eqn) else ():
            # A body takes the equation's last operands. A cond has its index before those.
            pairs = zip(reversed(inner.invars), reversed(operands), strict=False)
            yield from step_sources(inner, {variable: x for variable, x in pairs if x})


def is_loop_of_steps(eqn: JaxprEqn) -> bool:
    """Return whether an equation is a loop in which the step of some write may change."""
    if eqn.primitive.name == "scan":
        body, constants = eqn.params["jaxpr"], jaxprs.scan_counts(eqn.params)[0]
    elif eqn.primitive.name == "while":
        body, constants = eqn.params["body_jaxpr"], eqn.params["body_nconsts"]
    else:
        return False
    changing = dict.fromkeys(jaxprs.opened(body).invars[constants:], frozenset(["loop"]))
    return any(step_sources(body, changing))


def _step_count(eqn: JaxprEqn) -> int:
    """Return how many steps the scans in an equation go through, as epochs of batches do."""
    if not has_writes(eqn):
        return 1
    inside = [inner for body in jaxprs.within(eqn.params) for inner in jaxprs.opened(body).eqns]
    own = eqn.params.get("length", 1) if is_loop_of_steps(eqn) else 1
    return int(own * max(map(_step_count, inside), default=1))
