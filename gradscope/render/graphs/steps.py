"""An iteration's graphs with their repeats folded: the finest level at which a whole iteration is drawn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from math import prod

from gradscope.record.graph import Graph
from gradscope.record.model import Record
from gradscope.render.graphs.calls import Call, Tally, group_calls, name_results
from gradscope.render.graphs.modules import is_within, module_groups
from gradscope.render.graphs.picture import Group
from gradscope.render.wording import range_text

_MOST_UNROLLED = 3  # a line that runs more often in one module is a loop
# All the operations of a library's module have one call stack, so there five views need not be a loop.
_MOST_UNROLLED_IN_LIBRARY = 16


@dataclass(eq=False)
class Step:
    """One call in the source, with all its repeats over time steps and over equal blocks."""

    frames: tuple[Group, ...]  # always open
    modules: tuple[Group, ...]
    tally: Tally
    inputs: dict[Step, None] = field(default_factory=dict)  # an ordered set; a step may feed itself
    is_root: bool = False

    @property
    def runs(self) -> int:
        """How often it ran in each of the blocks that it stands for."""
        return self.tally.calls // prod(group.repeats for group in self.modules)


def fold_steps(
    record: Record, graph: Graph, iteration: int, frames: tuple[Group, ...], expand: Sequence[str]
) -> list[Step]:
    """The steps of one graph, in the order in which they first ran."""
    modules = [stack.module for stack in record.stacks]
    # A module with no others inside can only be expanded into its nodes.
    by_node = {name for name in expand if not any(is_within(other, name) and other != name for other in modules)}
    calls = group_calls(graph, lambda index: index if modules[graph.nodes[index].stack] in by_node else None)
    name_results(calls, graph, record)

    old = [index for index, call in enumerate(calls) if call.face.age]
    new = [index for index, call in enumerate(calls) if not call.face.age]
    parts = [(frames, new)]
    if old:
        parts.append(((*frames, _survivor_group([calls[index] for index in old], iteration)), old))
    members: dict[tuple[tuple[Group, ...], tuple[Group, ...], int], list[int]] = {}
    for outer, indices in parts:
        by_module = _lines_by_module(record, calls, indices)
        contents = {module: _content(record, calls, lines) for module, lines in by_module.items()}
        groups = module_groups(contents, expand)
        for module, lines in by_module.items():
            for position, line in enumerate(lines):
                members.setdefault((outer, groups[module], position), []).extend(line)

    steps: list[Step] = []
    step_of: dict[int, Step] = {}
    for (outer, inner, _), indices in sorted(members.items(), key=lambda item: min(item[1])):
        steps.append(Step(outer, inner, Tally.of([calls[index] for index in sorted(indices)], graph)))
        step_of.update(dict.fromkeys(indices, steps[-1]))
    roots = set(graph.roots)
    for index, call in enumerate(calls):
        step = step_of[index]
        step.is_root |= not roots.isdisjoint(call.nodes)
        for source in call.inputs:
            step.inputs[step_of[source]] = None
    return steps


def _lines_by_module(record: Record, calls: list[Call], indices: list[int]) -> dict[str, list[list[int]]]:
    """For each module, its calls, with the passes of a loop gathered into one list."""
    # As a set of frames, a recursive function has the same call stack at every depth.
    numbers: dict[Hashable, int] = {}
    places = [numbers.setdefault((stack.module, frozenset(stack.frames)), len(numbers)) for stack in record.stacks]
    counts = Counter((places[calls[index].face.stack], calls[index].face.op) for index in indices)
    passes = {place: count for (place, _), count in counts.most_common()}  # of each place's rarest operation
    by_module: dict[str, dict[Hashable, list[int]]] = {}
    for index in indices:
        face = calls[index].face
        module, line = record.stacks[face.stack].module, (places[face.stack], face.op)
        loops = face.order and (passes[line[0]] > _MOST_UNROLLED or counts[line] > _MOST_UNROLLED_IN_LIBRARY)
        by_module.setdefault(module, {}).setdefault(line if loops else index, []).append(index)
    return {module: list(lines.values()) for module, lines in by_module.items()}


def _content(record: Record, calls: list[Call], lines: list[list[int]]) -> Hashable:
    firsts = ((calls[line[0]], len(line)) for line in lines)
    return tuple((call.face.op, record.stacks[call.face.stack].span, call.shape, count) for call, count in firsts)


def _survivor_group(calls: list[Call], iteration: int) -> Group:
    ages = {call.face.age for call in calls}
    ends = (f"iteration {iteration - age}" if age < iteration else "before the loop" for age in (max(ages), min(ages)))
    return Group(range_text(*ends), "survivor")
