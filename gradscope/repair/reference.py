"""Compares a patch that redirects a write in place with a run in which every write still happens.

The faulty run stops at its first backward call, and a write may be missed only later.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import cached_property

from gradscope.repair.checks import LOSS_TOLERANCE, Check, is_close
from gradscope.repair.edits import AliasRisk
from gradscope.trial.result import Overlay, Trial

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan\b|inf\b)")
# Two runs can agree on a rounded time or size by chance.
_COST = re.compile(r"\b(?:time|elapsed|took|eta)\b|\d ?(?:m?s|secs?|seconds|min|[kmg]i?b)\b|/s\b|\d:\d\d", re.I)
_PRINTED_TOLERANCE = 1e-4
_LOSSES = -1


class Reference:
    def __init__(self, run: Callable[[Overlay, int], Trial], overlay: Overlay | None, limit: int) -> None:
        self._run: Callable[[], Trial | None] = lambda: None if overlay is None else run(overlay, limit)

    @cached_property
    def _first(self) -> Trial | None:
        return self._run()

    @cached_property
    def _second(self) -> Trial | None:
        return self._run()

    def check(self, alias_risk: AliasRisk, after: Trial) -> Check:
        first = self._first
        if first is None or not first.losses:
            return _without_reference(alias_risk, "the program could not be run with the write kept")
        if next(_differences(first, after), None) is not None:
            unsteady = dict(_differences(first, self._second or first))
            if _LOSSES in unsteady:
                return _without_reference(alias_risk, "two runs with the write kept differ")
            for place, difference in _differences(first, after):
                if place not in unsteady:
                    return Check(False, f"other code relies on the write: {difference}")
        if not (_is_complete(first) and _is_complete(after)):
            return _without_reference(alias_risk, "another fault cuts the comparison short")
        count = sum(map(len, first.losses.values()))
        return Check(True, f"the losses are those of a run that keeps the write and copies what is saved ({count})")


def _without_reference(alias_risk: AliasRisk, reason: str) -> Check:
    if alias_risk is AliasRisk.NOBODY:
        return Check(True, "the source shows no other holder of the tensor that was written")
    return Check(False, f"other code may rely on the write, and {reason}")


def _is_complete(trial: Trial) -> bool:
    return not trial.stalled and not any(finding.fatal for finding in trial.alarms)


def _differences(kept: Trial, other: Trial) -> Iterator[tuple[int, str]]:
    """Each with its place among the printed numbers. Once the losses differ, all the rest may."""
    is_whole = _is_complete(kept) and _is_complete(other)
    for rank, losses in kept.losses.items():
        others = other.losses.get(rank, [])
        for (iteration, old), (_, new) in zip(losses, others, strict=False):
            if not is_close(old, new, LOSS_TOLERANCE):
                yield _LOSSES, f"the loss of iteration {iteration} would be {new:.6g}, not {old:.6g}"
                return
        if is_whole and len(losses) != len(others):
            yield _LOSSES, f"there would be {len(others)} backward calls, not {len(losses)}"
            return
    for at, (number, another) in enumerate(zip(_numbers(kept), _numbers(other), strict=False) if is_whole else ()):
        if not is_close(float(number), float(another), _PRINTED_TOLERANCE):
            yield at, f"the program would print {another}, not {number}"


def _numbers(trial: Trial) -> list[str]:
    return [number for line in trial.stdout if not _COST.search(line) for number in _NUMBER.findall(line)]
