"""Records the submodules of a `torch.nn.Module`, so that a port can be checked against it.

torch runs eagerly, so nothing is traced: forward hooks record each output as it is made. They are
on the model only for the length of one call. torch is never imported here, since whoever made the
model has done that.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from summarystore._capture import Capture, marker
from summarystore._errors import warn


def is_torch_model(model: object) -> bool:
    """Say whether `model` is a torch module, or a method of one."""
    module_type = getattr(sys.modules.get("torch.nn"), "Module", ())
    return any(isinstance(each, module_type) for each in (model, getattr(model, "__self__", None)))


class CapturedTorchModel:
    """Stands in for a torch module: calling it, or a method that computes, records what is inside.

    Every other attribute is the model's own.
    """

    def __init__(self, model: Any, capture: Capture) -> None:
        is_module = isinstance(model, sys.modules["torch"].nn.Module)
        self._module = model if is_module else model.__self__
        self._function, self._capture = model, capture

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._module, name)
        if getattr(found, "__self__", None) is not self._module:
            return found
        if name == "forward" or not hasattr(sys.modules["torch"].nn.Module, name):
            return functools.partial(self._run, found)

        def chain(*args: Any, **kwargs: Any) -> Any:
            # `eval()`, `to()` and the like return the module, which must stay captured.
            result = found(*args, **kwargs)
            return self if result is self._module else result

        return chain

    def __repr__(self) -> str:
        return f"<captured {type(self._module).__name__}>"

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = _RecordedCall(self._capture)
        modules = {name.replace(".", "/"): m for name, m in self._module.named_modules() if name}
        with contextlib.ExitStack() as undo:
            for path, module in modules.items():
                if self._capture.includes(path):
                    hook = functools.partial(call.record_output, path)
                    undo.callback(module.register_forward_hook(hook, with_kwargs=True).remove)
            undo.callback(marker.reset, marker.set(call.tap))
            result = function(*args, **kwargs)
        # Only now are the paths of the model's own taps known.
        self._capture.choose([*modules, *call.tapped])
        call.warn_of_gaps()
        return result


class _RecordedCall:
    """What is recorded in one call of the model."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self.tapped: dict[str, None] = {}
        self._has_recorded = False
        self._views: list[tuple[str, Any, Any]] = []  # The tag, the view and its first `grad_fn`.

    def record_output(self, path: str, module: Any, args: Any, kwargs: Any, output: Any) -> Any:
        """Be a submodule's forward hook. Its tensors are named as those of a JAX module are."""
        tensors = _tensors_in(output)
        if not tensors or marker.get() != self.tap:  # Another thread may be using the model too.
            return output
        is_single = list(tensors) in ([""], ["/0"])
        self._has_recorded = True
        for key, tensor in tensors.items():
            self._capture.record(path if is_single else path + key, tensor)
        return self._watched(path, output, (args, kwargs), is_single=is_single)

    def tap(self, path: str, value: Any) -> Any:
        """Receive the model's own `ss.tap`."""
        self.tapped[path] = None
        if not self._capture.includes(path):
            return value
        self._has_recorded = True
        self._capture.record(path, value)
        return self._watched(path, value, value, is_single=False)

    def _watched(self, path: str, value: Any, inputs: Any, *, is_single: bool) -> Any:
        """Return `value` with a new tensor for each that has a gradient, which is then recorded.

        A hook on the tensor itself would stay on it if it is a parameter, and would get the
        gradient of all its uses if the module only handed its input on.
        """
        torch = sys.modules["torch"]
        if not (self._capture.grad and torch.is_grad_enabled()):
            return value
        given = {id(_base(tensor)) for tensor in _tensors_in(inputs).values()}

        def watch(key: Sequence[Any], leaf: Any) -> Any:
            if not (isinstance(leaf, torch.Tensor) and leaf.requires_grad):
                return leaf
            tag = f"{path}/grad{'' if is_single else _spelled(key)}"
            if id(_base(leaf)) in given and leaf.layout == torch.strided:
                # The model may count on a change to the output showing in the input.
                leaf = leaf.view_as(leaf)
                self._views.append((tag, leaf, leaf.grad_fn))
            else:
                leaf = (
                    leaf.clone()
                )  # Unlike a view, a copy keeps its hook if it is changed in place.
            leaf.register_hook(functools.partial(self._record_gradient, tag))
            return leaf

        return torch.utils._pytree.tree_map_with_path(watch, value)

    def _record_gradient(self, tag: str, gradient: Any) -> None:
        self._capture.record(tag, gradient)  # A hook's result would replace the gradient.

    def warn_of_gaps(self) -> None:
        """After the forward pass, say what it has shown cannot be recorded."""
        if not self._has_recorded:
            warn(
                "capture recorded nothing, because none of the chosen submodules was called. "
                "Choose others, and pass the module from before any torch.compile."
            )
        changed = [tag for tag, view, grad_fn in self._views if view.grad_fn is not grad_fn]
        self._views.clear()
        if changed:
            warn(
                f"capture may miss some or all of {', '.join(dict.fromkeys(changed))}: the value "
                "shares memory with its module's input, and was later changed in place. Exclude "
                "it, or use inplace=False."
            )


def _tensors_in(value: Any) -> dict[str, Any]:
    """Return the tensors in tuples, dicts and the like, by the end of their tags, such as "/0"."""
    torch = sys.modules["torch"]
    leaves = torch.utils._pytree.tree_leaves_with_path(value)
    return {_spelled(key): leaf for key, leaf in leaves if isinstance(leaf, torch.Tensor)}


def _spelled(key: Sequence[Any]) -> str:
    # Each part of a key has one of these fields, by the kind of container that it leads into.
    fields = "idx", "key", "name"
    return "".join(f"/{getattr(part, f)}" for part in key for f in fields if hasattr(part, f))


def _base(tensor: Any) -> Any:
    """Return the tensor whose memory this one uses."""
    return tensor if tensor._base is None else tensor._base
