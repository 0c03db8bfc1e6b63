"""Runs code once jax has been imported, without being the one to import it."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _AfterImport(importlib.abc.MetaPathFinder):
    """Lets the ordinary finders import jax, runs `actions`, and takes itself away."""

    def __init__(self) -> None:
        self.actions: list[Callable[[], None]] = []
        self._searching = False

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name != "jax" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._finish)
        return spec

    def _finish(self) -> None:
        if self in sys.meta_path:
            # A new list, because another thread may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        while self.actions:
            self.actions.pop(0)()


class _Loader(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader, done: Callable[[], None]) -> None:
        self._loader = loader
        self._done = done

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._done()


_hook = _AfterImport()


def when_loaded(action: Callable[[], None]) -> None:
    """Calls `action` now if jax is imported, and otherwise at the end of its import."""
    if sys.modules.get("jax") is not None:
        action()
        return
    _hook.actions.append(action)
    if _hook not in sys.meta_path:
        sys.meta_path.insert(0, _hook)
