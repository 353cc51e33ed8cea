"""Which files are the user's, and their text."""

from __future__ import annotations

import linecache
import os
import sys
import sysconfig
from types import FrameType

import torch

from gradscope.process.tracebacks import PACKAGE_FOLDER, RELAY_NAME
from gradscope.record.places import INSTALL_FOLDERS

ROOT_FUNCTION = "run_user_code"
_GENERATED = ("<frozen ", "<eval_with_key>", "<decorator-gen", "<attrs ")


class UserCode:
    def __init__(self, include: tuple[str, ...]) -> None:
        self._include = tuple(f"{package.replace('-', '_')}." for package in include)
        folders = [sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), os.path.dirname(torch.__file__)]
        folders.append(os.path.dirname(os.__file__))  # on Windows, sysconfig may spell it in another case
        self._library_folders = (PACKAGE_FOLDER, *(folder + os.sep for folder in folders))
        self._verdicts: dict[str, bool] = {}
        self._shown: dict[str, str] = {}
        self.sources: dict[str, str] = {}

    def rename(self, filename: str, shown: str) -> None:
        self._shown[filename] = shown
        self._verdicts[filename] = True

    def owns(self, frame: FrameType) -> bool:
        code = frame.f_code
        if code.co_name == RELAY_NAME:
            return False
        if code.co_filename == "<string>":
            # Code with no file belongs to whoever ran it, except for the methods that dataclasses generate.
            caller = frame.f_back
            return code.co_name != "__init__" and caller is not None and self.owns(caller)
        return self.owns_file(code.co_filename, str(frame.f_globals.get("__name__")))

    def owns_class(self, kind: type) -> bool:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        return not isinstance(file, str) or self.owns_file(file, kind.__module__)

    def owns_file(self, file: str, module: str) -> bool:
        verdict = self._verdicts.get(file)
        if verdict is None:
            installed = file.startswith(self._library_folders) or not INSTALL_FOLDERS.isdisjoint(file.split(os.sep))
            generated = file.startswith(_GENERATED) or f"{os.sep}torchinductor_" in file
            generated = generated or _is_temporary_module(file, module)
            verdict = self._verdicts[file] = f"{module}.".startswith(self._include) or not (installed or generated)
        return verdict

    def frames(self, frame: FrameType | None) -> list[FrameType]:
        """The user's frames on a stack, outermost first."""
        return [caller for caller in frames_from(frame) if self.owns(caller)][::-1]

    def file_key(self, filename: str) -> str:
        """The name under which the record holds a file. Its text is taken now, before anyone edits it."""
        key = self._shown.get(filename) or (filename if filename.startswith("<") else os.path.abspath(filename))
        if key not in self.sources:
            text = "".join(linecache.getlines(filename))
            self.sources[key] = text.encode(errors="replace").decode()
        return key


def _is_temporary_module(file: str, module: str) -> bool:
    """Whether a library wrote this module to a temporary file, whose random name no import would find."""
    folder, name = os.path.split(file)
    # Not `gettempdir()`, which would settle the folder before the script has chosen one.
    is_temporary = folder == getattr(sys.modules.get("tempfile"), "tempdir", None)
    return is_temporary and module not in ("", "__main__", "__mp_main__", name.removesuffix(".py"))


def frames_from(frame: FrameType | None) -> list[FrameType]:
    """A stack down to the runner, innermost first."""
    frames = []
    while frame is not None and frame.f_code.co_name != ROOT_FUNCTION:
        frames.append(frame)
        frame = frame.f_back
    return frames
