"""Finds where training began to diverge, from the losses and gradient norms before a NaN."""

from __future__ import annotations

import ast
import itertools
import math
import statistics
from dataclasses import dataclass

from gradscope.diagnose.evidence import Evidence
from gradscope.record.facts import Nonfinite
from gradscope.record.graph import Backward, Graph
from gradscope.record.places import Span
from gradscope.record.training import Sample
from gradscope.source.files import span_of, targets_of, variables_in
from gradscope.source.syntax import assigned, contains

# These only choose between explanations of a NaN that did happen. No finding rests on them.
JUMP = 30  # times the largest of the calm values before it
STILL_HIGH = 10
DIVERGED = 1e4  # times the value at the start of a steady rise
CALM_SAMPLES = 3
LOOK_BACK = 50


@dataclass(frozen=True)
class Spike:
    iteration: int  # the first with a high value
    quantity: str  # "the loss" or "the gradient norm"
    before: float
    after: float
    sudden: bool  # it jumped after calm iterations, and did not build up


def spike_before(evidence: Evidence, fact: Nonfinite) -> Spike | None:
    """The earliest rise from which training did not recover before this NaN."""
    samples = [sample for sample in evidence.record.samples if sample.iteration < fact.backward.iteration]
    series = {
        "the gradient norm": [(sample.iteration, _norm(sample)) for sample in samples[-LOOK_BACK:]],
        "the loss": [(sample.iteration, sample.loss) for sample in samples[-LOOK_BACK:]],
    }
    found = []
    for quantity, points in series.items():
        known = [(iteration, abs(value)) for iteration, value in points if value]
        if spike := _jump(quantity, known) or _steady_rise(quantity, known):
            found.append(spike)
    return min(found, key=lambda spike: (not spike.sudden, spike.iteration), default=None)


def _norm(sample: Sample) -> float | None:
    return math.hypot(*(norm for norm in sample.gradient_norms.values() if norm is not None))


def _jump(quantity: str, points: list[tuple[int, float]]) -> Spike | None:
    values = [value for _, value in points]
    for index in range(CALM_SAMPLES, len(values)):
        earlier = values[max(index - 10, 0) : index]
        level = max(earlier)
        was_calm = level <= STILL_HIGH * statistics.median(earlier)
        if was_calm and values[index] > JUMP * level and statistics.median(values[index:]) > STILL_HIGH * level:
            is_rising = all(a * 2 < b for a, b in itertools.pairwise(earlier))
            if not is_rising:
                return Spike(points[index][0], quantity, values[index - 1], values[index], sudden=True)
    return None


def _steady_rise(quantity: str, points: list[tuple[int, float]]) -> Spike | None:
    if len(points) < 2:
        return None
    last = points[-1][1]
    lowest = min(range(len(points)), key=lambda index: points[index][1])
    level = statistics.median(value for _, value in points[: lowest + 1])
    if last < DIVERGED * level:
        return None
    calm = max(index for index, (_, value) in enumerate(points) if value <= STILL_HIGH * level)
    return Spike(points[calm + 1][0], quantity, points[calm][1], last, sudden=False)


def batch_line(evidence: Evidence, call: Backward, graph: Graph) -> Span | None:
    """The line of the training loop that gives an iteration its data, as far as the source shows."""
    source, call_frames = evidence.source, evidence.stack(call.stack).frames
    operations = [node for node in graph.nodes if node.order and not node.age]
    if not operations:
        return None
    frames = evidence.stack(min(operations, key=lambda node: node.order).stack).frames
    shared = [found for found in source.loops(call_frames) if found in source.loops(frames)]
    if not shared:
        return frames[min(len(call_frames), len(frames) - 1)] if frames else None
    prefix, loop = shared[-1]
    span = frames[len(prefix)]
    first_use = source.node_at(span)
    if first_use is None or not isinstance(loop, (ast.For, ast.While)):
        return span
    names = {name.partition(".")[0] for name in variables_in(first_use)}
    for statement in loop.body:
        if contains(statement, first_use):
            break
        bound = {name for target in targets_of(statement) for name in assigned(target)} & names
        value = getattr(statement, "value", None)
        if bound and value is not None and not bound & set(variables_in(value)):  # not `x = x.to(device)`
            return span_of(statement, span)
    if isinstance(loop, ast.For) and names & set(assigned(loop.target)):
        return span_of(loop, span)
    return span
