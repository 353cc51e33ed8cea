"""Identities that hold across ranks and runs, where indices and line numbers do not."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gradscope.record.graph import Shape
from gradscope.record.model import Record
from gradscope.record.places import Span


class PlaceKey(NamedTuple):
    """A line of source. It survives edits to other lines, and a move of the project to another folder."""

    file: str  # relative to the run's folder; empty for a notebook cell, which gets a new name each time it runs
    text: str
    ordinal: int  # how many earlier lines of the file have the same text


class ParameterKey(NamedTuple):
    name: str
    shape: Shape
    created: PlaceKey | None  # only of a parameter that has no name
    ordinal: int  # how many earlier parameters agree with it in all of the above


class FindingKey(NamedTuple):
    code: str
    place: PlaceKey | None
    name: str  # only of a finding that has no place


def place_key(record: Record, span: Span) -> PlaceKey:
    file = _portable_path(span.file, record.process.directory)
    lines = [line.strip() for line in record.sources.get(span.file, "").split("\n")[: span.line]]
    if not lines or len(lines) < span.line or not lines[-1]:
        return PlaceKey(file, "", span.line)  # the source is unknown
    return PlaceKey(file, lines[-1], lines[:-1].count(lines[-1]))


def parameter_keys(record: Record) -> list[ParameterKey]:
    """A key for each of `record.parameters`."""
    keys = []
    earlier: Counter[ParameterKey] = Counter()
    for parameter in record.parameters:
        created = None
        if not parameter.name and parameter.born is not None and (span := record.stacks[parameter.born].span):
            created = place_key(record, span)
        key = ParameterKey(parameter.name, parameter.shape, created, 0)
        keys.append(key._replace(ordinal=earlier[key]))
        earlier[key] += 1
    return keys


def finding_key(record: Record, code: str, cause: Span | None, names: Sequence[str]) -> FindingKey:
    """Two findings are the same if they have one code and blame one line, however they are worded."""
    if cause is None:
        return FindingKey(code, None, next(iter(names), ""))
    return FindingKey(code, place_key(record, cause), "")


def _portable_path(file: str, directory: str) -> str:
    if not os.path.isabs(file):
        return ""
    return file.removeprefix(os.path.join(directory, ""))
