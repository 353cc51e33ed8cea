"""A record's measurements, summed up for each module."""

from __future__ import annotations

import math
import os
from collections import Counter, deque
from collections.abc import Iterable, Mapping

from gradscope.ops import node_name
from gradscope.record.flow import Flow, Norm, Units
from gradscope.record.graph import Graph, ParameterId
from gradscope.record.model import Record
from gradscope.record.parameters import is_template, origins

ORIGIN = " (created at "
_NODES_TO_WEIGHT = 12  # how far from an activation the layer that feeds it is looked for


def parameters_by_module(record: Record) -> dict[str, list[ParameterId]]:
    """The trainable and frozen parameters of each innermost module, in the order of their creation.

    One that sits beside submodules, such as `model.position_embedding`, stands under its own name.
    """
    names = {}
    for index, parameter in enumerate(record.parameters):
        if not is_template(parameter) and (parameter.declared or parameter.optimizers or parameter.moved):
            names[index] = parameter.name.replace("._orig_mod", "")
    containers = {name.rsplit(".", depth)[0] for name in names.values() for depth in range(2, name.count(".") + 1)}
    made = origins(record)
    modules: dict[str, list[ParameterId]] = {}
    for index in sorted(names, key=lambda index: record.parameters[index].born_order):
        module, _, last = names[index].rpartition(".")
        if not module or (module in containers and last not in ("weight", "bias")):
            module = names[index]
        span, born = None, record.parameters[index].born
        if index in made:
            span = made[index].span
        elif not module and born is not None:
            span = record.stacks[born].span
        module = module or "unnamed"
        if span:
            module += f"{ORIGIN}{os.path.basename(span.file)}:{span.line})"
        modules.setdefault(module, []).append(index)
    return modules


def total_norm(norms: Mapping[ParameterId, Norm], parameters: Iterable[ParameterId]) -> float | None:
    """The norm of several gradients together. NaN if one was not finite, and None if none was measured."""
    known = [norms[index] for index in parameters if index in norms]
    if not known:
        return None
    return math.hypot(*(math.nan if norm is None else norm for norm in known))


def relative_updates(record: Record, parameters: list[ParameterId]) -> list[tuple[int, float]]:
    """For each measured iteration, the norm of the update over that of the weights."""
    found = []
    for measured in record.update_sizes:
        sizes = [measured.sizes[index] for index in parameters if index in measured.sizes]
        change, weight = math.hypot(*(size[0] for size in sizes)), math.hypot(*(size[1] for size in sizes))
        if weight:
            found.append((measured.iteration, change / weight))
    return found


def saved_bytes_by_module(record: Record) -> Counter[str]:
    """What each module's own operations saved for backward, in the last kept iteration that has sizes."""
    by_iteration: dict[int, list[int]] = {}
    for call in record.backwards:
        if call.graph is not None:
            by_iteration.setdefault(call.iteration, []).append(call.graph)
    saved: Counter[str] = Counter()
    for iteration in sorted(by_iteration, reverse=True):
        for graph in set(by_iteration[iteration]):
            for node in record.graphs[graph].nodes:
                if size := sum(tensor.size for tensor in node.saved):
                    saved[record.stacks[node.stack].module.replace("._orig_mod", "")] += size
        if saved:
            break
    return saved


def latest_flows(record: Record) -> list[tuple[Flow, Graph]]:
    """The last measured call of each line, the latest first."""
    last = {flow.backward.stack: flow for flow in record.flows}
    flows = sorted(last.values(), key=lambda flow: -flow.backward.iteration)
    return [(flow, record.graphs[flow.backward.graph]) for flow in flows if flow.backward.graph is not None]


def blocked_units_by_parameter(record: Record) -> dict[ParameterId, tuple[str, Units]]:
    """The activation that directly follows a parameter's layer, if some of its units passed no gradient."""
    found: dict[ParameterId, tuple[str, Units]] = {}
    for flow, graph in latest_flows(record):
        for index, units in flow.units.items():
            if units.blocked and (parameter := _nearest_parameter(graph, index)) is not None:
                found.setdefault(parameter, (node_name(graph.nodes[index].op), units))
    return found


def _nearest_parameter(graph: Graph, start: int) -> ParameterId | None:
    pending = deque([start])
    for _ in range(_NODES_TO_WEIGHT):
        if not pending:
            break
        node = graph.nodes[pending.popleft()]
        if node.parameter is not None:
            return node.parameter
        pending += node.inputs
    return None
