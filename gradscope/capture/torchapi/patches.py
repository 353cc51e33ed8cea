"""Changes to torch that can be undone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradscope.capture.gaps import GapLog
from gradscope.record.gaps import GapKind


class Patches:
    def __init__(self, gaps: GapLog) -> None:
        self._gaps = gaps
        self._undo: list[Callable[[], object]] = []

    def wrap(
        self, owner: Any, name: str, wrapper: Callable[[Any], Any], loss: str, gap: GapKind = "torch-feature"
    ) -> bool:
        """Replace `owner.name` with `wrapper(original)`. Where it is missing, record the `loss` and go on."""
        if not hasattr(owner, name):
            self._gaps.note(gap, f"this torch has no `{name}`, so {loss}")
            return False
        stored = vars(owner).get(name)
        setattr(owner, name, wrapper(getattr(owner, name)))
        if stored is None:
            self.on_undo(lambda: delattr(owner, name))
        else:
            self.on_undo(lambda: setattr(owner, name, stored))
        return True

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
