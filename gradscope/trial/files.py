"""Sends Python's file functions, and the known native readers and writers, through a `Shadow`."""

from __future__ import annotations

import builtins
import errno
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, partialmethod, update_wrapper
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from gradscope.process.imports import when_imported
from gradscope.trial.native import NATIVE_CALLS
from gradscope.trial.shadow import Shadow

Function = Callable[..., Any]
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_READERS = ("stat", "lstat", "access", "readlink", "chdir", "listxattr", "getxattr")
_PATH_TESTS = ("exists", "isdir", "isfile")  # on Windows these are written in C, and do not call `os.stat`
_CHANGERS = ("chmod", "chown", "utime", "truncate", "setxattr")
_EARLY_BINDERS = (("pathlib", "_NormalAccessor"), ("glob", "_Globber"), ("glob", "_StringGlobber"))  # 3.10 and 3.13
_TRANSIENT_DATABASES = ("", ":memory:")
# Audit events that change files, with the positions of the paths that they change.
_AUDITED = {
    "open": (0,), "os.remove": (0,), "os.rmdir": (0,), "os.mkdir": (0,), "os.truncate": (0,), "os.rename": (0, 1),
    "os.link": (0, 1), "os.symlink": (1,),
}  # fmt: skip


class _Thread(threading.local):
    inside = False  # the shadow itself is at work


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[os.DirEntry[str]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


class Redirection:
    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow
        self._thread = _Thread()
        self._scandir = os.scandir

    def install(self) -> None:
        for owner in (builtins, io):
            self._route(owner, "open", self._opened, keyword="file")
        self._route(os, "open", self._opened_by_flags)
        self._route(io, "open_code", self._read)  # how runpy reads the script again in a spawned process
        for name in _READERS:
            self._route(os, name, self._read)
        for name in _PATH_TESTS:
            self._route(os.path, name, self._read)
        for name in _CHANGERS:
            self._route(os, name, self._changed)
        self._route(os, "mkdir", self._created_folder)
        self._route(os, "symlink", self._created, 1, "dst")
        for name in ("remove", "unlink"):
            self._replace(os, name, self._shadow.remove)
        for name in ("rename", "replace"):
            self._replace(os, name, self._shadow.move, ("src", "dst"))
        self._replace(os, "link", self._link, ("src", "dst"))
        self._replace(os, "rmdir", self._remove_folder)
        self._replace(shutil, "rmtree", self._remove_tree)
        self._replace(os, "listdir", lambda path: [entry.name for entry in self._entries(path)])
        self._replace(os, "scandir", lambda path: _Entries(self._entries(path)))
        _renew_references()
        self._lay_over_imports()
        for module in NATIVE_CALLS:
            when_imported(module, partial(self._route_native, module))
        sys.addaudithook(self._refuse_stray_write)

    def _route_native(self, module: str) -> None:
        locators = {"read": self._read, "replace": self._replaced, "database": self._database}
        for call in NATIVE_CALLS[module]:
            *parents, name = call.name.split(".")
            owner: Any = sys.modules[module]
            for parent in parents:
                owner = getattr(owner, parent, None)
            self._route(owner, name, locators[call.access], call.position, call.keyword)

    def _lay_over_imports(self) -> None:
        get_code, get_data = SourceFileLoader.get_code, SourceFileLoader.get_data

        def source_of(path: str) -> str:
            with self._inside():
                return self._shadow.for_reading(path)

        def shadowed_code(loader: SourceFileLoader, name: str) -> Any:
            if source_of(loader.path) == loader.path:
                return get_code(loader, name)
            # Past the bytecode cache, which must neither stand in for a patched file nor learn of it.
            return compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True)

        def shadowed_data(loader: SourceFileLoader, path: str) -> bytes:
            return get_data(loader, path if os.fspath(path).endswith(".pyc") else source_of(path))

        loader_class: Any = SourceFileLoader
        loader_class.get_code, loader_class.get_data = shadowed_code, shadowed_data

    def _route(self, owner: Any, name: str, locate: Function, position: int = 0, keyword: str = "path") -> None:
        """The function runs as ever, on the path that `locate` gives for its arguments."""

        def routed(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            path: Any = args[position] if position < len(args) else kwargs.get(keyword)
            if self._concerns(path, kwargs):
                with self._inside():
                    found = locate(os.fsdecode(path), *args[position + 1 :], **_without(kwargs, keyword))
                if found != os.fsdecode(path) and position < len(args):
                    args = (*args[:position], found, *args[position + 1 :])
                elif found != os.fsdecode(path):
                    kwargs[keyword] = found
            return original(*args, **kwargs)

        _substitute(owner, name, routed)

    def _replace(self, owner: Any, name: str, action: Function, keywords: tuple[str, ...] = ("path",)) -> None:
        """`action` runs in place of the function, on its paths."""

        def replaced(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            paths = [*args, *(kwargs.get(keyword, ".") for keyword in keywords[len(args) :])][: len(keywords)]
            lists_bytes = name in ("listdir", "scandir") and isinstance(paths[0], bytes)
            if lists_bytes or not all(self._concerns(path, kwargs) for path in paths):
                return original(*args, **kwargs)
            with self._inside():
                return action(*map(os.fsdecode, paths))

        _substitute(owner, name, replaced)

    def _concerns(self, path: object, kwargs: dict[str, Any]) -> bool:
        relative_to_descriptor = any(name.endswith("dir_fd") and value is not None for name, value in kwargs.items())
        return isinstance(path, (str, bytes, os.PathLike)) and not (self._thread.inside or relative_to_descriptor)

    @contextmanager
    def _inside(self) -> Iterator[None]:
        before, self._thread.inside = self._thread.inside, True
        try:
            yield
        finally:
            self._thread.inside = before

    def _read(self, path: str, /, *_: Any, **__: Any) -> str:
        return self._shadow.for_reading(path) if path else path

    def _changed(self, path: str, /, *_: Any, **__: Any) -> str:
        return self._shadow.for_writing(path, keep_content=True)

    def _replaced(self, path: str, /, *_: Any, **__: Any) -> str:
        return self._shadow.for_writing(path, keep_content=False)

    def _created(self, path: str, /, *_: Any, **__: Any) -> str:
        return self._shadow.for_creating(path)

    def _created_folder(self, path: str, /, *_: Any, **__: Any) -> str:
        return self._shadow.for_new_folder(path)

    def _database(self, path: str, /, *_: Any, uri: bool = False, **__: Any) -> str:
        """SQLite also takes names that are no paths."""
        if uri and path.startswith("file:"):
            parts = urlsplit(path)
            if parts.path in _TRANSIENT_DATABASES or "mode=memory" in parts.query:
                return path
            return f"file:{quote(self._changed(unquote(parts.path)))}?{parts.query}"
        if path in _TRANSIENT_DATABASES:
            return path
        return self._changed(path)

    def _opened(self, path: str, /, mode: str = "r", *_: Any, **__: Any) -> str:
        if set(mode).isdisjoint("wax+"):
            return self._read(path)
        return self._shadow.for_writing(path, keep_content="w" not in mode)

    def _opened_by_flags(self, path: str, /, flags: int, *_: Any, **__: Any) -> str:
        if not flags & _WRITE_FLAGS:
            return self._read(path)
        return self._shadow.for_writing(path, keep_content=not flags & os.O_TRUNC or not flags & os.O_CREAT)

    def _link(self, source: str, target: str) -> None:
        """A hard link would be a way to write to the original."""
        shutil.copy2(self._shadow.for_reading(source), self._shadow.for_creating(target))

    def _remove_folder(self, path: str) -> None:
        if self._entries(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        self._shadow.remove(path)

    def _remove_tree(self, path: str) -> None:
        if os.path.lexists(self._shadow.for_reading(path)):
            self._shadow.remove(path)

    def _entries(self, path: str) -> list[os.DirEntry[str]]:
        found: dict[str, os.DirEntry[str]] = {}
        for layer in self._shadow.layers(path):
            with self._scandir(layer) as entries:
                for entry in entries:
                    # A real folder is listed under its real path, which leads to both layers.
                    if not self._shadow.hides(entry.path) and (entry.name not in found or entry.is_dir()):
                        found[entry.name] = entry
        return list(found.values())

    def _refuse_stray_write(self, event: str, args: tuple[Any, ...]) -> None:
        """Catches what goes around the replaced functions, such as `io.FileIO` or a reference taken earlier."""
        if event not in _AUDITED or self._thread.inside or (event == "open" and not args[2] & _WRITE_FLAGS):
            return
        for path in (args[position] for position in _AUDITED[event]):
            with self._inside():
                harmless = isinstance(path, int) or self._shadow.is_free(os.path.realpath(os.fsdecode(path)))
            if not harmless:
                raise PermissionError(errno.EACCES, "gradscope cannot redirect this write in a trial", path)


def _substitute(owner: Any, name: str, function: Function) -> None:
    original = getattr(owner, name, None)
    if original is None:
        return
    substitute: Any
    if isinstance(owner, type) and not isinstance(vars(owner).get(name), staticmethod):
        substitute = partialmethod(lambda *args, **kwargs: function(original, *args, **kwargs))
    else:  # like the built-in that it stands for, a partial does not become a method when a class holds it
        substitute = update_wrapper(partial(function, original), original, updated=())
    setattr(owner, name, substitute)


def _renew_references() -> None:
    """What a module or a class took from `os` or `io` before the substitution would go around it."""
    substitutes = {
        id(function.__wrapped__): function
        for owner in (os, io, shutil)
        for function in vars(owner).values()
        if isinstance(function, partial) and hasattr(function, "__wrapped__")
    }
    for name, loaded in list(sys.modules.items()):
        if type(loaded) is ModuleType and name not in sys.builtin_module_names:  # importlib needs the originals
            renewed = {key: substitutes[id(value)] for key, value in vars(loaded).items() if id(value) in substitutes}
            vars(loaded).update(renewed)
    for module, name in _EARLY_BINDERS:
        if (binder := getattr(sys.modules.get(module), name, None)) is not None:
            for attribute in list(vars(binder)):
                substitute: Any = getattr(io if attribute == "open" else os, attribute, None)
                if getattr(substitute, "__wrapped__", None) is getattr(binder, attribute) is not None:
                    setattr(binder, attribute, staticmethod(substitute))


def _without(kwargs: dict[str, Any], keyword: str) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != keyword}
