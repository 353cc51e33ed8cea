"""A candidate patch, as changes to nodes of the user's syntax trees."""

from __future__ import annotations

import ast
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

ALWAYS = sys.maxsize


@dataclass(frozen=True)
class Replace:
    """In `template`, `$0`, `$1`... stand for `parts`, which keep their formatting and the edits inside them.

    A statement may become several, or none.
    """

    node: ast.expr | ast.stmt
    template: str
    parts: tuple[ast.expr | ast.stmt, ...] = ()


@dataclass(frozen=True)
class SetKeyword:
    node: ast.Call
    name: str
    value: str | None  # None removes the argument


@dataclass(frozen=True)
class Decorate:
    node: ast.FunctionDef
    add: str | None = None
    remove: ast.expr | None = None


@dataclass(frozen=True)
class BindDefaults:
    """Gives a lambda a parameter `name=name` for each name."""

    node: ast.Lambda
    names: tuple[str, ...]


Edit = Replace | SetKeyword | Decorate | BindDefaults


@dataclass(frozen=True)
class UnchangedUntil:
    """The last iterations in which the patch must leave the losses, and the gradients, as they were."""

    losses: int
    gradients: int


SAME_TRAINING = UnchangedUntil(ALWAYS, ALWAYS)
SAME_FIRST_LOSS = UnchangedUntil(1, 0)
NEW_LOSSES = UnchangedUntil(0, 0)  # for a patch that is meant to change even the first loss


class AliasRisk(IntEnum):
    """Who would miss a write in place, by the source, if a patch made it go to another tensor."""

    NOBODY = 0
    UNSEEN_CALLERS = 1  # it is an argument, and none of the callers that the source shows would
    UNKNOWN = 2
    OTHERS = 3


@dataclass(frozen=True)
class Candidate:
    summary: str
    edits: Sequence[Edit]
    unchanged: UnchangedUntil
    alias_risk: AliasRisk | None = None  # None: every write still reaches its tensor


def suffixed(node: ast.expr, suffix: str) -> Replace:
    return Replace(node, f"$0{suffix}", (node,))


def renamed(attribute: ast.Attribute, name: str) -> Replace:
    return Replace(attribute, f"$0.{name}", (attribute.value,))


def removed(statement: ast.stmt) -> Replace:
    return Replace(statement, "")


def inserted_after(anchor: ast.stmt, code: str) -> Replace:
    return Replace(anchor, f"$0\n{code}", (anchor,))


def inserted_before(anchor: ast.stmt, code: str) -> Replace:
    return Replace(anchor, f"{code}\n$0", (anchor,))


def moved_after(statements: Sequence[ast.stmt], anchor: ast.stmt) -> list[Edit]:
    return [*map(removed, statements), in_sequence(anchor, [anchor, *statements])]


def moved_before(statements: Sequence[ast.stmt], anchor: ast.stmt) -> list[Edit]:
    return [*map(removed, statements), in_sequence(anchor, [*statements, anchor])]


def in_sequence(place: ast.stmt, statements: Sequence[ast.stmt]) -> Replace:
    return Replace(place, "\n".join(f"${index}" for index in range(len(statements))), tuple(statements))


def without_grad(statements: Sequence[ast.stmt]) -> list[Edit]:
    """Puts neighbouring statements under `torch.no_grad()`."""
    body = "".join(f"\n    ${index}" for index in range(len(statements)))
    return [Replace(statements[0], f"with torch.no_grad():{body}", tuple(statements)), *map(removed, statements[1:])]
