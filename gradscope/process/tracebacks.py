"""Tells gradscope's frames from the script's, and removes them from tracebacks."""

from __future__ import annotations

import builtins
import os
import sys
import traceback
from types import CodeType, TracebackType
from typing import Any

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
RELAY_NAME = "<gradscope relay>"
DETOUR = "handle_torch_function"
_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())  # from Python 3.11


def is_own(code: CodeType) -> bool:
    return code.co_name == RELAY_NAME or code.co_filename.startswith(PACKAGE_FOLDER)


def print_if_debugging(error: BaseException) -> None:
    """Print the full traceback of an error in gradscope itself, if GRADSCOPE_DEBUG is set."""
    if os.environ.get("GRADSCOPE_DEBUG", "0") not in ("", "0"):
        traceback.print_exception(error, file=sys.__stderr__)


def exception_chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    for link in chain:
        members = link.exceptions if isinstance(link, _GROUP) else ()
        related = (link.__cause__, link.__context__, *members)
        chain += [one for one in related if isinstance(one, BaseException) and all(one is not old for old in chain)]
    return chain


def entries_of(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def hide_own_frames(error: BaseException) -> None:
    for link in exception_chain(error):
        kept: list[TracebackType] = []
        for entry in entries_of(link):
            code = entry.tb_frame.f_code
            if code.co_name == DETOUR and kept and is_own(kept[-1].tb_frame.f_code):
                kept.pop()  # our way to the mode fell back on torch's
            # A function that hands itself to our mode is entered twice.
            if len(kept) > 1 and kept[-1].tb_frame.f_code.co_name == DETOUR and kept[-2].tb_frame.f_code is code:
                del kept[-2:]
            if code.co_name == DETOUR or not is_own(code):
                kept.append(entry)
        following = None
        for entry in [one for one in reversed(kept) if not is_own(one.tb_frame.f_code)]:
            entry.tb_next = following
            following = entry
        BaseException.with_traceback(link, following)  # the exception's class may refuse assignments
