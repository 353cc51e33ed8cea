"""The one way in which capture admits that it dropped a fact."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from gradscope.record.gaps import Gap, GapKind


class GapLog:
    def __init__(self, current_iteration: Callable[[], int]) -> None:
        self._current_iteration = current_iteration
        self._gaps: dict[tuple[GapKind, str], Gap] = {}

    def note(self, kind: GapKind, message: str = "") -> None:
        """Count one dropped fact. With a message, the report tells the user of it."""
        gap = self._gaps.get((kind, message))
        if gap is None:
            self._gaps[kind, message] = Gap(kind, self._current_iteration(), message=message)
        else:
            gap.dropped += 1

    def so_far(self) -> list[Gap]:
        return [replace(gap) for gap in list(self._gaps.values())]
