"""What gradscope says while the program runs, without disturbing the line that a progress bar is drawing."""

from __future__ import annotations

import os
import sys
import textwrap
from contextlib import suppress

_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_UP, _DOWN = "\x1b[A", "\x1b[B"
_MAKE_ROOM_BELOW = "\x1bD" + _UP  # scrolls if the cursor is on the last row, and keeps its column
_INSERT_ROW, _ERASE_ROW = "\x1b[L\r", "\x1b[2K"
_SCROLL_ALL_ROWS = "\x1b[r"
_FEWEST_ROWS, _FEWEST_COLUMNS = 4, 20


class Terminal:
    """Writes to the stderr that the process began with, wherever the program points its own."""

    def __init__(self) -> None:
        try:
            self.descriptor = os.dup(2)
        except OSError:
            self.descriptor = os.open(os.devnull, os.O_WRONLY)
        self.interactive = os.name == "posix" and os.isatty(self.descriptor) and os.environ.get("TERM") != "dumb"
        self._status_row: int | None = None

    def say(self, message: str) -> None:
        message = _printable(f"gradscope: {message}")
        size = self._size()
        if size is None:
            self._write(message + "\n")
            return
        for line in textwrap.wrap(message, size.columns - 1, subsequent_indent="  "):  # above the cursor's row
            self._write(_MAKE_ROOM_BELOW + _keeping_cursor(_INSERT_ROW + line) + _DOWN)

    def show_status(self, status: str) -> None:
        """On the bottom row, which is kept out of the scrolling area, as apt does."""
        size = self._size()
        if size is None:
            return
        if size.lines != self._status_row:
            self.clear_status()
            self._write(_MAKE_ROOM_BELOW + _keeping_cursor(f"\x1b[1;{size.lines - 1}r"))
            self._status_row = size.lines
        text = f"gradscope: {status}"[: size.columns - 1]
        self._write(_keeping_cursor(f"\x1b[{size.lines};1H{_ERASE_ROW}{text}"))

    def clear_status(self) -> None:
        if self._status_row is not None:
            self._write(_keeping_cursor(f"{_SCROLL_ALL_ROWS}\x1b[{self._status_row};1H{_ERASE_ROW}"))
            self._status_row = None

    def _size(self) -> os.terminal_size | None:
        """None unless there is a screen to draw on."""
        if not self.interactive:
            return None
        with suppress(OSError):  # not the controlling terminal, so there is no job control to respect
            if os.tcgetpgrp(self.descriptor) != os.getpgrp():
                return None
        try:
            size = os.get_terminal_size(self.descriptor)
        except OSError:
            return None
        return size if size.lines >= _FEWEST_ROWS and size.columns >= _FEWEST_COLUMNS else None

    def _write(self, text: str) -> None:
        with suppress(OSError):
            os.write(self.descriptor, text.encode(sys.getfilesystemencoding(), "replace"))


def _keeping_cursor(commands: str) -> str:
    return _SAVE_CURSOR + commands + _RESTORE_CURSOR


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
