"""What gradscope says while the program runs."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"
_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_DOWN_OR_SCROLL, _UP = "\x1bD", "\x1b[A"
_ERASE_LINE = "\x1b[2K"


class Terminal:
    """Writes to the stderr that the process began with, wherever the program points its own."""

    def __init__(self) -> None:
        try:
            self.descriptor = os.dup(2)
        except OSError:
            self.descriptor = os.open(os.devnull, os.O_WRONLY)
        self.interactive = os.isatty(self.descriptor) and os.environ.get("TERM") != "dumb"
        self._showing = False

    def say(self, message: str) -> None:
        self._write(f"gradscope: {message}\n")

    def show_status(self, status: str) -> None:
        pass

    def clear_status(self) -> None:
        pass

    def _write(self, text: str) -> None:
        with suppress(OSError):
            os.write(self.descriptor, text.encode(sys.getfilesystemencoding(), "replace"))
