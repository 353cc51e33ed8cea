"""The numbers behind the page's plots and its heat map. `plots.js` and `heatmap.js` draw them."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from gradscope.findings import Report
from gradscope.quantities import counted
from gradscope.record.model import Record
from gradscope.record.modules import parameters_by_module, total_norm
from gradscope.record.places import StackId
from gradscope.record.rates import GroupRate
from gradscope.render.sources import Sources
from gradscope.render.wording import printable, shorten

_MOST_CURVES = 8
_MOST_MARKS = 8
_MOST_RATE_CHANGES = 24  # with more, the record may have thinned them, and steps would show rates that were not used
_LONGEST_LABEL = 32
_LOGARITHMIC_FROM = 300  # the ratio of the largest value to the smallest
_BYTE_UNITS = ("B", "KiB", "MiB", "GiB")

Curve = dict[int, float | None]  # by iteration; None is NaN or inf


@dataclass(frozen=True)
class Plot:
    id: str
    title: str
    curves: dict[str, Curve]
    caption: str = ""
    from_zero: bool = False
    stepped: bool = False  # each value holds until the next


@dataclass(frozen=True)
class Mark:
    iteration: int
    label: str
    tone: str  # a severity, or "spike"
    finding: int | None = None


@dataclass(frozen=True)
class HeatMap:
    iterations: list[int]
    names: list[str]
    rows: list[list[float | str | None]]  # "nan" is not finite; None, no gradient


def plots(record: Record) -> list[Plot]:
    samples = record.samples
    norm = {sample.iteration: _total(sample.gradient_norms) for sample in samples if sample.gradient_norms}
    for jump in record.jumps:  # thinning may have dropped it
        if jump.norm:
            norm.setdefault(jump.backward.iteration, jump.norm[1])
    power = min(int(math.log(max([1, *(sample.held_bytes for sample in samples)]), 1024)), len(_BYTE_UNITS) - 1)
    held: Curve = {sample.iteration: sample.held_bytes / 1024**power for sample in samples}
    live: Curve = {sample.iteration: sample.live_nodes for sample in samples}
    if not any(held.values()):
        held = {}
    changes_seldom = all(len(rate.points) <= _MOST_RATE_CHANGES for rate in record.rates)
    found = [
        Plot("loss", "Loss", _losses(record), "as passed to backward, without a GradScaler's scale"),
        Plot("norm", "Gradient norm", {"all parameters": norm}, "before clipping"),
        Plot("rate", "Learning rate", _rates(record), from_zero=True, stepped=changes_seldom),
        Plot(
            "held", "Saved tensors left after each iteration", {_BYTE_UNITS[power]: held}, "estimated", from_zero=True
        ),
        Plot("live", "Live nodes", {"nodes": live}, "after each iteration", from_zero=True),
    ]
    return [plot for plot in found if _values(plot)] if samples else []


def plot_data(plot: Plot) -> dict[str, Any]:
    """A plot as uPlot takes it: one list of iterations, and for each curve a list of as many values."""
    iterations = sorted({iteration for curve in plot.curves.values() for iteration in curve})
    values = _values(plot)
    return {
        "id": plot.id,
        "iterations": iterations,
        "curves": [
            {
                "label": label,
                "values": [curve.get(iteration) for iteration in iterations],
                "nonfinite": [iteration for iteration, value in curve.items() if value is None],
            }
            for label, curve in plot.curves.items()
        ],
        "logarithmic": not plot.from_zero and 0 < _LOGARITHMIC_FROM * min(values) < max(values),
        "fromZero": plot.from_zero,
        "stepped": plot.stepped,
    }


def marks(report: Report) -> list[Mark]:
    """The iterations of the findings, and of the spikes."""
    found = [
        Mark(finding.iteration, str(index + 1), finding.severity, index)
        for index, finding in enumerate(report.findings[:_MOST_MARKS])
        if finding.iteration is not None
    ]
    spikes = sorted({jump.backward.iteration for jump in report.records[0].jumps})
    return found + [Mark(iteration, "spike", "spike") for iteration in spikes]


def steps_by_iteration(record: Record) -> dict[int, int]:
    """The optimizer's steps so far, if the script takes clearly fewer of them than it has iterations."""
    last = record.samples[-1] if record.samples else None
    if last is None or not 0 < 1.5 * last.steps <= last.iteration:
        return {}
    return {sample.iteration: sample.steps for sample in record.samples}


def iteration_note(record: Record) -> str:
    if not steps_by_iteration(record):
        return ""
    last = record.samples[-1]
    return (
        f"An iteration here is one forward and backward pass. The optimizer took {counted(last.steps, 'step')}"
        f" in {counted(last.iteration, 'iteration')}, so each loss is that of one micro-batch, and each"
        " gradient norm that of the sum so far."
    )


def heat_map(record: Record) -> HeatMap | None:
    """The gradient norm of every module that ever had one, in the order of the model."""
    rows: dict[str, list[float | None]] = {}
    if record.norm_samples:
        iterations = [sample.iteration for sample in record.norm_samples]
        for name, members in parameters_by_module(record).items():
            rows[name] = [total_norm(sample.norms, members) for sample in record.norm_samples]
    else:  # a record of format 1 has only the norms of groups of modules
        iterations = [sample.iteration for sample in record.samples]
        for column, sample in enumerate(record.samples):
            for name, norm in sample.gradient_norms.items():
                rows.setdefault(name, [None] * len(iterations))[column] = math.nan if norm is None else norm
    cells = {printable(name): list(map(_cell, row)) for name, row in rows.items() if row.count(None) < len(row)}
    return HeatMap(iterations, list(cells), list(cells.values())) if cells else None


def _cell(norm: float | None) -> float | str | None:
    if norm is None:
        return None
    return float(f"{norm:.3g}") if math.isfinite(norm) else "nan"


def _values(plot: Plot) -> list[float]:
    return [value for curve in plot.curves.values() for value in curve.values() if value is not None]


def _total(norms: dict[str, float | None]) -> float | None:
    finite = [norm for norm in norms.values() if norm is not None]
    return math.hypot(*finite) if len(finite) == len(norms) else None


def _losses(record: Record) -> dict[str, Curve]:
    """One curve for each line that calls backward."""
    by_line: dict[StackId, Curve] = {}
    for sample in record.samples:
        for stack, loss in sample.losses.items():
            by_line.setdefault(stack, {})[sample.iteration] = loss
    if not by_line:
        return {"loss": {sample.iteration: sample.loss for sample in record.samples}}
    for jump in record.jumps:  # it holds the magnitude
        curve = by_line.get(jump.backward.stack, {})
        if jump.loss and all((value or 0) >= 0 for value in curve.values()):
            curve.setdefault(jump.backward.iteration, jump.loss[1])
    stacks = sorted(by_line, key=lambda stack: -len(by_line[stack]))[:_MOST_CURVES]
    return dict(zip(_loss_labels(record, stacks), map(by_line.__getitem__, stacks), strict=True))


def _loss_labels(record: Record, stacks: list[StackId]) -> list[str]:
    """What stands before `.backward`. Equal labels get the outermost line of their call."""
    sources, labels, places = Sources(record), [], []
    for stack in stacks:
        frames = record.stacks[stack].frames
        receiver, found, _ = (sources.expression(frames[-1]) if frames else "").rpartition(".backward(")
        labels.append(shorten(printable(receiver), _LONGEST_LABEL) if found else "loss")
        places.append(sources.short_place(frames[0]) if frames else "")
    counts = Counter(labels)
    return _distinct(
        [f"{label} {place}" if counts[label] > 1 else label for label, place in zip(labels, places, strict=True)]
    )


def _rates(record: Record) -> dict[str, Curve]:
    """One curve for each parameter group, but for those that only repeat an earlier group of their optimizer."""
    groups: list[GroupRate] = []
    for rate in record.rates:
        if not any(other.optimizer == rate.optimizer and other.points == rate.points for other in groups):
            groups.append(rate)
    counts = Counter(rate.optimizer for rate in groups)
    labels, curves = [], []
    for rate in groups[:_MOST_CURVES]:
        optimizer = record.optimizers[rate.optimizer]
        name = printable(optimizer.name or optimizer.kind)
        labels.append(f"{name}, group {rate.group}" if counts[rate.optimizer] > 1 else name)
        points = (*rate.points, rate.highest, rate.last)
        curves.append({point.iteration: point.rate if math.isfinite(point.rate) else None for point in points})
    return dict(zip(_distinct(labels), curves, strict=True))


def _distinct(labels: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    numbered = []
    for label in labels:
        seen[label] += 1
        numbered.append(label if seen[label] == 1 else f"{label} ({seen[label]})")
    return numbered
