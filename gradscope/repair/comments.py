"""Decides where the user's comments go when the code around them changes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import libcst as cst

_WORD = re.compile(r"[a-z]{4,}")


def is_heading(statements: Sequence[Any]) -> bool:
    """Whether the comment above the first statement speaks of those that follow it in the same paragraph."""
    first = split_gap(statements[0], False)[1]
    comment = " ".join(line.comment.value for line in first.leading_lines)
    paragraph = takewhile(lambda statement: not statement.leading_lines, statements[1:])
    others = {word for statement in paragraph for word in _words(statement)}
    return bool(set(_WORD.findall(comment.lower())) & (others - _words(first.with_changes(leading_lines=()))))


def split_gap(statement: Any, has_heading: bool) -> tuple[list[cst.EmptyLine], Any]:
    """The lines above a statement that stay in their place, and the statement with the comments that are its own."""
    lines = list(statement.leading_lines)
    end = max((at + 1 for at, line in enumerate(lines) if line.comment is None or has_heading), default=0)
    return lines[:end], statement.with_changes(leading_lines=lines[end:])


def with_comments_of(merged: Any, statement: Any) -> Any:
    """The statement, with the comments of an earlier one that it has taken in."""
    lines = list(merged.leading_lines)
    trailing = merged.trailing_whitespace
    if trailing.comment is not None and statement.trailing_whitespace.comment is None:
        statement = statement.with_changes(trailing_whitespace=trailing)
    elif trailing.comment is not None:
        lines.append(cst.EmptyLine(comment=trailing.comment))
    return statement.with_changes(leading_lines=[*lines, *statement.leading_lines])


def after(argument: cst.Arg) -> cst.TrailingWhitespace:
    """The end of an argument's line, with its comment."""
    space = _space_after(argument)
    if isinstance(space, cst.ParenthesizedWhitespace):
        return space.first_line
    return cst.TrailingWhitespace()


def ending_like(model: cst.Arg, argument: cst.Arg, line_end: cst.TrailingWhitespace) -> cst.Arg:
    """The argument with the comma and the line break of `model`, and with `line_end` in place of its comment."""
    space = _space_after(model)
    if isinstance(space, cst.ParenthesizedWhitespace):
        space = space.with_changes(first_line=line_end)
    elif line_end.comment is not None:
        return argument  # the comment needs its line break
    if isinstance(model.comma, cst.Comma) and not model.comma.whitespace_after.empty:
        comma = model.comma.with_changes(whitespace_after=space)
        return argument.with_changes(comma=comma, whitespace_after_arg=model.whitespace_after_arg)
    return argument.with_changes(comma=model.comma, whitespace_after_arg=space)


def _space_after(argument: cst.Arg) -> cst.BaseParenthesizableWhitespace:
    if isinstance(argument.comma, cst.Comma) and not argument.comma.whitespace_after.empty:
        return argument.comma.whitespace_after
    return argument.whitespace_after_arg


def _words(statement: cst.CSTNode) -> set[str]:
    return set(_WORD.findall(cst.Module([]).code_for_node(statement).lower()))
