"""The candidates for each remedy, best first. A rule reads only evidence and syntax, and leaves the checks to a trial.

Each module of this package registers its rules in one table, `RULES = {SomeRemedy: (first_rule, second_rule)}`.
The first rule makes the change that the remedy's help describes.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterator

from gradscope.remedies.writes import DropInplace
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import AliasRisk, Candidate

Rule = Callable[[RepairContext], Iterator[Candidate]]


@functools.cache
def registered_rules() -> dict[type, tuple[Rule, ...]]:
    rules: dict[type, tuple[Rule, ...]] = {}
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        for remedy, added in getattr(importlib.import_module(module.name), "RULES", {}).items():
            rules[remedy] = (*rules.get(remedy, ()), *added)
    return rules


def candidates(context: RepairContext) -> Iterator[Candidate]:
    if context.statement is None:
        return
    remedy = context.finding.remedy
    # No run shows all that a write is for, such as a saved file. A flag on a layer is rarely set for the write's sake.
    prefers_copy = context.finding.code == "modified-inplace" and not isinstance(remedy, DropInplace)
    doubtful = []
    for rule in registered_rules().get(type(remedy), ()):
        for candidate in rule(context):
            if candidate.alias_risk is AliasRisk.UNKNOWN and prefers_copy:
                doubtful.append(candidate)
            elif candidate.alias_risk is not AliasRisk.OTHERS:
                yield candidate
    yield from doubtful
