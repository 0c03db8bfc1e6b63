"""`summarystore.explain`, which names the operation and the line that made a NaN or an Inf.

This module traces the function and puts the answer into words. `causes` finds the answer.
"""

import dataclasses
import inspect
import linecache
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from summarystore._arrays import tracing
from summarystore._jax import jaxprs
from summarystore._jax.causes import Cause, find_cause
from summarystore._jax.sites import CodeLine, Site

_OPERATORS = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}
_SINGULAR = "the matrix is singular, or nearly so"
_REASONS = {
    "gather": "an index is out of bounds",
    "cholesky": "the matrix is not positive definite",
    "triangular_solve": _SINGULAR,
    "custom_linear_solve": _SINGULAR,
}
# An operation with one of these parameters mixes elements, as those of linear algebra do.
_MIXING = {"axis", "dimension", "dimension_numbers", "window_dimensions", "fft_lengths"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Explanation:
    """The operation that made a function's result NaN or Inf. Print it to read the whole story.

    Attributes:
        op: The name of JAX's primitive, such as `"div"`. It is `"argument"` if an argument was
            already not finite, and `"constant"` for a literal or a value that the function
            closes over.
        source: `"file:line"` in your code, never inside JAX or a model library. It is None for an
            argument, and for a function that holds no line of yours.
        at: The iteration of each `scan` or `while_loop` around the operation, outermost first.
            For scanned layers, that is the layer.
        backward: Whether the operation is part of computing the gradient.
        index: Where the NaN or Inf is in the operation's result. Under `vmap`, the result has the
            mapped axes too.
        message: All of this in words, with the operands and the line's text. It is also the `str`.
    """

    op: str
    source: str | None
    at: tuple[int, ...]
    backward: bool
    index: tuple[int, ...]
    message: str

    def __str__(self) -> str:
        return self.message


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation | None:
    """Find the operation that made the first NaN or Inf that reaches the result of `f`.

    The function runs one operation at a time, also inside `jit`, `scan`, `while_loop`, `cond`,
    remat, `vmap` and custom derivatives. Any other call, such as a `shard_map`, is named as a
    whole. The -inf of a mask is not blamed, and neither is a NaN that `where` drops. If an overflow
    led to a NaN, the overflow is named first. Writes inside `f` store nothing, and its arguments
    are neither donated nor changed.

    XLA rounds less often when it fuses operations, so a value at the very edge of its type's range
    can overflow in a compiled step and not here, or the other way round.

    Args:
        f: Any function that `jax.jit` could trace. To search the backward pass too, pass
            `jax.grad(loss)` or the whole training step.
        *args: Its arguments. Arrays are traced, and all else is passed as it is.
        **kwargs: Its keyword arguments, likewise.

    Returns:
        The explanation, or None if the whole result is finite. What `f` changes in place in an nnx
        model counts as part of its result.

    Raises:
        TypeError: `f` is not a function, or `explain` is called inside a JAX transformation.

    Example:
        ```python
        inputs = ss.Reader("runs/a").tree("inputs", 8214, like=(params, batch))
        print(ss.explain(jax.grad(loss_of), *inputs))
        ```
    """
    if not callable(f):
        raise TypeError(
            f"explain takes a function and then its arguments, but got {type(f).__name__} first. "
            "Write explain(loss, params, batch), and not explain(loss(params, batch))."
        )
    if tracing():
        raise TypeError(
            "explain needs real values, so it cannot run inside jit, grad or vmap. Call it from "
            "outside, on the transformed function: explain(jax.grad(loss), params, batch)."
        )
    jaxpr, arguments = _traced(f, args, kwargs)
    with jax.debug_nans(False), jax.debug_infs(False), np.errstate(all="ignore"):
        found = find_cause(jaxpr, arguments)
        return None if found is None else _in_words(*found)


def _traced(f: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, list[tuple[str, Any]]]:
    """Return the jaxpr of the call, and the name and value of each of its array arguments."""
    leaves, tree = jax.tree.flatten_with_path((args, kwargs))
    is_array = [_is_traced(leaf) for _, leaf in leaves]

    def call(*arrays: Any) -> list[Any]:
        remaining = iter(arrays)
        pairs = zip(leaves, is_array, strict=True)
        traced = [next(remaining) if ok else leaf for (_, leaf), ok in pairs]
        # This makes nnx models anew, so `f` may change them and the caller's stay as they were.
        args, kwargs = jax.tree.unflatten(tree, traced)
        result = f(*args, **kwargs)
        # What `f` has changed in place, as an nnx optimizer does, is a result too.
        given = set(map(id, arrays))
        changed = [x for x in jax.tree.leaves((args, kwargs)) if id(x) not in given]
        return [x for x in jax.tree.leaves((result, changed)) if isinstance(x, jax.Array)]

    arguments = [
        (_argument_name(f, path), jnp.asarray(leaf))
        for (path, leaf), ok in zip(leaves, is_array, strict=True)
        if ok
    ]
    return jax.make_jaxpr(call)(*(array for _, array in arguments)), arguments


def _is_traced(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"  # A batch may hold file names or dates.
    # A Python NaN is traced too, so that it is named as an argument.
    return isinstance(leaf, jax.Array) or (isinstance(leaf, float) and np.isnan(leaf))


def _argument_name(f: Callable[..., Any], path: Any) -> str:
    is_keyword, key, *inner = path
    if is_keyword.idx:
        return key.key + jax.tree_util.keystr(inner)
    parameters = inspect.signature(f).parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    name = names[key.idx] if key.idx < len(names) else f"args[{key.idx}]"
    return name + jax.tree_util.keystr(inner)


def _in_words(cause: Cause, element: int) -> Explanation:
    first = cause.first
    index = _index(first, element)
    # JAX computes the factors of a derivative, such as 0.5 / sqrt(x), during the forward pass. Only
    # the backward pass uses them, and that is where a user would look.
    backward = first.site.is_backward or (first.next_use or first.site).is_backward
    what = "NaN" if np.isnan(first.array[index]) else "Inf"
    place = _place(first.site.at, index)
    if first.eqn is not None:
        op = first.eqn.primitive.name
        where = _pass(first.site, backward)
        lines = [f"{op} made the first {what}, {where}{place}: {_sum(first, index)}"]
    elif first.argument is not None:
        op, backward = "argument", False
        lines = [f"The argument {first.argument} already held {first.array[index]}{place}"]
        lines.append("If an earlier step made it, keep and explain the inputs of that step.")
    else:
        op = "constant"
        lines = [f"A constant, or a value that the function closes over, held {first.array[index]}"]
        lines[0] += place
    line = first.site.line
    lines += _quoted(line) + _quoted(first.site.library_line, "inside ")
    if cause is not first and cause.eqn is not None:
        then = _sum(cause, _index(cause, cause.elements[0]))
        where = _pass(cause.site, cause.site.is_backward)
        lines.append(f"{cause.eqn.primitive.name} then made a NaN of it, {where}: {then}")
        same_line = _quoted(cause.site.line) == _quoted(line)
        lines += [] if same_line else _quoted(cause.site.line)
    return Explanation(
        op=op,
        source=None if line is None else f"{line.file}:{line.number}",
        at=first.site.at,
        backward=backward,
        index=index,
        message="\n".join(lines + _advice(first, index, backward)),
    )


def _index(cause: Cause, element: int) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(element, cause.array.shape)))


def _pass(site: Site, backward: bool) -> str:
    if site.follows_gradient and not (backward or site.is_differentiated):
        return "outside the forward and backward passes"  # An optimizer's update, most likely.
    return "in the backward pass" if backward else "in the forward pass"


def _place(at: tuple[int, ...], index: tuple[int, ...]) -> str:
    parts = [f"layer {at[0]}"] if len(at) == 1 else [f"loop position {list(at)}"] if at else []
    parts += [f"index {list(index)}"] if index else []
    return ", at " + ", ".join(parts) if parts else ""


def _quoted(line: CodeLine | None, lead: str = "") -> list[str]:
    if line is None:
        return []
    file = line.file.rpartition("site-packages" + os.sep)[2].removeprefix(os.getcwd() + os.sep)
    text = linecache.getline(line.file, line.number).strip()
    return [f"  {lead}{file}:{line.number} in {line.function}" + (f": {text}" if text else "")]


def _elements(cause: Cause, index: tuple[int, ...]) -> list[Any] | None:
    """Return the operands of one element of the result, if the operation works by element."""
    assert cause.eqn is not None
    is_algebra = hasattr(lax.linalg, f"{cause.eqn.primitive.name}_p")
    if is_algebra or _MIXING & set(cause.eqn.params) or jaxprs.is_call(cause.eqn):
        return None
    if any(np.ndim(x) not in (0, len(index)) for x in cause.operands):
        return None
    return [np.broadcast_to(x, cause.array.shape)[index] for x in cause.operands]


def _sum(cause: Cause, index: tuple[int, ...]) -> str:
    """Return the calculation with its numbers, such as `0.0 / 0.0`."""
    assert cause.eqn is not None
    name, dtype = cause.eqn.primitive.name, cause.array.dtype
    if name in _REASONS and cause.infinity is None:
        return _REASONS[name]
    elements = _elements(cause, index)
    if elements is None:
        floats = [np.asarray(x) for x in cause.operands if jnp.issubdtype(_dtype(x), jnp.inexact)]
        sizes = [_number(np.abs(x).max(initial=0)) for x in floats]
        said = (
            f"its operands are as large as {' and '.join(sizes)}" if sizes else "it has no floats"
        )
    elif name in _OPERATORS:
        said = f" {_OPERATORS[name]} ".join(map(_number, elements))
    elif name == "integer_pow":
        said = f"{_number(elements[0])} ** {cause.eqn.params['y']}"
    else:
        function = dtype.name if name == "convert_element_type" else name
        said = f"{function}({', '.join(map(_number, elements))})"
    # Some float8 types have no Inf, and overflow to NaN.
    overflows = np.isinf(cause.array[index]) or name == "convert_element_type"
    if overflows and 0 not in (elements or ()):
        said += f", and {dtype.name} ends at {float(jnp.finfo(dtype).max):.5g}"
    return said


def _dtype(value: Any) -> Any:
    return getattr(jax.typeof(value), "dtype", np.dtype(bool))


def _number(value: Any) -> str:
    value = np.asarray(value).item()
    return repr(type(value)(f"{value:.4g}") if isinstance(value, float | complex) else value)


def _advice(cause: Cause, index: tuple[int, ...], backward: bool) -> list[str]:
    if cause.infinity is not None:
        given = cause.infinity
        source = f"the argument {given.argument}" if given.argument else "a constant"
        return [
            f"The infinity comes from {source}. If it is a mask and this is a softmax, every "
            "entry of the row is masked.",
            *_quoted(given.site.line),
        ]
    if cause.eqn is not None and backward and 0 in (_elements(cause, index) or ()):
        return [
            "The derivative of this line is not finite at zero. Keep its input away from zero: a "
            "`where` around its result does not protect the gradient."
        ]
    return []
