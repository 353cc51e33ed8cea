"""Carries edits out on a file's bytes. libcst keeps its formatting, comments, encoding and line ends."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Sequence
from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from gradscope.repair import comments
from gradscope.repair.edits import BindDefaults, Decorate, Edit, Replace, SetKeyword
from gradscope.repair.templates import expression_from, parenthesised, statements_from, with_needed_parentheses
from gradscope.source.syntax import contains

Position = tuple[int, int]  # the line, and the column in UTF-8 bytes
_TIGHT_EQUALS = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


class UnfitError(Exception):
    """The code is laid out so that this edit cannot be made cleanly."""


def rewritten(content: bytes, edits: Sequence[Edit]) -> bytes:
    try:
        wrapper = MetadataWrapper(cst.parse_module(content), unsafe_skip_copy=True)
        if wrapper.module.bytes != content:
            raise UnfitError("libcst would not keep the rest of the file as it is")
        result = wrapper.module.visit(_Rewriter(_Index(wrapper), edits)).bytes
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(result)
    except (cst.ParserSyntaxError, cst.CSTValidationError, SyntaxError, UnicodeError, RecursionError) as error:
        raise UnfitError(str(error)) from error
    return result


class _Index:
    """Finds libcst's node for one of `ast`."""

    def __init__(self, wrapper: MetadataWrapper) -> None:
        self._lines = re.split(r"\r\n|\r|\n", wrapper.module.code)
        self._expressions: dict[tuple[Position, Position], cst.CSTNode] = {}
        self._statements: dict[Position, cst.CSTNode] = {}
        ranges = wrapper.resolve(PositionProvider)
        for node, place in ranges.items():
            start, end = place.start, place.end
            if isinstance(node, (cst.Tuple, cst.GeneratorExp)) and node.lpar:  # `ast` counts these parentheses
                start, end = ranges[node.lpar[-1]].start, ranges[node.rpar[0]].end
            first = self._position(start.line, start.column)
            if isinstance(node, cst.BaseExpression):
                self._expressions[first, self._position(end.line, end.column)] = node
            elif isinstance(node, cst.BaseCompoundStatement) or (
                isinstance(node, cst.SimpleStatementLine) and len(node.body) == 1
            ):
                self._statements[first] = node

    def __getitem__(self, node: ast.expr | ast.stmt) -> cst.CSTNode:
        start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
        found = self._statements.get(start) if isinstance(node, ast.stmt) else self._expressions.get((start, end))
        if found is None:
            raise UnfitError(f"line {node.lineno} holds more than one statement")
        return found

    def _position(self, line: int, column: int) -> Position:
        return line, len(self._lines[line - 1][:column].encode()) if line <= len(self._lines) else 0


class _Rewriter(cst.CSTTransformer):
    def __init__(self, index: _Index, edits: Sequence[Edit]) -> None:
        self._index = index
        self._edits: dict[cst.CSTNode, list[Edit]] = {}
        for edit in edits:
            self._edits.setdefault(index[edit.node], []).append(edit)
        self._edited: dict[cst.CSTNode, cst.CSTNode] = {}
        self._removed = [edit.node for edit in edits if isinstance(edit, Replace) and not edit.template]
        self._headings: set[cst.CSTNode] = set()  # removed statements whose comment is about their neighbours too

    def on_visit(self, node: cst.CSTNode) -> bool:
        if isinstance(node, (cst.Module, cst.IndentedBlock)):
            removed = {self._index[statement] for statement in self._removed}
            for at, statement in enumerate(node.body):
                if statement in removed and comments.is_heading(node.body[at:]):
                    self._headings.add(statement)
        return True

    def on_leave(self, original_node: cst.CSTNodeT, updated_node: cst.CSTNodeT) -> Any:
        node = with_needed_parentheses(updated_node, original_node)
        if isinstance(original_node, (cst.Module, cst.IndentedBlock)):
            node = node.with_changes(body=self._block(original_node.body, node.body))
        for edit in self._edits.get(original_node, ()):
            self._edited[original_node] = node
            if isinstance(edit, SetKeyword):
                node = _with_keyword(node, edit.name, edit.value)
            elif isinstance(edit, Decorate):
                node = self._decorated(cst.ensure_type(original_node, cst.FunctionDef), edit, node)
            elif isinstance(edit, BindDefaults):
                added = [cst.Param(cst.Name(name), equal=_TIGHT_EQUALS, default=cst.Name(name)) for name in edit.names]
                node = node.with_changes(params=node.params.with_changes(params=[*node.params.params, *added]))
            elif isinstance(edit.node, ast.expr):
                node = expression_from(edit.template, self._parts(edit))
        self._edited[original_node] = node
        return node

    def _parts(self, edit: Replace) -> list[cst.CSTNode]:
        parts = []
        for original in map(self._index.__getitem__, edit.parts):
            part = self._edited.get(original, original)
            if isinstance(part, cst.BaseStatement):
                part = comments.split_gap(part, original in self._headings)[1]
            parts.append(part)
        return parts

    def _block(self, originals: Sequence[cst.BaseStatement], updated: Sequence[Any]) -> list[cst.BaseStatement]:
        """Blank lines stay where they are, as do headings, and any other comment goes where its statement goes."""
        body: list[Any] = []
        pending: list[cst.EmptyLine] = []
        for original, statement in zip(originals, updated, strict=True):
            edits = [edit for edit in self._edits.get(original, ()) if isinstance(edit, Replace)]
            if len(edits) > 1:
                raise UnfitError("two changes fall on one statement")
            gap, statement = comments.split_gap(statement, original in self._headings)
            new: list[Any] = self._statements(edits[0], statement) if edits else [statement]
            has_comments = any(line.comment for line in (*pending, *gap))
            pending = [*pending, *gap] if has_comments else max(pending, gap, key=len)
            if new:
                body += [new[0].with_changes(leading_lines=[*pending, *new[0].leading_lines]), *new[1:]]
                pending = []
        if originals and not body:
            raise UnfitError("a block would be left empty")
        return body

    def _statements(self, edit: Replace, old: Any) -> list[cst.BaseStatement]:
        new: list[Any] = statements_from(edit.template, self._parts(edit))
        if new and edit.node not in edit.parts:  # reworded, so its comments stay
            new[0] = new[0].with_changes(leading_lines=[*old.leading_lines, *new[0].leading_lines])
            if isinstance(old, cst.SimpleStatementLine) and isinstance(new[0], cst.SimpleStatementLine):
                new[0] = new[0].with_changes(trailing_whitespace=old.trailing_whitespace)
            for merged in reversed(self._removed):
                is_simple = not hasattr(merged, "body") and isinstance(new[0], cst.SimpleStatementLine)
                if is_simple and merged not in edit.parts and any(contains(merged, part) for part in edit.parts):
                    source = self._index[merged]
                    new[0] = comments.with_comments_of(comments.split_gap(source, source in self._headings)[1], new[0])
        return new

    def _decorated(self, original: cst.FunctionDef, edit: Decorate, function: cst.FunctionDef) -> cst.FunctionDef:
        unwanted = None if edit.remove is None else self._index[edit.remove]
        decorators = [decorator for decorator in original.decorators if decorator.decorator is not unwanted]
        added = [cst.Decorator(cst.parse_expression(edit.add))] if edit.add else []
        return function.with_changes(decorators=[*decorators, *added])


def _with_keyword(call: cst.Call, name: str, value: str | None) -> cst.Call:
    args = list(call.args)
    at = next((at for at, arg in enumerate(args) if arg.keyword and arg.keyword.value == name), None)
    if at is not None and value is not None:
        args[at] = args[at].with_changes(value=cst.parse_expression(value))
    elif at is not None:
        dropped = args.pop(at)
        if args and at == len(args):  # the new last argument ends as the old one did
            args[-1] = comments.ending_like(dropped, args[-1], comments.after(args[-1]))
    elif value is not None:
        new = cst.Arg(cst.parse_expression(value), cst.Name(name), _TIGHT_EQUALS)
        if args:
            last = args[-1]
            if isinstance(last.value, cst.GeneratorExp):  # it had the call's own parentheses
                last = last.with_changes(value=parenthesised(last.value))
            new = comments.ending_like(last, new, cst.TrailingWhitespace())
            args[-1] = last.with_changes(
                comma=_separator(call, comments.after(last)), whitespace_after_arg=cst.SimpleWhitespace("")
            )
        args.append(new)
    return call.with_changes(args=args)


def _separator(call: cst.Call, line_end: cst.TrailingWhitespace) -> cst.Comma:
    """A comma like the call's others: followed by a space, or by a new line."""
    model = call.args[-2].comma if len(call.args) > 1 else None
    if isinstance(model, cst.Comma) and isinstance(model.whitespace_after, cst.ParenthesizedWhitespace):
        space = model.whitespace_after.with_changes(first_line=line_end, empty_lines=())
        return cst.Comma(whitespace_after=space)
    if line_end.comment is not None:
        indent = getattr(call.whitespace_before_args, "last_line", cst.SimpleWhitespace("    "))
        return cst.Comma(whitespace_after=cst.ParenthesizedWhitespace(line_end, indent=True, last_line=indent))
    return cst.Comma(whitespace_after=cst.SimpleWhitespace(" "))
