"""Runs a JAX model so that the values inside it are recorded.

A write cannot simply be put into the model. It has a side effect and closes over a traced step,
which the model's own `scan`, `jit` and remat, and the checks of its library, would refuse or cache.
So a call goes through three stages, which this file has in order:

1. `CapturedModel` traces the model to a jaxpr.
2. Meanwhile each submodule's output and each `tap` leaves a *mark* in that jaxpr: an identity that
   carries a path, has no effect and closes over nothing.
3. `_Replay` evaluates the jaxpr, with a write in place of each chosen mark.

The last part of the file helps `nnx` and `equinox` to put marks on their modules.
"""

import collections
import dataclasses
import functools
import importlib
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from summarystore._capture import Capture, Recorder, marker
from summarystore._errors import warn
from summarystore._jax import control_flow, jaxprs

# The libraries that have a class `Module`, and our module for each. Ours has two functions:
# `runs_model(name)` says whether a method of that name computes, and
# `call_marked(model, call, stacked=)` returns `call(model)` with the submodules' outputs marked.
_LIBRARIES = {"flax.linen": "linen", "flax.nnx": "nnx", "equinox": "equinox"}

# jit, scan and remat cache a function's trace. A trace from before the capture has no marks, and
# one from the capture must not be used after it. The named axes in scope are part of the cache's
# key, so tracing under an axis that nothing uses keeps the two apart.
_UNUSED_AXIS = [("summarystore_capture", 1)]


@jax.tree_util.register_pytree_node_class
class CapturedModel:
    """Stands in for a model: calling it, or a method that computes, records the values inside.

    Every other attribute is the model's own. It is a pytree around the model, so that it can be
    passed to `jax.vmap` or `equinox.filter_jit` wherever the model could.
    """

    def __init__(self, model: Any, capture: Capture) -> None:
        method = "__call__"
        # A bound method, such as a TrainState's `apply_fn`, stands for its module.
        if _library_of(getattr(model, "__self__", None)):
            model, method = model.__self__, model.__name__
        if not (_library_of(model) or callable(model)):
            raise TypeError(
                f"capture has a model of type {type(model).__name__}. Pass a flax or Equinox "
                "module, or a function; its parameters go where they went before."
            )
        self._model, self._method, self._capture = model, method, capture

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._method, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found, library = getattr(self._model, name), _library_of(self._model)
        if library and getattr(found, "__self__", None) is self._model:
            if library.runs_model(name):
                return functools.partial(self._run, name)
            if name == "bind":  # linen gives a new module, which must be captured too.
                return lambda *args, **kwargs: CapturedModel(found(*args, **kwargs), self._capture)
        return found

    def __repr__(self) -> str:
        return f"<captured {getattr(self._model, '__name__', type(self._model).__name__)}>"

    def tree_flatten(self) -> tuple[tuple[Any], tuple[str, Capture]]:
        return (self._model,), (self._method, self._capture)

    @classmethod
    def tree_unflatten(cls, static: tuple[str, Capture], children: tuple[Any]) -> Self:
        # JAX may put any placeholder in the model's place, which `__init__` would refuse.
        captured = object.__new__(cls)
        (captured._model,) = children
        captured._method, captured._capture = static
        return captured

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        library, stacked = _library_of(self._model), False

        def call(arguments: tuple[Any, Any, Any]) -> Any:
            model, args, kwargs = arguments
            if not library:
                return model(*args, **kwargs)
            invoke = operator.methodcaller(method, *args, **kwargs)
            return library.call_marked(model, invoke, stacked=stacked)

        def trace_and_replay(function: Callable[[], Any]) -> Any:
            nonlocal stacked
            try:
                jaxpr, rebuild = _trace_with_marks(function)
            except ValueError:
                # The model may stack a list of layers with `jax.tree.map`, to scan them. That is
                # refused where their types differ, as those of marked layers do. Nothing else
                # shows that a model does this, so try again with one type for such layers.
                if not library:
                    raise
                stacked = True
            if stacked:  # Outside the handler, so that an error of the model's own shows once.
                jaxpr, rebuild = _trace_with_marks(function)
            return rebuild(_Replay(self._capture).run(jaxpr))

        # Any function may take nnx objects and change them, not only an nnx model.
        return jaxprs.with_nnx_state(trace_and_replay, call, (self._model, args, kwargs))


def _library_of(model: object) -> ModuleType | None:
    """Return our module for the model's library. One that is not loaded cannot have made it."""
    for library, ours in _LIBRARIES.items():
        if isinstance(model, getattr(sys.modules.get(library), "Module", ())):
            return importlib.import_module(f"{__package__}.{ours}")
    return None


def _trace_with_marks(
    function: Callable[[], Any],
) -> tuple[ClosedJaxpr, Callable[[list[Any]], Any]]:
    token = marker.set(_mark)
    try:
        return jaxprs.trace(function, axis_env=_UNUSED_AXIS)
    except Exception as error:
        if type(error).__name__ == "TraceContextError":
            error.add_note(
                "capture traces the model, so it can change only the nnx objects that it is given. "
                "Capture the module itself, or pass it to the function as an argument."
            )
        raise
    finally:
        marker.reset(token)


# Marks


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _Mark:
    """All of a marked value but its JAX arrays, which are the operands of the mark's equation.

    It compares by identity, since JAX hashes an equation's parameters and `leaves` may hold arrays.

    Attributes:
        path: The value's place in the model.
        tree: The value's structure.
        leaves: The value's leaves, with None for each operand.
        mapped: For each `vmap` around the mark, innermost first, the operands' axes: 0 or None.
        is_gradient: Whether it is the gradient of the value at `path`, taken within the model.
        is_in_mapped_branch: Whether a `vmap` within the model has turned a `cond` or a loop around
            it into code that runs for all lanes.
    """

    path: str
    tree: Any
    leaves: tuple[object, ...]
    mapped: tuple[tuple[int | None, ...], ...] = ()
    is_gradient: bool = False
    is_in_mapped_branch: bool = False

    def gradient(self, positions: Sequence[int]) -> "_Mark":
        """Return the mark for the gradients of the operands at `positions`."""
        tree, leaves = self.tree, self.leaves
        if len(positions) < len(leaves):
            # The other leaves have no gradient, so the value's structure cannot be filled. A flat
            # mapping by path gives the same tags. It is ordered, because JAX sorts a plain dict.
            is_operand = tree.unflatten([leaf is None for leaf in leaves])
            keys = [key for key, chosen in jax.tree.leaves_with_path(is_operand) if chosen]
            names = collections.OrderedDict((path_of(keys[n]), 0) for n in positions)
            tree, leaves = jax.tree.structure(names), (None,) * len(names)
        mapped = tuple(tuple(axes[n] for n in positions) for axes in self.mapped)
        return dataclasses.replace(self, tree=tree, leaves=leaves, mapped=mapped, is_gradient=True)

    def record(self, record: Recorder, *operands: jax.Array) -> list[jax.Array]:
        """Give `record` the value as the model saw it, and return the operands that result."""
        path = f"{self.path}/grad" if self.is_gradient else self.path

        def call(*operands: jax.Array) -> tuple[jax.Array, ...]:
            value = self.tree.unflatten(_filled(self.leaves, operands))
            leaves = jax.tree.leaves(record(path, value))
            return tuple(new for new, old in zip(leaves, self.leaves, strict=True) if old is None)

        # A jaxpr has no `vmap`s, only larger arrays. The write must be under them again to tell a
        # mapped axis from the value's own, and so a batch of images from one image.
        for axes in self.mapped:
            call = jax.vmap(call, in_axes=axes, out_axes=axes)
        return list(call(*operands))


def _mark(path: str, value: Any) -> Any:
    """Return `value` with a mark on its JAX arrays.

    Other leaves stay on the host, where they keep their full width. A numpy array is copied,
    because the model may change it before the replay writes it.
    """
    leaves, tree = jax.tree.flatten(value)
    operands = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    others = [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
    kept = tuple(leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in others)
    marked = _mark_p.bind(*operands, mark=_Mark(path=path, tree=tree, leaves=kept))
    return jax.tree.unflatten(tree, _filled(others, marked))


def mark_output(path: str, output: Any, opaque: tuple[type, ...] = ()) -> Any:
    """Return a submodule's output with a mark on its arrays.

    Args:
        path: The submodule's place in the model. Several arrays go under `<path>/<key>`, but a
            tuple's first and only array, as in the `(x, None)` of a scanned layer, under `<path>`.
        output: What the submodule returned.
        opaque: Types that hold parameters or state, whose arrays are not activations.
    """
    if marker.get() is None:  # A marked module has outlived its capture, or is on another thread.
        return output
    entries, tree = jax.tree.flatten_with_path(output, lambda node: isinstance(node, opaque))
    arrays = {key: leaf for key, leaf in entries if isinstance(leaf, jax.Array)}
    if not arrays:
        return output
    if list(arrays) in ([()], [(jax.tree_util.SequenceKey(0),)]):
        marked = {key: _mark(path, array) for key, array in arrays.items()}
    else:
        named = _mark(path, {path_of(key): array for key, array in arrays.items()})
        marked = {key: named[path_of(key)] for key in arrays}
    return jax.tree.unflatten(tree, [marked.get(key, leaf) for key, leaf in entries])


def path_of(key: Sequence[object]) -> str:
    """Spell a pytree's key path as in a tag, such as `layers/0`."""
    return jax.tree_util.keystr(tuple(key), simple=True, separator="/")


def _filled(leaves: Sequence[object], arrays: Sequence[jax.Array]) -> list[object]:
    """Return `leaves` with the next of `arrays` in place of each None."""
    rest = iter(arrays)
    return [next(rest) if leaf is None else leaf for leaf in leaves]


# A model may take a gradient itself, and its backward pass is then part of the jaxpr. JAX makes
# that pass by computing tangents forwards and transposing them. So a mark's derivative puts a
# second identity, `_tangent_p`, on the tangents, and the transpose of that marks the gradient.


def _mark_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, mark: _Mark) -> tuple[Any, Any]:
    tangents = list(tangents)
    live = [n for n, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    if live and not mark.is_gradient:
        marked = _tangent_p.bind(*[tangents[n] for n in live], mark=mark.gradient(live))
        for position, tangent in zip(live, marked, strict=True):
            tangents[position] = tangent
    return _mark_p.bind(*primals, mark=mark), tangents


def _tangent_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, mark: _Mark
) -> tuple[Any, Any]:
    return _tangent_p.bind(*primals, mark=mark), list(tangents)


def _tangent_transpose(cotangents: Sequence[Any], *operands: Any, mark: _Mark) -> list[Any]:
    marked = _mark_p.bind(*map(ad.instantiate_zeros, cotangents), mark=mark)
    pairs = zip(marked, operands, strict=True)
    return [cotangent if ad.is_undefined_primal(x) else None for cotangent, x in pairs]


def _identity_primitive(name: str, jvp: Callable[..., Any]) -> Primitive:
    primitive = Primitive(name)

    def identity(*operands: Any, mark: _Mark) -> list[Any]:
        return list(operands)

    def batch(operands: Sequence[Any], dims: Sequence[int | None], *, mark: _Mark) -> Any:
        """Move each mapped axis to the front, and note the `vmap` for `_Mark.record`."""
        axes = tuple(None if dim is None else 0 for dim in dims)
        pairs = zip(operands, dims, strict=True)
        moved = [jnp.moveaxis(x, dim, 0) if dim else x for x, dim in pairs]
        mark = dataclasses.replace(mark, mapped=(*mark.mapped, axes))
        return primitive.bind(*moved, mark=mark), axes

    primitive.multiple_results = True
    primitive.def_impl(identity)
    primitive.def_abstract_eval(identity)
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = batch
    # The replay leaves a call as it is if no mark in it is chosen, so marks do get compiled.
    mlir.register_lowering(primitive, lambda _, *operands, mark: list(operands))
    return primitive


_mark_p = _identity_primitive("summarystore_capture_mark", _mark_jvp)
_tangent_p = _identity_primitive("summarystore_capture_tangent", _tangent_jvp)
ad.primitive_transposes[_tangent_p] = _tangent_transpose


def _note_mapped_branch(eqn: JaxprEqn, is_taken: jax.Array, *operands: Any) -> list[Any]:
    mark = dataclasses.replace(eqn.params["mark"], is_in_mapped_branch=True)
    return _mark_p.bind(*operands, mark=mark)


control_flow.in_mapped_branch[_mark_p] = _note_mapped_branch


# The replay


class _Replay:
    """Evaluates a model's jaxpr with a write in place of each chosen mark."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        # Layers that share a jitted function share its jaxpr, which is searched only once.
        self._found: dict[Jaxpr, list[_Mark]] = {}

    def run(self, jaxpr: ClosedJaxpr) -> list[Any]:
        marks = self._marks_in(jaxpr)
        paths = self._capture.choose(list(dict.fromkeys(mark.path for mark in marks)))
        chosen = {mark for mark in marks if mark.path in paths}
        if not self._capture.grad:
            chosen = {mark for mark in chosen if not mark.is_gradient}
        if refused := sorted({mark.path for mark in chosen if mark.is_in_mapped_branch}):
            raise ValueError(
                f"capture cannot record {', '.join(refused)}. The model's own vmap runs a cond or "
                "a while_loop around them for all lanes, also for those that would not get there. "
                "Capture inside that vmap, or leave these out with exclude=."
            )
        return self._function(chosen, jaxpr)()

    def _marks_in(self, jaxpr: Jaxpr | ClosedJaxpr) -> list[_Mark]:
        """Return the marks at any depth, each once, in the order of execution."""
        opened = jaxprs.opened(jaxpr)
        if opened not in self._found:
            marks = (mark for eqn in opened.eqns for mark in self._marks_of(eqn))
            self._found[opened] = list(dict.fromkeys(marks))
        return self._found[opened]

    def _marks_of(self, eqn: JaxprEqn) -> list[_Mark]:
        if eqn.primitive is _mark_p:
            return [eqn.params["mark"]]
        return [mark for jaxpr in jaxprs.within(eqn.params) for mark in self._marks_in(jaxpr)]

    def _function(self, chosen: set[_Mark], jaxpr: Jaxpr | ClosedJaxpr) -> jaxprs.Function:
        return jaxprs.function(jaxpr, functools.partial(self._replacement, chosen))

    def _replacement(self, chosen: set[_Mark], eqn: JaxprEqn) -> jaxprs.Function | None:
        """Return what to run in place of an equation, or None to leave it as it is."""
        chosen = chosen.intersection(self._marks_of(eqn))
        if eqn.primitive is _mark_p:
            if chosen:
                return functools.partial(eqn.params["mark"].record, self._capture.record)
            return lambda *operands: list(operands)
        if eqn.params.get("differentiated"):
            # This is remat's backward pass. It computes again values that are already recorded.
            chosen = {mark for mark in chosen if mark.is_gradient}
        if not chosen:
            return None
        replayed = functools.partial(self._function, chosen)
        if function := jaxprs.with_bodies(eqn, replayed):
            return function
        paths = ", ".join(sorted({mark.path for mark in chosen}))
        if "call_jaxpr" in eqn.params:
            if self._capture.grad:
                warn(
                    f"capture records no gradient of {paths}, since a custom derivative takes the "
                    "place of the code around them. Their values are recorded. To see gradients "
                    "there, write them in that derivative's rule."
                )
            return functools.partial(_custom_derivative, replayed, eqn)
        warn(
            f"capture cannot record {paths} inside {eqn.primitive.name}. Capture within that "
            "function, or leave these out with exclude=."
        )
        return None


def _custom_derivative(replayed: jaxprs.BodyOf, eqn: JaxprEqn, *operands: Any) -> list[Any]:
    """Leave the function as it is, and record from a copy of its body that runs beside it.

    Replacing the function by its body would lose its derivative. The compiler computes only once
    what the two have in common.
    """
    replayed(eqn.params["call_jaxpr"])(*map(lax.stop_gradient, operands))
    return jaxprs.rebind(eqn, *operands)


# Marking by subclass
#
# nnx and Equinox have no hook around a submodule's call, and a module does not know its own path.
# So each module is given a subclass whose `__call__` marks its output. The path lives in the class
# because the class survives when a transformation takes a module apart and puts it together again.
# The class is also part of the key under which `jit` caches a trace, so two equal modules that go
# through one jitted function do not share their marks.

ModulePlace = tuple[str, ...]
"""The attributes, keys and positions that lead from a model to a submodule."""


def module_paths(modules: Mapping[ModulePlace, object], *, stacked: bool) -> dict[ModulePlace, str]:
    """Return the path under which each module is recorded.

    With `stacked`, the modules of a list lose their positions if all have the same structure and
    shapes. They then share a path, and so a subclass, and the model can stack them.
    """
    forms = collections.defaultdict(list)
    for place, module in modules.items():
        if stacked and place and place[-1].isdigit():
            leaves, tree = jax.tree.flatten(module)
            forms[place[:-1]].append((tree, [np.shape(leaf) for leaf in leaves]))
    alike = {place for place, found in forms.items() if found.count(found[0]) == len(found) > 1}
    return {
        place: "/".join(name for depth, name in enumerate(place) if place[:depth] not in alike)
        for place in modules
    }


@functools.cache
def marking_class(cls: type, path: str, opaque: tuple[type, ...], **options: bool) -> type:
    """Return a subclass that looks like `cls`, and marks what a call returns as `mark_output` does.

    `options` are the keywords of the class statement. The result is cached, so that layers with one
    path have one class, and so that a `jit` inside the model does not trace again at every call.
    """
    call: Callable[..., Any] = cls.__call__

    @functools.wraps(call)
    def marked_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return mark_output(path, super(subclass, self).__call__(*args, **kwargs), opaque)

    namespace = {
        "__call__": marked_call,
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "_unmarked": cls,
    }
    subclass: Any = type(cls)(cls.__name__, (cls,), namespace, **options)
    return subclass


def original_class(module: object) -> type:
    """Return the class that a module had before it was given a marking one, if it was."""
    return vars(type(module)).get("_unmarked", type(module))
