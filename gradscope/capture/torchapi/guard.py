"""Hides gradscope's own torch work from the function modes, the stamps and the other hooks."""

from __future__ import annotations

import threading
from collections.abc import Callable

from gradscope.capture.torchapi.internals import (
    HAS_MODE_STACK,
    count_dispatch_modes,
    count_modes,
    no_dispatch_modes,
    no_function_modes,
)


class _Suspension(threading.local):
    depth = 0


suspension = _Suspension()
"""While `depth` is not zero, every hook passes its call on and records nothing."""

suspension_listeners: list[Callable[[bool], None]] = []
"""Told when such a block begins and ends, so that what it allocates is not taken for the program's."""


def has_no_modes() -> bool:
    """Whether nothing would see a plain tensor being read, so that `suspended()` can be spared."""
    return HAS_MODE_STACK and not (count_modes() or count_dispatch_modes())


class suspended:
    """Within this block nothing is observed, by gradscope or by the script's own modes."""

    __slots__ = ("_dispatch_modes", "_function_modes")

    def __enter__(self) -> None:
        self._function_modes = no_function_modes()
        self._function_modes.__enter__()
        self._dispatch_modes = None
        if count_dispatch_modes():  # the guard is slow to make
            self._dispatch_modes = no_dispatch_modes()
            self._dispatch_modes.__enter__()
        suspension.depth += 1
        for listener in suspension_listeners:
            listener(True)

    def __exit__(self, *details: object) -> None:
        for listener in suspension_listeners:
            listener(False)
        suspension.depth -= 1
        if self._dispatch_modes is not None:
            self._dispatch_modes.__exit__(*details)
        self._function_modes.__exit__(*details)
