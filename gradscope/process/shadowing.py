"""Lets gradscope and the user's program each have their own module of one name, such as `statistics`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

_IMPORTED_BY_US = sys.stdlib_module_names | {"msgspec", "executing"}
_OWN_PATH = list(sys.path)  # this module is imported before the script's folder is added
_set_aside: dict[str, ModuleType] = {}


def yield_names(preloaded: Iterable[str]) -> None:
    """Forget the modules that the script's folder shadows, apart from those that Python itself had loaded."""
    _set_aside.update(_take(_shadowed().difference(preloaded)))


@contextmanager
def own_imports() -> Iterator[None]:
    """Within this block, imports find what they would without the user's folders."""
    shadowed = _shadowed()
    if not shadowed:
        yield
        return
    folders = [os.path.abspath(folder) for folder in _user_folders()]
    present = shadowed & sys.modules.keys()
    shared = {name for name in present if _folder_of(sys.modules[name]) not in folders}
    theirs = _take(present - shared)
    their_path, sys.path = sys.path, list(_OWN_PATH)
    sys.modules.update(_set_aside)
    try:
        yield
    finally:
        _set_aside.update(_take(shadowed - shared))
        sys.modules.update(theirs)
        sys.path = their_path


def _user_folders() -> list[str]:
    return [folder for folder in sys.path if isinstance(folder, str) and folder not in _OWN_PATH]


def _shadowed() -> set[str]:
    names: set[str] = set()
    for folder in _user_folders():
        try:
            entries = os.listdir(folder or ".")
        except OSError:
            continue
        names.update(entry[:-3] for entry in entries if entry.endswith(".py"))
        packages = _IMPORTED_BY_US.intersection(entries)
        names.update(name for name in packages if os.path.exists(os.path.join(folder, name, "__init__.py")))
    return (names & _IMPORTED_BY_US).difference(sys.builtin_module_names)


def _folder_of(module: ModuleType) -> str:
    folder = os.path.dirname(os.path.abspath(getattr(module, "__file__", None) or os.sep))
    return os.path.dirname(folder) if hasattr(module, "__path__") else folder


def _take(packages: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}
