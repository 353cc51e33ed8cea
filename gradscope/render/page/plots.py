"""The geometry of the plots over the iterations. The template turns it into SVG."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gradscope.findings import Finding
from gradscope.quantities import bytes_text
from gradscope.record.training import Sample

LEFT, RIGHT, TOP, BOTTOM = 58, 388, 22, 150  # the axes, in the coordinates of the template's SVG
_MOST_POINTS = 240
_MOST_SERIES = 6
_MOST_MARKERS = 8

_Points = list[tuple[int, float | None]]  # None is a gap


@dataclass(frozen=True)
class Series:
    name: str
    path: str


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    series: list[Series]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    markers: list[tuple[float, int, Finding]]  # with the finding's number
    gaps: list[float]  # where a value was not finite


def plots(samples: Sequence[Sample], findings: Sequence[Finding]) -> list[Plot]:
    if not samples:
        return []
    live: _Points = [(sample.iteration, sample.live_nodes) for sample in samples]
    held: _Points = [(sample.iteration, sample.held_bytes) for sample in samples]
    loss: _Points = [(sample.iteration, sample.loss) for sample in samples]
    norms: dict[str, _Points] = {}
    for sample in samples:
        for module, norm in sample.gradient_norms.items():
            norms.setdefault(module, []).append((sample.iteration, norm))
    title = "Gradient norm by module"
    if len(norms) > _MOST_SERIES:
        title = f"Gradient norm, {_MOST_SERIES} of {len(norms):,} modules"
    axes = _Axes(samples[0].iteration, samples[-1].iteration, findings)
    drawn = [
        axes.plot("Live nodes", {"": live}, _number, from_zero=True),
        axes.plot("Bytes held by graphs", {"": held}, bytes_text, from_zero=True),
        axes.plot("Loss", {"": loss}, _number),
        axes.plot(title, _spread(norms), _number, logarithmic=True),
    ]
    return [plot for plot in drawn if plot]


class _Axes:
    def __init__(self, first: int, last: int, findings: Sequence[Finding]) -> None:
        numbered = enumerate(findings[:_MOST_MARKERS], 1)
        self._marked = [(item.iteration, number, item) for number, item in numbered if item.iteration is not None]
        # The iteration that failed has no sample of its own.
        ends = [first, last, *(iteration for iteration, _, _ in self._marked)]
        self._first, self._last = min(ends), max(ends)

    def plot(
        self,
        title: str,
        lines: dict[str, _Points],
        text: Callable[[float], str],
        *,
        from_zero: bool = False,
        logarithmic: bool = False,
    ) -> Plot | None:
        values = [value for points in lines.values() for _, value in points if value is not None]
        if not values:
            return None
        logarithmic = logarithmic and max(values) > 0
        low, high = 0 if from_zero else min(values), max(values)
        if logarithmic:
            low = min(value for value in values if value > 0)
        if low == high:
            low, high = sorted((low, 2 * high or 2))

        def y(value: float) -> float:
            if logarithmic:
                return _between(math.log(max(value, low)), math.log(low), math.log(high), BOTTOM, TOP)
            return _between(value, low, high, BOTTOM, TOP)

        middle = math.sqrt(low) * math.sqrt(high) if logarithmic else (low + high) / 2
        iterations = dict.fromkeys(self._first + round((self._last - self._first) * part / 4) for part in range(5))
        gaps = {round(self._x(at)) for points in lines.values() for at, value in points if value is None}
        return Plot(
            title,
            "log scale" if logarithmic else _change([value for points in lines.values() for _, value in points], text),
            [Series(name, self._path(points, y)) for name, points in lines.items()],
            [(self._x(iteration), f"{iteration:,}") for iteration in iterations],
            [(y(value), text(value)) for value in (low, middle, high)],
            [(self._x(iteration), number, finding) for iteration, number, finding in self._marked],
            sorted(gaps),
        )

    def _x(self, iteration: int) -> float:
        return _between(iteration, self._first, self._last, LEFT, RIGHT)

    def _path(self, points: _Points, y: Callable[[float], float]) -> str:
        commands = []
        drawing = False
        for iteration, value in _thinned(points):
            if value is not None:
                at = f"{self._x(iteration)} {y(value)}"
                # A line of no length shows as a dot, so that a lone value is seen.
                commands.append(f"L{at}" if drawing else f"M{at}L{at}")
            drawing = value is not None
        return "".join(commands)


def _between(value: float, low: float, high: float, start: float, end: float) -> float:
    share = (value - low) / (high - low) if high > low else 0.5
    return round(start + share * (end - start), 1)


def _thinned(points: _Points) -> _Points:
    """The lowest and the highest of each stretch, so that no spike is lost."""
    size = math.ceil(2 * len(points) / _MOST_POINTS)
    thinned: _Points = []
    for start in range(0, len(points), size):
        stretch = points[start : start + size]
        known = [(value, iteration) for iteration, value in stretch if value is not None]
        extremes = sorted({(iteration, value) for value, iteration in (min(known), max(known))}) if known else []
        thinned += extremes or stretch[:1]
    return thinned


def _spread(norms: dict[str, _Points]) -> dict[str, _Points]:
    """Of many modules, some that span the range: vanishing gradients matter as much as exploding ones."""
    if len(norms) <= _MOST_SERIES:
        return norms
    ranked = sorted(norms, key=lambda name: -max(math.inf if value is None else value for _, value in norms[name]))
    chosen = (ranked[round(position * (len(ranked) - 1) / (_MOST_SERIES - 1))] for position in range(_MOST_SERIES))
    return {name: norms[name] for name in chosen}


def _change(values: list[float | None], text: Callable[[float], str]) -> str:
    ends = ("✕" if value is None else text(value) for value in (values[0], values[-1]))
    return " → ".join(dict.fromkeys(ends))


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"
