"""Which of a record's parameters a user is shown, and how those with one name are told apart."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from gradscope.record.graph import ParameterId
from gradscope.record.model import Record
from gradscope.record.places import Span, StackId
from gradscope.record.training import Parameter


@dataclass(frozen=True)
class Origin:
    """Where one of several models of the same name was made. A line in a loop makes several."""

    span: Span | None
    models: int


def is_template(parameter: Parameter) -> bool:
    """Such as those of the layer that nn.TransformerEncoder copies and then drops."""
    return not (parameter.name or parameter.optimizers or parameter.gradients) and parameter.used is None


def last_norm(parameter: Parameter) -> float | None:
    """NaN if it was not finite, and None if it was never measured. JSON holds both as null."""
    return math.nan if parameter.last_norm is None and parameter.was_nonfinite else parameter.last_norm


def origins(record: Record) -> dict[ParameterId, Origin]:
    """For the parameters of the models whose variable also named another model."""
    by_variable: dict[str, list[ParameterId]] = {}
    for index, one in enumerate(record.parameters):
        if one.name and (one.model or one.declared):
            by_variable.setdefault(one.model or one.name, []).append(index)
    found: dict[ParameterId, Origin] = {}
    for indices in by_variable.values():
        births = _by_birth(record, indices)
        stacks = [() if born is None else record.stacks[born].frames for born in births]
        for frames, members in zip(stacks, births.values(), strict=True):
            made: Counter[str] = Counter()
            for index in members:
                made[record.parameters[index].name] += record.parameters[index].instances
            if len(births) > 1 or len(made) < len(members):
                found.update(dict.fromkeys(members, Origin(_telling_frame(frames, stacks), max(made.values()))))
    return found


def _by_birth(record: Record, indices: list[ParameterId]) -> dict[StackId | None, list[ParameterId]]:
    """A new model begins where a name repeats, or after the last one has run. Each goes by its first parameter."""
    births: dict[StackId | None, list[ParameterId]] = {}
    members: list[ParameterId] = []
    names: set[str] = set()
    first_use = math.inf
    for index in sorted(indices, key=lambda index: record.parameters[index].born_order):
        one = record.parameters[index]
        if not names or one.name in names or one.born_order > first_use:
            members, names, first_use = births.setdefault(one.born, []), set(), math.inf
        members.append(index)
        names.add(one.name)
        if one.used is not None:
            first_use = min(first_use, one.used_order)
    return births


def _telling_frame(frames: tuple[Span, ...], stacks: list[tuple[Span, ...]]) -> Span | None:
    """The outermost line that no other model's birth passed through."""
    for depth, span in enumerate(frames, 1):
        if sum(other[:depth] == frames[:depth] for other in stacks) == 1:
            return span
    return frames[-1] if frames else None
