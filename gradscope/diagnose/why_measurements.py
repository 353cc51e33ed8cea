"""The measurements in an answer of `gradscope why`, in words and as plain data. No finding rests on them."""

from __future__ import annotations

import math
from typing import Any

from gradscope.diagnose.evidence import Evidence, readable
from gradscope.diagnose.gradient_path import JOIN, Factor, GradientPath, PathStep, gradient_path
from gradscope.diagnose.phrases import listed
from gradscope.diagnose.reach import terms_reaching
from gradscope.quantities import counted
from gradscope.record.flow import Jump, Norm
from gradscope.record.graph import ParameterId
from gradscope.record.modules import parameters_by_module, relative_updates, total_norm
from gradscope.record.parameters import last_norm
from gradscope.record.places import StackId
from gradscope.record.rates import GroupRate, rate_of

Line = tuple[str, str]  # topic and text

MOST_TERMS = 6
MOST_FACTORS = 3
MOST_PLACES = 3
MOST_WAYPOINTS = 4  # between the loss and the parameter
MOST_ACTIVATIONS = 2
MOST_SPIKES = 3
MOST_GROUPS = 4


class Measurements:
    """Of some parameters that fare alike."""

    def __init__(self, evidence: Evidence, group: list[ParameterId]) -> None:
        self._evidence = evidence
        self._group = group
        reaches = terms_reaching(evidence, set(group))
        self._terms = list(dict.fromkeys(reach.name for reach in reaches if not reach.trains.isdisjoint(group)))
        self._idle_terms = [reach.name for reach in reaches if reach.name not in self._terms]
        latest = [rate_of(evidence.record.rates, index) for index in group]
        self._rates = [rate for rate in evidence.record.rates if any(rate is other for other in latest)]
        self._updates = relative_updates(evidence.record, group)
        self._jumps = [jump for jump in evidence.record.jumps if not jump.norms.keys().isdisjoint(group)]
        self.path = gradient_path(evidence, group)

    def gradient_lines(self) -> list[Line]:
        lines = []
        if self._terms:
            lines.append(("trained by", listed(self._terms, MOST_TERMS)))
        if self._idle_terms:
            lines.append(("reached by", f"{listed(self._idle_terms, MOST_TERMS)}, with no update from that gradient"))
        if self.path:
            lines += _path_lines(self._evidence, self.path)
        return lines + spike_lines(self._evidence, self._jumps)

    def update_lines(self) -> list[Line]:
        lines = [("learning rate", _rate_text(self._evidence, rate, len(self._rates) > 1)) for rate in self._rates]
        lines = list(dict.fromkeys(lines))[:MOST_GROUPS]
        if not self._updates:
            return lines
        (first_iteration, first), (iteration, last) = self._updates[0], self._updates[-1]
        text = f"{last:.2g} of the weights' norm in iteration {iteration:,}"
        if iteration != first_iteration:
            text += f", {first:.2g} in iteration {first_iteration:,}"
        return [*lines, ("update size", text)]

    def data(self) -> dict[str, Any]:
        """docs/why.md describes the keys, and other programs read them."""
        evidence, path = self._evidence, self.path
        norms = {index: last_norm(evidence.record.parameters[index]) for index in self._group}
        measured = {index: norm for index, norm in norms.items() if norm is not None}
        return {
            "parameters": [evidence.parameter_name(index) for index in self._group],
            "trained_by": self._terms,
            "gradient_norm": _finite(total_norm(measured, self._group)),
            "learning_rates": [_rate_data(evidence, rate) for rate in self._rates],
            "relative_updates": [{"iteration": iteration, "size": size} for iteration, size in self._updates],
            "gradient_path": path and _path_data(evidence, path),
            "spikes": [spike_data(evidence, jump) for jump in self._jumps],
        }


def spike_lines(evidence: Evidence, jumps: list[Jump]) -> list[Line]:
    """The largest spikes, in order of time."""
    largest = sorted(jumps, key=lambda jump: -jump.factor)[:MOST_SPIKES]
    lines = []
    for jump in sorted(largest, key=lambda jump: jump.backward.iteration):
        rises = [
            f"{quantity} rose from about {rise[0]:.3g} to {rise[1]:.3g}"
            for quantity, rise in (("the loss", jump.loss), ("the total gradient norm", jump.norm))
            if rise
        ]
        iteration = jump.backward.iteration
        text = f"in iteration {iteration:,} {' and '.join(rises)}"
        if module := _largest_module(evidence, jump):
            text += f"; the largest gradient was in `{module}`"
        lines.append(("spike", f"{text}. To see it: `gradscope graph --iteration {iteration}`"))
    return lines


def spike_data(evidence: Evidence, jump: Jump) -> dict[str, Any]:
    rises = {"loss": jump.loss, "gradient_norm": jump.norm}
    return {
        "iteration": jump.backward.iteration,
        "module": _largest_module(evidence, jump),
        **{name: rise and {"usual": rise[0], "value": rise[1]} for name, rise in rises.items()},
    }


def _rate_text(evidence: Evidence, rate: GroupRate, name_group: bool) -> str:
    first, highest, last = rate.points[0], rate.highest, rate.last
    if all(point.rate == last.rate for point in (*rate.points, highest)):
        text = f"{last.rate:.3g} throughout"
    else:
        parts = [f"{first.rate:.3g} at first"]
        if highest.rate > max(first.rate, last.rate):
            parts.append(f"{highest.rate:.3g} at step {highest.step:,}")
        if rate.zero_since is None:
            parts.append(f"{last.rate:.3g} at the last step")
        else:
            parts.append(f"0 from step {rate.zero_since:,} on")
        text = ", ".join(parts)
    if name_group:
        text += f" (group {rate.group} of `{evidence.optimizer_name(rate.optimizer)}`)"
    return text


def _rate_data(evidence: Evidence, rate: GroupRate) -> dict[str, Any]:
    return {
        "optimizer": evidence.optimizer_name(rate.optimizer),
        "group": rate.group,
        "first": _finite(rate.points[0].rate),
        "highest": _finite(rate.highest.rate),
        "last": _finite(rate.last.rate),
    }


def _largest_module(evidence: Evidence, jump: Jump) -> str | None:
    modules = parameters_by_module(evidence.record)
    norms = {name: norm for name, members in modules.items() if (norm := total_norm(jump.norms, members))}
    return max(norms, key=norms.__getitem__, default=None)


def _path_lines(evidence: Evidence, path: GradientPath) -> list[Line]:
    lines = [("norm on path", f"{_waypoints(evidence, path)}, in iteration {path.flow.backward.iteration:,}")]
    strong = [factor for factor in path.factors() if abs(factor.decades) >= 1][:MOST_FACTORS]
    for factor in sorted(strong, key=lambda factor: factor.decades > 0):
        lines.append(("gained" if factor.decades > 0 else "lost", _factor_text(evidence, factor)))
    zero = path.first_zero()
    blocking = [(step.units.blocked / step.units.total, step) for step in path.steps if step.units]
    blocking.sort(key=lambda pair: -pair[0])
    for share, step in blocking[:MOST_ACTIVATIONS]:
        if share:
            lines.append(("dead units", _units_text(evidence, path, step)))
    if zero is not None and zero.received == 0:
        lines.append(("zero from", f"the gradients that reach {_where(evidence, zero)} add up to zero"))
    elif zero is not None:
        lines.append(("zero from", f"{_where(evidence, zero)} got a gradient and passed on only zeros"))
    return lines


def _waypoints(evidence: Evidence, path: GradientPath) -> str:
    """The norm at the loss, after some of the modules or lines on the way, and at the parameter."""
    stretches: list[tuple[str, Norm]] = []
    for step in path.steps:
        label = readable(evidence.stack(step.stack).module) or f"{step.operation} ({evidence.place(step.stack)})"
        if stretches and stretches[-1][0] == label:
            stretches.pop()
        stretches.append((label, step.passed))
    between = stretches[:-1]
    if len(between) > MOST_WAYPOINTS:
        spacing = (len(between) - 1) / (MOST_WAYPOINTS - 1)
        between = [between[round(position * spacing)] for position in range(MOST_WAYPOINTS)]
    parts = [f"{_norm_text(path.steps[0].received)} at the loss"]
    parts += [f"{_norm_text(norm)} after {label}" for label, norm in between]
    parts.append(f"{_norm_text(path.steps[-1].passed)} at {evidence.parameter_name(path.parameter)}")
    return " -> ".join(parts)


def _factor_text(evidence: Evidence, factor: Factor) -> str:
    places = list(dict.fromkeys(map(evidence.place, factor.stacks)))
    where = ", ".join(places[:MOST_PLACES]) + (", ..." if len(places) > MOST_PLACES else "")
    size = _power_of_ten(factor.decades)
    if factor.operation == JOIN:
        return f"other paths or hooks multiply it by {size}, at {counted(factor.count, 'node')} ({where})"
    if module := readable(evidence.stack(factor.stacks[0]).module):
        where += f"; most in `{module}`" if factor.count > 1 else f", in `{module}`"
    if factor.count == 1:
        return f"`{factor.operation}` multiplies it by {size} ({where})"
    return f"{factor.count:,} `{factor.operation}` operations multiply it by {size} ({where})"


def _units_text(evidence: Evidence, path: GradientPath, step: PathStep) -> str:
    units, call = step.units, path.flow.backward
    assert units is not None
    text = (
        f"{_where(evidence, step)} passed no gradient through {units.blocked:,} of {counted(units.total, 'unit')}"
        f" ({units.blocked / units.total:.0%}) for any sample of the batch"
    )
    first = next(flow for flow in evidence.record.flows if flow.backward.graph == call.graph)
    if first.backward.iteration < call.iteration and step.node in first.units:
        text += f"; {first.units[step.node].blocked:,} in iteration {first.backward.iteration:,}"
    return text


def _where(evidence: Evidence, step: PathStep) -> str:
    module = readable(evidence.stack(step.stack).module)
    return f"`{step.operation}`{f' in `{module}`' if module else ''} at {evidence.place(step.stack)}"


def _norm_text(norm: Norm) -> str:
    return "NaN, inf or unread" if norm is None else f"{norm:.2g}"


def _power_of_ten(decades: float) -> str:
    if abs(decades) < 3:
        return f"{float(f'{10**decades:.2g}'):g}"
    return f"1e{round(decades)}"


def _path_data(evidence: Evidence, path: GradientPath) -> dict[str, Any]:
    steps = [
        {
            "operation": step.operation,
            **_place_data(evidence, step.stack),
            "received": step.received,
            "passed": step.passed,
            "units": step.units and step.units.total,
            "dead_units": step.units and step.units.blocked,
        }
        for step in path.steps
    ]
    factors = [
        {"operation": factor.operation, "count": factor.count, "log10": round(factor.decades, 3)}
        | _place_data(evidence, factor.stacks[0])
        for factor in path.factors()
    ]
    name = evidence.parameter_name(path.parameter)
    return {"parameter": name, "iteration": path.flow.backward.iteration, "steps": steps, "factors": factors}


def _place_data(evidence: Evidence, stack: StackId) -> dict[str, Any]:
    span, module = evidence.span(stack), readable(evidence.stack(stack).module)
    return {"module": module or None, "file": span and span.file, "line": span and span.line}


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
