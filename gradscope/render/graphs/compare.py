"""Two iterations side by side."""

from __future__ import annotations

from dataclasses import replace

from gradscope.record.model import Record
from gradscope.record.places import StackId
from gradscope.render.graphs.picture import BadgeKind, Group, Picture

_Operations = set[tuple[StackId, str]]


def comparison(record: Record, first: tuple[int, Picture], second: tuple[int, Picture]) -> Picture:
    """Join the pictures of two iterations. Operations count as the same when their call stacks are."""
    joined = Picture(f"Iteration {first[0]} and iteration {second[0]}", [], [])
    sides: tuple[tuple[tuple[int, Picture], tuple[int, Picture], BadgeKind], ...] = (
        (first, second, "gone"),
        (second, first, "new"),
    )
    for (iteration, picture), (other, _), kind in sides:
        rebuilt = _operations(record, other, made_in=other)
        carried = _operations(record, other, made_in=iteration)
        frame = Group(picture.title, "plain")
        offset = len(joined.boxes)
        for box in picture.boxes:
            own = set(box.tally.operations) if box.tally and not box.survivor else set()
            badges = box.badges.copy()
            if own - rebuilt:
                badges[kind] = "in part" if own & rebuilt else ""
            if own & carried:
                badges["carried"] = f"into iteration {other}"
            joined.boxes.append(replace(box, badges=badges, groups=(frame, *box.groups)))
        joined.arrows += [
            replace(arrow, source=arrow.source + offset, target=arrow.target + offset) for arrow in picture.arrows
        ]
        joined.remarks += [remark for remark in picture.remarks if remark not in joined.remarks]
    if not any(box.survivor or box.badges.keys() - {"root"} for box in joined.boxes):
        joined.remarks.insert(0, "Nothing is new, gone or carried over.")
    return joined


def _operations(record: Record, iteration: int, made_in: int) -> _Operations:
    graphs = {backward.graph for backward in record.backwards if backward.iteration == iteration}
    return {
        (node.stack, node.op)
        for graph in graphs
        if graph is not None
        for node in record.graphs[graph].nodes
        if node.age == iteration - made_in
    }
