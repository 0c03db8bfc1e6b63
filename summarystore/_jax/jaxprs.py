"""Evaluates a jaxpr again, with Python in place of some of its equations.

`summarystore.jit` turns writes into outputs in this way, and `Writer.capture` turns marks into
writes. The parameters of JAX's own primitives change between versions, so only this module reads
those that do.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive

Function = Callable[..., list[Any]]
"""A function that takes arrays as its arguments, and returns a list of arrays."""

BodyOf = Callable[[Any], Function]
"""Takes a jaxpr inside an equation, and returns the function to run in its place."""

_primitives: weakref.WeakKeyDictionary[Any, frozenset[Primitive]] = weakref.WeakKeyDictionary()


def trace(function: Callable[[], Any], **options: Any) -> tuple[Any, Callable[[list[Any]], Any]]:
    """Return the jaxpr of `function`, and a function that builds its result from the outputs.

    Leaves of the result that are not traced, such as strings, come back as they are.
    """
    result: list[Any] = []

    def traced() -> list[Any]:
        leaves, tree = jax.tree.flatten(function())
        is_traced = [isinstance(leaf, jax.core.Tracer) for leaf in leaves]
        pairs = list(zip(leaves, is_traced, strict=True))
        result[:] = tree, [None if skip else leaf for leaf, skip in pairs]
        return [leaf for leaf, keep in pairs if keep]

    def rebuild(outputs: list[Any]) -> Any:
        remaining = iter(outputs)
        return result[0].unflatten([next(remaining) if x is None else x for x in result[1]])

    return jax.make_jaxpr(traced, **options)(), rebuild


def with_nnx_state(
    run: Callable[[Callable[[], Any]], Any], function: Callable[[Any], Any], arguments: Any
) -> Any:
    """Return `run(lambda: function(arguments))`, where `run` traces and `function` may mutate.

    flax nnx lets an object change only within the trace that made it. So `function` gets copies of
    the nnx objects among the arguments, and their changes are applied to the originals afterwards.
    """
    nnx: Any = sys.modules.get("flax.nnx")
    stateful = (nnx.Pytree, nnx.Variable) if nnx else ()
    leaves, tree = jax.tree.flatten(arguments, lambda node: isinstance(node, stateful))
    originals = tuple(leaf for leaf in leaves if isinstance(leaf, stateful))
    if not originals:
        return run(lambda: function(arguments))

    def objects(tree: Any) -> list[Any]:
        return [node for _, node in nnx.iter_graph(tree) if isinstance(node, nnx.Pytree)]

    def on_copies() -> tuple[Any, Any, Any]:
        copies = nnx.clone(originals)
        snapshots = [(node, dict(vars(node))) for node in objects(copies)]
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(copies))}
        remaining = iter(copies)
        swapped = [next(remaining) if isinstance(leaf, stateful) else leaf for leaf in leaves]
        result = function(jax.tree.unflatten(tree, swapped))
        changes = [
            (path, x)
            for path, x in nnx.to_flat_state(nnx.state(copies))
            if list(map(id, jax.tree.leaves(x))) != list(map(id, before.get(path, ())))
        ]
        # Attributes that are no Variables, such as the flag that `eval()` sets, or an array.
        assigned = [
            {name: x for name, x in vars(node).items() if _is_assigned(x, old.get(name))}
            for node, old in snapshots
        ]
        return result, nnx.from_flat_state(changes), assigned

    result, changes, assigned = run(on_copies)
    for node, attributes in zip(objects(originals), assigned, strict=True):
        for name, value in attributes.items():
            setattr(node, name, value)
    nnx.update(originals, changes)
    return result


def _is_assigned(new: object, old: object) -> bool:
    if isinstance(new, jax.Array):
        return new is not old
    return isinstance(new, int | float | str) and (type(new), new) != (type(old), old)


def opened(jaxpr: Any) -> Any:
    """Return a jaxpr without its constants, whether or not it is closed over them."""
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def within(value: Any) -> Iterator[Any]:
    """Yield the jaxprs among an equation's parameters."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        yield value
    elif isinstance(value, tuple | Mapping):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from within(member)
    elif _is_new_remat(value):
        yield value.jaxpr


def _is_new_remat(value: Any) -> bool:
    """Return whether a parameter is the object that holds a remat under the flag `jax_remat3`."""
    return type(value).__name__ == "RematTraced"


def name_and_params(eqn: Any) -> tuple[str, Mapping[str, Any]]:
    """Return an equation's primitive and parameters, with JAX's two forms of remat made alike."""
    for value in filter(_is_new_remat, eqn.params.values()):
        return "remat2", {"prevent_cse": True, "differentiated": False, **value.params}
    return eqn.primitive.name, eqn.params


def primitives_in(params: Any) -> frozenset[Primitive]:
    """Return the primitives of the jaxprs among an equation's parameters, at any depth."""
    found: frozenset[Primitive] = frozenset()
    for jaxpr in map(opened, within(params)):
        if jaxpr not in _primitives:
            own = frozenset(eqn.primitive for eqn in jaxpr.eqns)
            _primitives[jaxpr] = own.union(*[primitives_in(eqn.params) for eqn in jaxpr.eqns])
        found |= _primitives[jaxpr]
    return found


def is_call(eqn: Any) -> bool:
    """Return whether an equation runs a whole program, as a `shard_map` or a callback does."""
    name = eqn.primitive.name
    if name.startswith(("scatter", "reduce", "select_and_scatter")):
        return False  # Their jaxpr only combines two numbers.
    return bool(eqn.effects) or "callback" in name or any(True for _ in within(eqn.params))


def without_writes(eqn: Any) -> Any:
    """Return an equation without the writes in its jaxprs, or whatever else there has no result."""

    def stripped(value: Any) -> Any:
        if not any(True for _ in within(value)):
            return value
        if _is_new_remat(value):
            raise NotImplementedError(
                "Under jax_remat3, a write cannot be left out of a remat inside a shard_map. Turn "
                "the flag off for this call, or pass a function that does not write."
            )
        if isinstance(value, tuple):
            members = list(map(stripped, value))
            return type(value)(*members) if hasattr(value, "_fields") else tuple(members)
        body = opened(value)
        body = body.replace(eqns=[without_writes(inner) for inner in body.eqns if inner.outvars])
        return body if isinstance(value, Jaxpr) else ClosedJaxpr(body, value.consts)

    if not eqn.effects:
        return eqn
    return eqn.replace(params={name: stripped(value) for name, value in eqn.params.items()})


def function(jaxpr: Any, replace: Callable[[Any], Function | None]) -> Function:
    """Return `jaxpr` as a function. For each equation, `replace` may give one to run instead."""
    eqns = [
        eqn
        if (call := replace(eqn)) is None
        else eqn.replace(primitive=_PythonCall(call), params={})
        for eqn in opened(jaxpr).eqns
    ]
    rewritten = opened(jaxpr).replace(eqns=eqns)
    return functools.partial(jax.core.eval_jaxpr, rewritten, getattr(jaxpr, "consts", ()))


class _PythonCall(Primitive):
    """Runs Python where it stands in a jaxpr, which leaves all other equations to jax itself."""

    multiple_results = True

    def __init__(self, function: Function) -> None:
        super().__init__("summarystore_python")
        self._function = function

    def bind(self, *operands: Any, **params: Any) -> list[Any]:
        return list(self._function(*operands))


def rebind(eqn: Any, *operands: Any) -> list[Any]:
    """Run an equation as it is."""
    params = eqn.primitive.get_bind_params(eqn.params)
    functions, params = params if isinstance(params, tuple) else ((), params)  # Before jax 0.10.
    results = eqn.primitive.bind(*functions, *operands, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def inline_jit(body: Function, params: Mapping[str, Any], operands: Sequence[Any]) -> list[Any]:
    """Run `body` in place of an inner jit, with the shardings that the jit asked for."""
    return _each_placed(
        body(*_each_placed(operands, params["in_shardings"])), params["out_shardings"]
    )


def _each_placed(arrays: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    return [
        placed(x, to) if isinstance(to, jax.sharding.Sharding) else x
        for x, to in zip(arrays, shardings, strict=True)
    ]


def placed(arrays: Any, sharding: Any) -> Any:
    """Move arrays by a program, which works across hosts and under a trace."""
    return jax.jit(_same, out_shardings=sharding)(arrays)


def _same(arrays: Any) -> Any:
    return arrays


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many of the next are carried."""
    if "ft_in" in params:  # From jax 0.11.
        constant, carried, _ = map(len, params["ft_in"].unpack())
        return constant, carried
    return params["num_consts"], params["num_carry"]


def scan(body: Function, params: Mapping[str, Any], operands: Sequence[Any]) -> list[Any]:
    """Run a scan with another body. Any further results of that body are stacked too."""
    constant, carried = scan_counts(params)
    rest = operands[constant:]

    def step(carry: tuple[Any, ...], xs: tuple[Any, ...]) -> tuple[Any, Any]:
        results = body(*operands[:constant], *carry, *xs)
        return tuple(results[:carried]), results[carried:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(step, tuple(rest[:carried]), tuple(rest[carried:]), **options)
    return [*carry, *ys]


def manual_axes(params: Mapping[str, Any]) -> list[Any]:
    """Return the axes that a shard_map makes manual, in the order of its mesh."""
    names = params.get("newly_manual_axes") or params["manual_axes"]  # Before jax 0.10.
    return [name for name in params["mesh"].axis_names if name in names]


def shard_map(body: Callable[..., Any], params: Mapping[str, Any], out_specs: Any) -> Any:
    """Return a shard_map like an equation's, with another body and other results."""
    options = {name: params[name] for name in ("mesh", "in_specs", "check_vma")}
    return jax.shard_map(body, axis_names=set(manual_axes(params)), out_specs=out_specs, **options)


def with_bodies(eqn: Any, body_of: BodyOf) -> Function | None:
    """Return an equation as a function with other bodies, or None for a primitive that we can't.

    It goes through JAX's public function for the primitive. JAX then traces the new bodies, and
    itself takes care of their effects and of any arrays that they close over.
    """
    name, params = name_and_params(eqn)
    return functools.partial(_RULES[name], body_of, params) if name in _RULES else None


def _jit(body_of: BodyOf, params: Mapping[str, Any], *operands: Any) -> list[Any]:
    return inline_jit(body_of(params["jaxpr"]), params, operands)


def _remat(body_of: BodyOf, params: Mapping[str, Any], *operands: Any) -> list[Any]:
    policy, prevent_cse = params["policy"], params["prevent_cse"]
    if params["differentiated"] and prevent_cse:
        # JAX puts this barrier before a recomputation, or XLA would merge it with the forward pass
        # and save no memory. The new checkpoint does not know that it is a recomputation.
        operands = lax.optimization_barrier(operands)
    body = body_of(params["jaxpr"])
    return jax.checkpoint(body, policy=policy, prevent_cse=prevent_cse)(*operands)


def _scan(body_of: BodyOf, params: Mapping[str, Any], *operands: Any) -> list[Any]:
    return scan(body_of(params["jaxpr"]), params, operands)


def _while(body_of: BodyOf, params: Mapping[str, Any], *operands: Any) -> list[Any]:
    test, body = body_of(params["cond_jaxpr"]), body_of(params["body_jaxpr"])
    # The operands are the test's constants, then the body's, and then the carry.
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]

    def goes_on(carry: list[Any]) -> Any:
        return test(*operands[:body_start], *carry)[0]

    def step(carry: list[Any]) -> list[Any]:
        results = list(body(*operands[body_start:carry_start], *carry))
        if not (lanes := range(params["cond_jaxpr"].out_avals[0].ndim)):
            return results
        # vmap has given the test an answer for each lane, and a lane that has finished stays put.
        flags = goes_on(carry)
        return [
            lax.select(lax.broadcast_in_dim(flags, new.shape, lanes), new, old)
            for new, old in zip(results, carry, strict=True)
        ]

    return lax.while_loop(lambda carry: jnp.any(goes_on(carry)), step, list(operands[carry_start:]))


def _cond(body_of: BodyOf, params: Mapping[str, Any], index: Any, *operands: Any) -> list[Any]:
    return lax.switch(index, [body_of(branch) for branch in params["branches"]], *operands)


def _shard_map(body_of: BodyOf, params: Mapping[str, Any], *operands: Any) -> list[Any]:
    body = body_of(params["jaxpr"])
    mapped = shard_map(lambda *shards: tuple(body(*shards)), params, params["out_specs"])
    return list(mapped(*operands))


def _call(body_of: BodyOf, params: Mapping[str, Any], *operands: Any) -> list[Any]:
    return body_of(params["call_jaxpr"])(*operands)


_RULES: dict[str, Callable[..., list[Any]]] = {
    "closed_call": _call,
    "cond": _cond,
    "eval_jaxpr": _call,
    "jit": _jit,
    "remat2": _remat,
    "scan": _scan,
    "shard_map": _shard_map,
    "while": _while,
}
