"""A copy-on-write view of the file system: reads fall through to the real files, and writes never do."""

from __future__ import annotations

import errno
import os
import shutil

from gradscope.trial.folders import provide_folder
from gradscope.trial.layout import shadow_path

_MOST_LINKS = 40
_NULL = os.path.normcase(os.path.abspath(os.devnull))
_DEVICES = ("/dev/", "/proc/", "/sys/")


class Shadow:
    """Its methods use the plain file functions, so whoever has replaced those must let these calls through."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._scratch = os.path.dirname(folder) + os.sep
        self._deleted: set[str] = set()

    def is_free(self, real_path: str) -> bool:
        """Whether a write there harms nothing."""
        if real_path.startswith(self._scratch) or "__pycache__" in real_path.split(os.sep):
            return True
        is_device = real_path.startswith(_DEVICES) or os.path.normcase(real_path) == _NULL
        return is_device and not (real_path.startswith("/dev/shm/") and os.path.isfile(real_path))

    def for_reading(self, path: str) -> str:
        """The path itself, unless the trial has written or deleted it."""
        real = _located(path)
        for name in (real, os.path.realpath(real)) if os.path.islink(real) else (real,):
            copy = shadow_path(self._folder, name)
            if self._is_deleted(name) or (os.path.lexists(copy) and not os.path.isdir(name)):
                return copy
        return path

    def for_writing(self, path: str, keep_content: bool) -> str:
        if self.is_free(os.path.realpath(path)):
            return path
        real = self._followed(path)
        if self.is_free(real):
            return real
        if os.path.isdir(real) and not self._is_deleted(real):
            return self._mirrored_folder(real)
        copy = self._prepared(real)
        if keep_content and not os.path.lexists(copy) and self._is_original(real):
            shutil.copy2(real, copy)
        return copy

    def for_creating(self, path: str) -> str:
        """For a folder or a link, whose name must be new."""
        real = _located(path)
        if self.is_free(real):
            return path
        if self._is_original(real):
            raise _error(errno.EEXIST, path)
        return self._prepared(real)

    def for_new_folder(self, path: str) -> str:
        copy = self.for_creating(path)
        if copy != path and os.path.isdir(os.path.dirname(copy)) and not os.path.lexists(copy):
            provide_folder(self._folder, _located(path))
        return copy

    def layers(self, path: str) -> list[str]:
        """The folders whose entries make up this one, the trial's own first."""
        real = os.path.realpath(path)
        copy = shadow_path(self._folder, real)
        if self._is_deleted(real):
            return [copy]
        return [layer for layer in (copy, path) if os.path.isdir(layer)] or [path]

    def hides(self, path: str) -> bool:
        return _located(path) in self._deleted

    def remove(self, path: str) -> None:
        """A file, or a folder with all that it holds."""
        real = _located(path)
        own = real if self.is_free(real) else shadow_path(self._folder, real)
        if os.path.lexists(own):
            _erase(own)
        elif not self._is_original(real):
            raise _error(errno.ENOENT, path)
        if own != real:
            self._deleted.add(real)

    def move(self, source: str, target: str) -> None:
        old, new = _located(source), _located(target)
        if old == new:
            return
        destination = new if self.is_free(new) else self._prepared(new)
        if self.is_free(old):
            os.replace(old, destination)
            return
        own = self._prepared(old)
        if self._is_original(old) and os.path.isdir(old) and not os.path.islink(old):
            shutil.copytree(old, own, symlinks=True, ignore=self._superseded, dirs_exist_ok=True)
        elif self._is_original(old) and not os.path.lexists(own):
            shutil.copy2(old, own, follow_symlinks=False)
        os.replace(own, destination)
        self._deleted.add(old)

    def _followed(self, path: str) -> str:
        """The end of a chain of links, the trial's own among them."""
        real = _located(path)
        for _ in range(_MOST_LINKS):
            copy = shadow_path(self._folder, real)
            link = copy if os.path.lexists(copy) or self._is_deleted(real) else real
            if not os.path.islink(link):
                return real
            real = _located(os.path.join(os.path.dirname(real), os.readlink(link)))
        raise _error(errno.ELOOP, path)

    def _superseded(self, folder: str, names: list[str]) -> list[str]:
        paths = {name: os.path.join(folder, name) for name in names}
        return [name for name, path in paths.items() if self.for_reading(path) != path]

    def _mirrored_folder(self, real: str) -> str:
        copy = shadow_path(self._folder, real)
        os.makedirs(copy, exist_ok=True)
        return copy

    def _prepared(self, real: str) -> str:
        """The copy's path. Its folder exists just when the program would have found the real one."""
        if self._is_original(parent := os.path.dirname(real)):
            self._mirrored_folder(parent)
        return shadow_path(self._folder, real)

    def _is_original(self, real: str) -> bool:
        return os.path.lexists(real) and not self._is_deleted(real)

    def _is_deleted(self, real: str) -> bool:
        while self._deleted and real not in self._deleted and os.path.dirname(real) != real:
            real = os.path.dirname(real)
        return real in self._deleted


def _located(path: str) -> str:
    """Absolute and without links, but for the last part: removing a link does not remove what it points to."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(folder), name)


def _erase(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        for name in os.listdir(path):
            _erase(os.path.join(path, name))
        os.rmdir(path)
    else:
        os.unlink(path)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
