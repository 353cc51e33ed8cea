"""Functions that make a call into torch on behalf of the user's line, so that torch's warnings name that line."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

from gradscope.capture.torchapi import internals
from gradscope.process.tracebacks import RELAY_NAME

Relay = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any] | None], Any]

# It must be one line. An empty dict of keywords would be copied, and then searched by torch.
plain_relay: Relay = lambda call, args, kwargs: call(*args, **kwargs) if kwargs else call(*args)  # noqa: E731
_WARNING_GLOBALS = ("__name__", "__warningregistry__")

if sys.version_info >= (3, 12):

    def running_debugger() -> object:
        """None unless a debugger may be running, whose breakpoints would stop again in each relay."""
        return sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID) or sys.gettrace()

else:
    running_debugger = sys.gettrace


class Relays:
    def __init__(self) -> None:
        self._globals_by_file: dict[str, dict[str, Any]] = {}

    def standing_at(self, caller: FrameType) -> Relay:
        """Make a relay that has the caller's file and line.

        It must not hold the caller's globals: they hold nodes, which hold it, in a cycle that the collector cannot see.
        """
        file = caller.f_code.co_filename
        if file not in self._globals_by_file:
            copied = {name: caller.f_globals[name] for name in _WARNING_GLOBALS if name in caller.f_globals}
            self._globals_by_file[file] = {"__builtins__": {**vars(builtins), "__import__": _import}, **copied}
        code = plain_relay.__code__.replace(co_filename=file, co_firstlineno=caller.f_lineno or 1, co_name=RELAY_NAME)
        return FunctionType(code, self._globals_by_file[file])


def _import(name: str, scope: Any = None, local: Any = None, members: Any = (), level: int = 0) -> object:
    """Skip the import of the stamp's module, which torch repeats for each node, and whose result it discards."""
    if name == internals.STAMP_MODULE:
        return None
    return __import__(name, scope, local, members, level)
