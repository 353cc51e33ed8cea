"""The user's files: as they were when traced, as a diff, and as written by `--apply`."""

from __future__ import annotations

import difflib
import io
import os
import re
import shutil
import sysconfig
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path

from gradscope.errors import GradscopeError
from gradscope.record.places import INSTALL_FOLDERS
from gradscope.trial.result import Overlay


class Workspace:
    def __init__(self) -> None:
        self._originals: dict[str, bytes] = {}

    def content(self, file: str, overlay: Overlay, traced: str) -> bytes:
        """The bytes of which `traced` is the text."""
        if file in overlay:
            return overlay[file]
        if file not in self._originals:
            content = _read(file)
            if decode_source(content).rstrip("\n") != traced.removeprefix("\ufeff").rstrip("\n"):
                raise _changed(file)
            self._originals[file] = content
        return self._originals[file]

    def original(self, file: str) -> bytes:
        """Of a file that has been patched."""
        return self._originals[file]

    def changed(self, overlay: Overlay) -> Overlay:
        return {file: content for file, content in overlay.items() if content != self._originals[file]}

    def diff(self, overlay: Overlay) -> bytes:
        """In the files' own encodings and line ends, so that `git apply` and `patch -p1` take it."""
        lines: list[bytes] = []
        for file, patched in sorted(overlay.items()):
            name = os.fsencode(shown(file).replace(os.sep, "/"))
            old, new = (io.BytesIO(content).readlines() for content in (self._originals[file], patched))
            tab = b"\t" if re.search(rb"\s", name) else b""  # tells `patch` where the name ends
            lines += difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name + tab, b"b/" + name + tab)
        return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)

    def apply(self, overlay: Overlay) -> None:
        """Every file is checked, and its new text is on disk, before the first is replaced."""
        staged: dict[Path, Path] = {}
        try:
            for file, patched in overlay.items():
                target = Path(file).resolve()  # a link stays a link
                if not os.access(target, os.W_OK):
                    raise GradscopeError(f"cannot write {shown(file)}: it is read-only. Nothing was changed.", 1)
                staged[target] = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
                staged[target].write_bytes(patched)
                shutil.copymode(target, staged[target])
            for file in overlay:
                if _read(file) != self._originals[file]:
                    raise _changed(file)
            for target, temporary in staged.items():
                os.replace(temporary, target)
        except OSError as error:
            raise GradscopeError(f"cannot write {shown(str(target))}: {error.strerror}", 1) from None
        finally:
            for temporary in staged.values():
                with suppress(OSError):
                    temporary.unlink()


def is_own(file: str) -> bool:
    """Installed packages are not, even those that `include` lets a finding blame."""
    path = Path(file).resolve()
    installed = not INSTALL_FOLDERS.isdisjoint(path.parts) or path.is_relative_to(sysconfig.get_path("stdlib"))
    return path.is_file() and not installed


def shown(file: str) -> str:
    with suppress(ValueError):  # on another drive
        return os.path.relpath(file)
    return file


def _read(file: str) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise GradscopeError(f"cannot read {shown(file)}: {error.strerror}", 1) from None


def _changed(file: str) -> GradscopeError:
    return GradscopeError(f"{shown(file)} changed after it was traced, so nothing was written. Run this again.", 1)
