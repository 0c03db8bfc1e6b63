"""Keeps writes true where JAX rewrites a `cond` or a loop as if it had no side effects.

JAX does so in two places, and tells the primitives inside nothing of it:

- Under `vmap`, a `cond` whose predicate is mapped runs every branch for all lanes, and a
  `while_loop` goes on running the lanes that have finished. A write there would store what did not
  happen. So it is given the predicate as its `when`.
- Under `grad`, whatever is the same in each iteration of a `scan` is moved out of the loop. Such a
  write would be stored once. So it is given an *anchor*: a flag that JAX believes to be computed
  from the carry. The same pass drops a `cond` whose results are unused, with the writes in it.

Importing this module wraps JAX's rules for those cases. A wrapper changes only a body that has one
of our primitives in it, and then hands it to JAX's own rule.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.core.primitives import cond_p, scan_p, while_p
from jax.interpreters import ad, batching, mlir, partial_eval

from summarystore._jax import compat, jaxprs

_Rules = dict[Primitive, Callable[..., list[Any]]]
"""For a primitive, what to run in its place. That takes the equation, a flag and the operands."""

in_mapped_branch: _Rules = {}
"""The flag says whether a lane really gets to the equation."""

in_differentiated_scan: _Rules = {}
"""The flag is the anchor. An equation that takes it as an operand stays in the loop."""

_DROPPED_IF_UNUSED = ("cond", "remat2", "shard_map")

_anchored: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _has_any(rules: _Rules, params: Any) -> bool:
    return not jaxprs.primitives_in(params).isdisjoint(rules)


def _with_flag(rules: _Rules, flag: jax.Array, jaxpr: Any) -> jaxprs.Function:
    """Return a jaxpr as a function in which the rules get the flag, at any depth."""

    def replacement(eqn: JaxprEqn) -> jaxprs.Function | None:
        if eqn.primitive in rules:
            return functools.partial(rules[eqn.primitive], eqn, flag)
        if not _has_any(rules, eqn.params):
            return None
        if rules is in_differentiated_scan and eqn.primitive.name in _DROPPED_IF_UNUSED:
            return functools.partial(_with_used_result, eqn, flag)
        function = jaxprs.with_bodies(eqn, functools.partial(_with_flag, rules, flag))
        if function is None and rules is in_mapped_branch:
            _refuse_writes(eqn, eqn.primitive.name)
        return function

    return jaxprs.function(jaxpr, replacement)


def _refuse_writes(eqn: JaxprEqn, inside: str) -> None:
    """Raise for a write that the predicate cannot reach, unless it has a `when` of its own."""
    if (
        eqn.effects
        and eqn.primitive in in_mapped_branch
        and "when" not in eqn.params["spec"].traced
    ):
        site = eqn.params["spec"].call_site
        raise ValueError(
            f"The write of {site.tags[0]!r} at {site.file}:{site.line} is inside {inside}, in a "
            "cond or while_loop whose predicate vmap has mapped. It would also store the lanes "
            f"that do not get there. Write outside the {inside}, or pass the predicate as `when`."
        )
    for jaxpr in jaxprs.within(eqn.params):
        for inner in jaxprs.opened(jaxpr).eqns:
            _refuse_writes(inner, inside)


def _batch_cond(
    rule: Callable[..., Any],
    axis: Any,
    operands: Sequence[Any],
    dims: Sequence[int | None],
    **params: Any,
) -> Any:
    if dims[0] is None or not _has_any(in_mapped_branch, params):
        return rule(axis, operands, dims, **params)

    def given_index(number: int, branch: Any) -> Any:
        def run(index: jax.Array, *arrays: Any) -> list[Any]:
            return _with_flag(in_mapped_branch, index == number, branch)(*arrays)

        return jax.make_jaxpr(run)(jax.typeof(operands[0]).update(shape=()), *branch.in_avals)

    params["branches"] = tuple(given_index(*each) for each in enumerate(params["branches"]))
    return rule(axis, [operands[0], *operands], [dims[0], *dims], **params)


def _batch_while(
    rule: Callable[..., Any],
    axis: Any,
    operands: Sequence[Any],
    dims: Sequence[int | None],
    **params: Any,
) -> Any:
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    if not (
        _has_any(in_mapped_branch, body)
        # A test that gives an array has been mapped before, and the writes have it already.
        and not test.out_avals[0].shape
        and _maps_test(lambda *arrays: rule(axis, arrays, dims, **params)[0], operands)
    ):
        return rule(axis, operands, dims, **params)
    # The body runs the test again, so it takes the test's constants before its own.
    count, carry_start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def run(*arrays: Any) -> list[Any]:
        (goes_on,) = jaxprs.function(test, lambda _: None)(*arrays[:count], *arrays[carry_start:])
        return _with_flag(in_mapped_branch, goes_on, body)(*arrays[count:])

    params["body_jaxpr"] = jax.make_jaxpr(run)(*test.in_avals[:count], *body.in_avals)
    params["body_nconsts"] = carry_start
    return rule(axis, [*operands[:count], *operands], [*dims[:count], *dims], **params)


def _maps_test(mapped_loop: Callable[..., Any], operands: Sequence[Any]) -> bool:
    """Return whether the lanes of a mapped `while_loop` may finish at different times."""
    eqns = jax.make_jaxpr(mapped_loop)(*operands).eqns
    return any(e.params["cond_jaxpr"].out_avals[0].shape for e in eqns if e.primitive is while_p)


def _differentiate_scan(rule: Callable[..., Any], *args: Any, **params: Any) -> Any:
    return rule(*args, **_with_anchors(params))


def _split_scan_in_remat(rule: Callable[..., Any], *args: Any) -> Any:
    """A remat moves invariants out of all its scans, also of those that have no gradient."""
    *others, eqn = args
    return rule(*others, eqn.replace(params=_with_anchors(eqn.params)))


def _with_anchors(params: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters of a scan, with a body whose writes depend on the iteration."""
    body, first_changing = params["jaxpr"], jaxprs.scan_counts(params)[0]
    if not _has_any(in_differentiated_scan, body) or first_changing == len(body.in_avals):
        return params

    def run(*arrays: Any) -> list[Any]:
        anchor = _tie_p.bind(jnp.asarray(True), arrays[first_changing])
        return _with_flag(in_differentiated_scan, anchor, body)(*arrays)

    if body not in _anchored:  # JAX's own caches go by the jaxpr's identity.
        _anchored[body] = jax.make_jaxpr(run)(*body.in_avals)
    return params | {"jaxpr": _anchored[body]}


def _with_used_result(eqn: JaxprEqn, anchor: jax.Array, *operands: Any) -> list[Any]:
    """Run an equation with a further result, which depends on the anchor and is used."""

    def body_of(jaxpr: Any) -> jaxprs.Function:
        body = _with_flag(in_differentiated_scan, anchor, jaxpr)
        return lambda *arrays: [*body(*arrays), _tie_p.bind(jnp.asarray(True), anchor)]

    if "out_specs" in eqn.params:
        eqn = eqn.replace(params={**eqn.params, "out_specs": (*eqn.params["out_specs"], jax.P())})
    function = jaxprs.with_bodies(eqn, body_of)
    assert function is not None
    *results, further = function(*operands)
    use_p.bind(further)
    return results


# This gives its first operand, which is a flag, and only pretends to depend on its second.
_tie_p = Primitive("summarystore_tie")
_tie_p.def_impl(lambda x, _: x)
_tie_p.def_abstract_eval(lambda x, _: x)
ad.defjvp(_tie_p, None, None)
batching.primitive_batchers[_tie_p] = lambda operands, dims: (_tie_p.bind(*operands), dims[0])
mlir.register_lowering(_tie_p, lambda _, x, __: [x])


# This does nothing, but has an effect, so JAX keeps whatever computes its operand.
use_p = Primitive("summarystore_use")
use_p.multiple_results = True
use_p.def_impl(lambda _: [])
use_p.def_effectful_abstract_eval(lambda _: ([], {compat.effect(False)}))
ad.primitive_jvps[use_p] = lambda primals, _: (use_p.bind(*primals), [])
batching.primitive_batchers[use_p] = lambda operands, _: (use_p.bind(*operands), [])
mlir.register_lowering(use_p, lambda *_: [])


def _wrap(table: Any, primitive: Primitive, wrapper: Callable[..., Any]) -> None:
    table[primitive] = functools.partial(wrapper, table[primitive])


_wrap(batching.fancy_primitive_batchers, cond_p, _batch_cond)
_wrap(batching.fancy_primitive_batchers, while_p, _batch_while)
_wrap(ad.primitive_jvps, scan_p, _differentiate_scan)
_wrap(partial_eval.partial_eval_jaxpr_custom_rules, scan_p, _split_scan_in_remat)
if compat.internals:
    _wrap(compat.internals.linearizations, scan_p, _differentiate_scan)
