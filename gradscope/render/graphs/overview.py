"""The picture of a whole iteration, grouped by module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from math import ceil, prod

from gradscope.quantities import counted
from gradscope.record.graph import Backward
from gradscope.record.model import Record
from gradscope.render.graphs.calls import Tally
from gradscope.render.graphs.labels import Labeller
from gradscope.render.graphs.modules import is_within
from gradscope.render.graphs.picture import Arrow, ArrowKind, Box, Group, Picture
from gradscope.render.graphs.steps import Step, fold_steps

MOST_BOXES = 300
_COMFORTABLE_BOXES = 36
_MOST_BOXES_UNASKED = 120
_MOST_GRAPHS = 6

_Groups = tuple[Group, ...]
_IsOpen = Callable[[_Groups], bool]


def kept_iterations(record: Record) -> list[int]:
    return sorted({backward.iteration for backward in record.backwards if backward.graph is not None})


class Overview:
    """One iteration, folded once and then drawn with any of its modules open."""

    def __init__(self, record: Record, iteration: int, expand: Sequence[str] = (), *, show_saved: bool = False) -> None:
        self._labeller = Labeller(record, show_saved=show_saved)
        self._expand = expand
        self._remarks: list[str] = []
        self.steps: list[Step] = []

        backwards = [backward for backward in record.backwards if backward.iteration == iteration]
        repeats = Counter(backward.stack for backward in backwards)
        latest = {backward.stack: backward for backward in backwards if backward.graph is not None}
        graphs = [
            (backward, record.graphs[backward.graph]) for backward in latest.values() if backward.graph is not None
        ]
        for number, (backward, graph) in enumerate(graphs[:_MOST_GRAPHS], 1):
            frame = Group(self._frame_label(record, backward, number, repeats[backward.stack]), "plain")
            self.steps += fold_steps(record, graph, iteration, (frame,) if len(backwards) > 1 else (), expand)
        if len(graphs) > _MOST_GRAPHS:
            self._remarks.append(f"Left out: {counted(len(graphs) - _MOST_GRAPHS, 'more backward call')}.")
        if any(graph.truncated for _, graph in graphs):
            self._remarks.append("Nodes far from the root were not recorded.")
        self._title = (
            f"Iteration {iteration}: {counted(sum(step.tally.nodes for step in self.steps), 'operation node')}"
        )
        self._framed = dict.fromkeys(_framed_modules(self.steps))

    def picture(self, depth: int | None = None, limit: int = MOST_BOXES) -> Picture:
        """With `depth` levels of modules open; by default, as many as are comfortable to read."""
        if depth is None and not self._expand:
            limit = min(limit, _MOST_BOXES_UNASKED)
        deepest = max((len(step.modules) for step in self.steps), default=0)
        wanted = deepest if depth is None else min(depth, deepest)
        room = min(limit, _COMFORTABLE_BOXES) if depth is None else limit
        used = wanted
        while used > 1 and len(self._cells(self._open_to(used))) > room:
            used -= 1
        picture = self._draw(self._open_to(used), limit)
        if depth is not None and used < wanted:
            picture.remarks.append(f"Drawn at depth {used}: depth {depth} needs more than {limit} boxes.")
        return picture

    def opened(self, module: str, limit: int) -> Picture:
        """With one module and those around it open, and all others closed."""
        chains = (
            step.modules[: end + 1]
            for step in self.steps
            for end, group in enumerate(step.modules)
            if group.module == module
        )
        around = {group.module for chain in chains for group in chain}
        return self._draw(lambda chain: chain[-1].module in around, limit)

    def modules(self) -> list[str]:
        """Those that can be opened, outermost first."""
        chains = sorted((chain for _, chain in self._framed), key=len)
        return list(dict.fromkeys(chain[-1].module for chain in chains))

    def _frame_label(self, record: Record, backward: Backward, number: int, repeats: int) -> str:
        place = self._labeller.place(record.stacks[backward.stack].span)
        label = f"{number}. {backward.kind} at {place or 'no line of yours'}"
        return label if repeats == 1 else f"{label}, the last of {repeats:,}"

    def _open_to(self, depth: int) -> _IsOpen:
        expanded = {
            group.module
            for step in self.steps
            if any(is_within(group.module, name) for group in step.modules for name in self._expand)
            for group in step.modules
        }
        return lambda chain: len(chain) <= depth or chain[-1].module in expanded

    def _cells(self, is_open: _IsOpen) -> list[tuple[_Groups, Group | None, list[Step]]]:
        """For each box: the modules around it, the module that it stands for, and its steps."""
        cells: dict[object, tuple[_Groups, Group | None, list[Step]]] = {}
        for step in self.steps:
            for end, group in enumerate(step.modules):
                chain = step.modules[: end + 1]
                if (step.frames, chain) not in self._framed:
                    cells[step] = (chain[:-1], None, [step])
                    break
                if not is_open(chain):
                    cells.setdefault((step.frames, chain), (chain[:-1], group, []))[2].append(step)
                    break
            else:
                cells[step] = (step.modules, None, [step])
        return list(cells.values())

    def _draw(self, is_open: _IsOpen, limit: int) -> Picture:
        cells = self._cells(is_open)
        remarks = self._remarks.copy()
        if len(cells) <= limit:
            members = [steps for _, _, steps in cells]
            boxes = [self._box(*cell) for cell in cells]
        else:
            size = ceil(len(cells) / _COMFORTABLE_BOXES)
            starts = range(0, len(cells), size)
            members = [[step for _, _, steps in cells[start : start + size] for step in steps] for start in starts]
            boxes = [self._stretch(steps) for steps in members]
            remarks.append(f"{len(cells):,} boxes would not fit, so neighbours were folded together.")
        for box, steps in zip(boxes, members, strict=True):
            if any(step.is_root for step in steps):
                box.badges["root"] = ""
        return Picture(self._title, boxes, _arrows(boxes, members), remarks)

    def _box(self, around: _Groups, module: Group | None, steps: list[Step]) -> Box:
        if module:
            box = self._labeller.module(Tally.merged([step.tally for step in steps]), module)
            box.repeats = module.repeats * min(step.runs for step in steps)
        else:
            (step,) = steps
            inner = step.modules[len(around) :]
            box = self._labeller.operation(step.tally, ".".join(group.label for group in inner))
            box.repeats = step.runs * prod(group.repeats for group in inner)
        box.groups = (*steps[0].frames, *around)
        return box

    def _stretch(self, steps: list[Step]) -> Box:
        box = self._labeller.fold(Tally.merged([step.tally for step in steps]))
        if all(step.frames == steps[0].frames for step in steps):
            box.groups = steps[0].frames
        return box


def _framed_modules(steps: list[Step]) -> list[tuple[_Groups, _Groups]]:
    """The modules that get a frame. A Linear, which is one box, does not; nor does a ReLU that is used twice."""
    members: dict[tuple[_Groups, _Groups], set[Step]] = {}
    for step in steps:
        for end in range(1, len(step.modules) + 1):
            members.setdefault((step.frames, step.modules[:end]), set()).add(step)
    return [
        (frames, chain)
        for (frames, chain), inside in members.items()
        if len(inside) > 1 and any(step.modules != chain or (step.inputs.keys() & inside) - {step} for step in inside)
    ]


def _arrows(boxes: list[Box], members: list[list[Step]]) -> list[Arrow]:
    box_of = {step: index for index, steps in enumerate(members) for step in steps}
    rank = {step: position for position, step in enumerate(box_of)}
    kinds: dict[tuple[int, int], ArrowKind] = {}
    for step, target in box_of.items():
        for feeder in step.inputs:
            source = box_of[feeder]
            if source == target:
                if boxes[target].repeats > 1 and rank[feeder] >= rank[step]:
                    kinds[source, target] = "loop"
            elif boxes[source].survivor and not boxes[target].survivor:
                kinds[source, target] = "stale"
            elif feeder.tally.first.face.order > step.tally.first.face.order:
                kinds.setdefault((source, target), "loop")
            else:
                kinds[source, target] = "flow"
    return [Arrow(source, target, kind) for (source, target), kind in kinds.items()]
