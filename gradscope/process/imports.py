"""Calls back when the user's program has imported a module, so that gradscope never has to import it first."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, callback: Callable[[], None]) -> Callable[[], None]:
    """Call back once `name` has been imported, which may be at once. Returns a function that cancels this."""
    finder = _Finder(name, callback)
    if sys.modules.get(name) is None:
        sys.meta_path.insert(0, finder)
    else:
        callback()
    return finder.retire


class _Finder:
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True  # other hooks ask every finder too, this one included
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            loader: Any = _Loader(spec, self._loaded)
            spec.loader = loader
        return spec

    def retire(self) -> None:
        # A new list, because another thread may be looping over the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def _loaded(self) -> None:
        if self not in sys.meta_path or self._name not in sys.modules:
            return
        self.retire()
        package, _, attribute = self._name.rpartition(".")
        if package:  # importlib does this only after we return
            setattr(sys.modules[package], attribute, sys.modules[self._name])
        self._callback()


class _Loader:
    """Stands in for the real loader until the module's code starts."""

    def __init__(self, spec: ModuleSpec, loaded: Callable[[], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._loaded = loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._loaded()
