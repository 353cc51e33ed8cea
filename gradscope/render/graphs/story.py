"""The slice of a graph that tells one finding's story."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from gradscope.findings import Annotation, Finding, GraphExcerpt, Highlight, Site
from gradscope.quantities import bytes_text, counted
from gradscope.record.model import Record
from gradscope.render.graphs.calls import Call, Tally, group_calls, name_results
from gradscope.render.graphs.folding import Cell, fold
from gradscope.render.graphs.labels import Labeller
from gradscope.render.graphs.picture import Arrow, ArrowKind, Box, Group, Picture
from gradscope.render.wording import range_text

MOST_BOXES = 60
_TARGET_BOXES = 25
_SMALL_GRAPH = 16  # calls; nothing in it is folded
_FEW_HIGHLIGHTS = 8
_MOST_OF_A_KIND = 3
_MOST_ASIDES = 5
_MOST_SURVIVOR_GROUPS = 4


def story_picture(record: Record, finding: Finding, story: GraphExcerpt) -> Picture:
    asides = story.annotations[:_MOST_ASIDES]
    pointed = [highlight.node for highlight in _leading(story.highlights)]
    pointed = list(dict.fromkeys([*pointed, *(aside.node for aside in asides if aside.node is not None)]))
    sides = _survivor_groups(story)
    calls = _calls_around(story, pointed, sides)
    name_results(calls, story.graph, record)
    owner = {node: index for index, call in enumerate(calls) for node in call.nodes}
    cells = [Cell([index], call.inputs, sides.get(call.nodes[0])) for index, call in enumerate(calls)]

    anchors = [owner[node] for node in pointed]
    roots = [owner[node] for node in story.graph.roots[-_MOST_OF_A_KIND:]]
    needed = list(dict.fromkeys([*anchors, *roots, *_crossings(cells)]))
    kept = list(dict.fromkeys([*needed, *_context(calls, anchors or needed)]))
    cells = fold(cells, kept, len(needed), _TARGET_BOXES - len(asides), MOST_BOXES - 2 * len(asides))

    labeller = Labeller(record)
    current = (Group(f"iteration {story.iteration}", "plain"),) if _spans_iterations(story) else ()
    boxes = []
    for cell in cells:
        tally = Tally.of([calls[index] for index in cell.calls], story.graph)
        box = labeller.operation(tally) if len(cell.calls) == 1 else labeller.fold(tally)
        if tally.saved_bytes and any(aside.kind == "holder" for aside in asides):
            box.lines.append(f"holds {bytes_text(tally.saved_bytes)}")
        box.groups = (Group(str(cell.side), "survivor"),) if cell.side else current
        boxes.append(box)
    cell_of = {call: index for index, cell in enumerate(cells) for call in cell.calls}
    box_of = {node: cell_of[call] for node, call in owner.items()}

    picture = Picture(f"{finding.code}: {finding.title}", boxes, [])
    _mark(picture, story, box_of, cells)
    for node in pointed:
        boxes[box_of[node]].code = labeller.code(record.stacks[story.graph.nodes[node].stack].span)
    picture.arrows = [
        Arrow(source, target, _arrow_kind(boxes[source], boxes[target]))
        for target, cell in enumerate(cells)
        for source in cell.inputs
    ]
    for aside in asides:
        # What is missing from the graph as a whole is missing from its root.
        missed = story.graph.roots[-1] if story.graph.roots and aside.kind == "unused" else None
        target = missed if aside.node is None else aside.node
        _add_aside(picture, aside, None if target is None else box_of[target], labeller)
        if aside.kind == "end":
            _add_stranded(picture, next((site for site in finding.sites if site.role == "needed"), None), labeller)
    if len(story.annotations) > len(asides):
        picture.remarks.append(
            f"Left out: {counted(len(story.annotations) - len(asides), 'more location')} of this kind."
        )
    if any(aside.kind == "holder" for aside in asides):
        picture.remarks.append(
            f"A snapshot of what was held in iteration {story.iteration}, not at the end of the run."
        )
    if story.graph.truncated:
        picture.remarks.append("Nodes far from the root were not recorded.")
    return picture


def _spans_iterations(story: GraphExcerpt) -> bool:
    """Whether the nodes that are not survivors all belong to the story's own iteration, and so can be boxed."""
    nodes = enumerate(story.graph.nodes)
    return bool(story.survivors) and not any(
        node.age and node.inputs and index not in story.survivors for index, node in nodes
    )


def _leading(highlights: Iterable[Highlight]) -> list[Highlight]:
    """Of many, the first and the last of each kind. The rest, like a NaN's spread, mark the box they fall into."""
    by_kind: dict[str, list[Highlight]] = {}
    for highlight in highlights:
        if highlight.kind != "spread" or highlight.label:
            by_kind.setdefault(highlight.kind, []).append(highlight)
    if sum(map(len, by_kind.values())) <= _FEW_HIGHLIGHTS:
        return [highlight for alike in by_kind.values() for highlight in alike]
    return [
        highlight
        for alike in by_kind.values()
        for highlight in dict.fromkeys([*alike[: _MOST_OF_A_KIND - 1], alike[-1]])
    ]


def _survivor_groups(story: GraphExcerpt) -> dict[int, str]:
    """The label of each survivor's frame. Of many frames, those in the middle become one."""
    orders = {label: story.graph.nodes[node].order for node, label in story.survivors.items()}
    if len(orders) <= _MOST_SURVIVOR_GROUPS:
        return story.survivors
    middle = sorted(orders, key=orders.__getitem__)[1:-1]
    merged = dict.fromkeys(middle, range_text(middle[0], middle[-1]))
    return {node: merged.get(label, label) for node, label in story.survivors.items()}


def _calls_around(story: GraphExcerpt, pointed: list[int], sides: dict[int, str]) -> list[Call]:
    """A node that is pointed at stands for its call; a call with several of them is shown node by node."""
    nodes = story.graph.nodes
    per_call = Counter((nodes[node].order, nodes[node].stack) for node in pointed if nodes[node].inputs)

    def variant(index: int) -> int | str | None:
        return index if per_call.get((nodes[index].order, nodes[index].stack), 0) > 1 else sides.get(index)

    calls = group_calls(story.graph, variant, pointed)
    faces = set(pointed)
    for call in calls:
        for node in faces.intersection(call.nodes):
            call.face, call.singled_out = nodes[node], True
            call.shape = call.shape if call.face.shape is None else call.face.shape
    return calls


def _crossings(cells: list[Cell]) -> list[int]:
    """Both ends of the first few edges on which survivors enter the new graph."""
    edges = (
        (source, target)
        for target, cell in enumerate(cells)
        for source in cell.inputs
        if cells[source].side and not cell.side
    )
    return [end for edge in islice(edges, _MOST_OF_A_KIND) for end in edge]


def _context(calls: list[Call], anchors: list[int]) -> list[int]:
    """The calls within two edges of the anchors, nearest first, and one of each line that repeats."""
    if len(calls) <= _SMALL_GRAPH:
        return list(range(len(calls)))
    seen = {(calls[index].face.stack, calls[index].face.op) for index in anchors}
    found: list[int] = []
    ring = anchors
    for _ in range(2):
        inner = set(ring)
        sources = [source for index in ring for source in calls[index].inputs]
        consumers = [index for index, call in enumerate(calls) if not inner.isdisjoint(call.inputs)]
        ring = []
        for index in [*sources, *consumers]:
            line = (calls[index].face.stack, calls[index].face.op)
            if line not in seen:
                seen.add(line)
                ring.append(index)
        found += ring
    return found[:_TARGET_BOXES]


def _mark(picture: Picture, story: GraphExcerpt, box_of: dict[int, int], cells: list[Cell]) -> None:
    boxes = picture.boxes
    for highlight in story.highlights:
        if highlight.node in box_of:
            box = boxes[box_of[highlight.node]]
            box.badges.setdefault(highlight.kind, "" if box.folded else highlight.label)
    # Backward never ran through a graph that ends in a cut.
    for root in () if any(aside.kind == "end" for aside in story.annotations) else story.graph.roots:
        if not boxes[box_of[root]].folded and "held" not in boxes[box_of[root]].badges:
            boxes[box_of[root]].badges["root"] = ""

    # What lies on a path between two places that a NaN reached has passed it on.
    reached = [not {"nonfinite", "spread"}.isdisjoint(box.badges) for box in boxes]
    after, before = reached.copy(), reached.copy()
    for index, cell in enumerate(cells):
        after[index] |= any(after[source] for source in cell.inputs)
    for index in reversed(range(len(cells))):
        for source in cells[index].inputs:
            before[source] |= before[index]
    for index, box in enumerate(boxes):
        if after[index] and before[index] and not reached[index]:
            box.badges["spread"] = ""


def _arrow_kind(source: Box, target: Box) -> ArrowKind:
    if source.survivor and source.groups != target.groups:
        return "stale"
    if not any({"nonfinite", "spread"}.isdisjoint(box.badges) for box in (source, target)):
        return "spread"
    return "flow"


def _add_aside(picture: Picture, aside: Annotation, target: int | None, labeller: Labeller) -> None:
    place = labeller.place(aside.span)
    kind = "cut" if aside.kind == "end" else aside.kind
    box = Box(place, code=labeller.code(aside.span), badges={kind: aside.label}, span=aside.span)
    own = len(picture.boxes)
    picture.boxes.append(box)
    if target is not None:
        ends = (target, own) if aside.kind in ("holder", "end") else (own, target)
        picture.arrows.append(Arrow(*ends, "flow" if aside.kind == "end" else kind))
    if aside.source:
        picture.boxes.append(Box(aside.source, lines=["gets no gradient along this way"]))
        picture.arrows.append(Arrow(own + 1, own))


def _add_stranded(picture: Picture, needed: Site | None, labeller: Labeller) -> None:
    """The line that needed the history, below the cut that was just added."""
    if needed is not None:
        place, code = labeller.place(needed.span), labeller.code(needed.span)
        picture.boxes.append(Box(place, code=code, badges={"failing": needed.label}, span=needed.span))
        picture.arrows.append(Arrow(len(picture.boxes) - 2, len(picture.boxes) - 1, "cut"))
