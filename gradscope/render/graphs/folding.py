"""Fold a graph around the calls that a picture keeps."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

_Reach = Callable[[int, int], Hashable]


@dataclass(slots=True)
class Cell:
    """Calls that share a box."""

    calls: list[int]
    inputs: Sequence[int]  # other cells
    side: Hashable  # cells on different sides are never merged


def fold(cells: list[Cell], kept: list[int], needed: int, target: int, limit: int) -> list[Cell]:
    """
    Merge all but the `kept` calls, of which those after the first `needed` are given up to come down to `target`.

    Calls are merged when the same kept calls lie upstream and downstream of them, so that every path between
    kept boxes in the picture is a path in the graph. Only `limit` overrides that.
    """
    cells = _merge(cells, kept, lambda up, down: (up, down))
    while len(cells) > target and len(kept) > needed:
        kept = kept[:-1]
        cells = _merge(cells, kept, lambda up, down: (up, down))
    if len(cells) > limit:
        cells = _merge(cells, kept, lambda _, down: down)
    if len(cells) > limit:
        cells = _merge(cells, kept, lambda _, down: None)
    return cells


def _merge(cells: list[Cell], kept: list[int], reach: _Reach) -> list[Cell]:
    """`cells` come after their inputs, and so do the results."""
    bits = {call: 1 << position for position, call in enumerate(kept)}
    own = [bits.get(cell.calls[0], 0) for cell in cells]
    up, down = own.copy(), own.copy()
    for index, cell in enumerate(cells):
        for source in cell.inputs:
            up[index] |= up[source]
    for index in reversed(range(len(cells))):
        for source in cells[index].inputs:
            down[source] |= down[index]

    members: dict[Hashable, list[int]] = {}
    for index, cell in enumerate(cells):
        members.setdefault(own[index] or (cell.side, reach(up[index], down[index])), []).append(index)
    # Along an edge the kept calls upstream only grow and those downstream only shrink.
    parts = sorted(members.values(), key=lambda part: up[part[0]].bit_count() - down[part[0]].bit_count())
    merged_into = [0] * len(cells)
    for position, part in enumerate(parts):
        for index in part:
            merged_into[index] = position
    return [
        Cell(
            sorted(call for index in part for call in cells[index].calls),
            sorted({merged_into[source] for index in part for source in cells[index].inputs} - {position}),
            cells[part[0]].side,
        )
        for position, part in enumerate(parts)
    ]
