"""Follows a measured gradient from the loss to a parameter, and finds where most of it is lost or gained."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradscope.diagnose import graphs
from gradscope.diagnose.evidence import Evidence
from gradscope.ops import node_name
from gradscope.record.flow import Flow, Norm, Units
from gradscope.record.graph import Graph, ParameterId
from gradscope.record.modules import latest_flows
from gradscope.record.places import StackId

JOIN = "other paths"
"""Stands for an operation where gradients are summed on their way into a node, or changed by a tensor's hook."""
_ROUNDING = 0.01


@dataclass(frozen=True)
class PathStep:
    node: int
    operation: str
    stack: StackId
    received: Norm
    passed: Norm  # towards the parameter
    units: Units | None


@dataclass(frozen=True)
class Factor:
    """What all operations of one kind on a path do to the gradient's norm together."""

    operation: str
    count: int
    decades: float  # the logarithm of the factor, which may itself be too small for a float
    stacks: tuple[StackId, ...]  # the strongest first


@dataclass(frozen=True)
class GradientPath:
    flow: Flow
    graph: Graph
    parameter: ParameterId
    steps: list[PathStep]  # from the loss

    def factors(self) -> list[Factor]:
        """The strongest first. Where the gradient is zero or not finite, there is no factor."""
        changes: dict[str, list[tuple[float, StackId]]] = {}
        arriving: Norm = None
        for step in self.steps:
            if arriving and step.received and abs(step.received / arriving - 1) > _ROUNDING:
                changes.setdefault(JOIN, []).append((_decades(arriving, step.received), step.stack))
            if step.received and step.passed:
                changes.setdefault(step.operation, []).append((_decades(step.received, step.passed), step.stack))
            arriving = step.passed
        factors = []
        for operation, parts in changes.items():
            total = sum(decades for decades, _ in parts)
            parts.sort(key=lambda part: -part[0] * total)
            factors.append(Factor(operation, len(parts), total, tuple(dict.fromkeys(stack for _, stack in parts))))
        return sorted(factors, key=lambda factor: -abs(factor.decades))

    def first_zero(self) -> PathStep | None:
        """The step nearest to the loss from which only zeros come."""
        return next((step for step in self.steps if step.passed == 0), None)


def gradient_path(evidence: Evidence, parameters: list[ParameterId]) -> GradientPath | None:
    """The latest measured path to the earliest used of these parameters, which has the most layers above it."""
    facts = evidence.record.parameters
    for parameter in sorted(parameters, key=lambda index: (facts[index].used_order, -len(facts[index].shape))):
        flows = [pair for pair in latest_flows(evidence.record) if _leaf_of(pair[1], parameter) is not None]
        # A line whose gradient is stored says more than one that only passes through, as a penalty's does.
        for flow, graph in sorted(flows, key=lambda pair: pair[0].backward.kind != "backward"):
            if steps := _below_scaling(evidence, _strongest_path(flow, graph, parameter)):
                return GradientPath(flow, graph, parameter, steps)
    return None


def _leaf_of(graph: Graph, parameter: ParameterId) -> int | None:
    return next((index for index, node in enumerate(graph.nodes) if node.parameter == parameter), None)


def _strongest_path(flow: Flow, graph: Graph, parameter: ParameterId) -> list[PathStep]:
    """From the leaf upwards, take the edge that brought the most. It is empty if no gradient was sent to the leaf."""
    users, at = graphs.consumers(graph), _leaf_of(graph, parameter)
    steps: list[PathStep] = []
    while at is not None and len(steps) < len(graph.nodes):
        edges = [
            (user, passed)
            for user in users[at]
            for child, passed in zip(graph.nodes[user].inputs, flow.passed[user], strict=False)
            if child == at
        ]
        if not edges:
            break
        at, passed = max(edges, key=lambda edge: (_strength(edge[1]), _strength(flow.received[edge[0]])))
        node = graph.nodes[at]
        steps.append(PathStep(at, node_name(node.op), node.stack, flow.received[at], passed, flow.units.get(at)))
    return steps[::-1]


def _below_scaling(evidence: Evidence, steps: list[PathStep]) -> list[PathStep]:
    """Leave out a GradScaler's multiplication and what follows it, since all norms are given without its scale."""
    scaling = [index for index, step in enumerate(steps) if "scaler" in evidence.stack(step.stack).within]
    return steps[scaling[-1] + 1 :] if scaling else steps


def _strength(norm: Norm) -> float:
    return math.inf if norm is None else norm


def _decades(before: float, after: float) -> float:
    return math.log10(after) - math.log10(before)
