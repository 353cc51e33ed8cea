"""Splits a loss into the terms that are added up to make it, under the user's names."""

from __future__ import annotations

import ast
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from gradscope.ops import Trait, of_node
from gradscope.record.graph import Graph, Node
from gradscope.record.places import Stack, StackId
from gradscope.source.files import Source
from gradscope.source.variables import VariableNames

LONGEST_NAME = 40
CONSTANT = "a constant"


@dataclass(frozen=True)
class Term:
    """One addend of a loss. What a loop adds under one name is one term."""

    name: str  # a variable, or else the expression
    nodes: tuple[int, ...]  # whose outputs are added, with their weights applied; empty if the term has no graph
    stack: StackId  # where it is computed, or where it is added if it has no graph
    sums: tuple[int, ...] = ()  # the nodes that add it to the loss; empty if it is the whole loss


@dataclass(frozen=True)
class _Part:
    """A value on the way down from the loss."""

    node: int
    adder: int | None = None
    operand: ast.expr | None = None  # as the addition spells it
    groups: tuple[tuple[str, int, int | None], ...] = ()  # the named sums around it: name, node and adder
    totals: frozenset[str] = field(default_factory=frozenset)  # the names of the sums around it
    name: str = ""
    is_constant: bool = False


def split_loss(graph: Graph, stacks: Sequence[Stack], source: Source, *, finest: bool = False) -> list[Term]:
    """The terms of the loss at a graph's roots, in the order of the sum. A loss that is no sum is its only term.

    A named sum such as `kl = a.sum() - b.sum()` stays whole, unless a part has its own name or `finest` is set.
    A constant is listed only if it was computed from something that had a graph.
    """
    return _Splitter(graph, stacks, source).terms(finest)


def sides_of(addition: ast.AST | None) -> list[ast.expr]:
    """The two expressions that an operator joins; none for other syntax."""
    if isinstance(addition, ast.BinOp):
        return [addition.left, addition.right]
    if isinstance(addition, ast.AugAssign):
        return [addition.target, addition.value]
    return []


def is_single_number(node: Node) -> bool:
    """Whether a node's result has one element. An unknown shape counts as such."""
    return node.shape is None or math.prod(node.shape) == 1


def only_weighs(node: Node) -> bool:
    """Whether a node scales, reduces or rearranges its one input, so that a sum below it is still a sum."""
    op = of_node(node.op)
    if len(node.inputs) != 1:
        return False
    if op.name in ("mul", "div", "sum", "mean", "neg", "to_copy"):
        return True
    return op.has(Trait.ADDITIVE | Trait.VIEW | Trait.REARRANGES)


class _Splitter:
    def __init__(self, graph: Graph, stacks: Sequence[Stack], source: Source) -> None:
        self._nodes = graph.nodes
        self._roots = graph.roots
        self._stacks = stacks
        self._source = source
        self._names = VariableNames(source, stacks).in_graph(graph)
        self._shortened: dict[str, str] = {}

    def terms(self, finest: bool) -> list[Term]:
        parts = list(self._finest_parts())
        opened: set[int] = set()
        for part in parts:
            around = part.groups if finest or part.name or part.is_constant else part.groups[:-1]
            opened.update(node for _, node, _ in around)
        merged: dict[str, Term] = {}
        for part in parts:
            term = self._term_of(part, opened)
            first = merged.setdefault(term.name, term)
            nodes, sums = dict.fromkeys(first.nodes + term.nodes), dict.fromkeys(first.sums + term.sums)
            merged[term.name] = replace(first, nodes=tuple(nodes), sums=tuple(sums))
        return list(merged.values())

    def _finest_parts(self) -> Iterator[_Part]:
        pending = [_Part(root) for root in reversed(self._roots)]
        seen = set()
        while pending:
            part = pending.pop()
            if part.is_constant:
                yield part
            elif part.node not in seen:
                seen.add(part.node)
                path = self._path_below(part.node)
                names = [name for index in path for name in self._names.get(index, ())[::-1]]
                part = replace(part, name=next((name for name in names if name not in part.totals), ""))
                if self._is_sum(path[-1], part):
                    pending += self._addends(part, path[-1], names)[::-1]
                else:
                    yield part

    def _path_below(self, index: int) -> list[int]:
        """A node, and those below it as far as the first that does more than weigh its input."""
        path = [index]
        while only_weighs(self._nodes[path[-1]]) and not self._adds_constant(path[-1]):
            path.append(self._nodes[path[-1]].inputs[0])
        return path

    def _adds_constant(self, index: int) -> bool:
        node = self._nodes[index]
        if not node.cuts or not is_single_number(node):
            return False
        return len(node.inputs) == 1 and of_node(node.op).has(Trait.ADDITIVE)

    def _is_sum(self, index: int, part: _Part) -> bool:
        node = self._nodes[index]
        op = of_node(node.op)
        if op.name in ("stack", "cat"):
            return all(is_single_number(self._nodes[child]) for child in node.inputs)
        if not op.has(Trait.ADDITIVE):
            return False
        if is_single_number(node):
            return True
        # Terms may be added for each sample and then averaged. A residual connection or the inside of a term is no sum.
        stack, top = self._stacks[node.stack], self._stacks[self._nodes[part.node].stack]
        if stack.library or stack.module != top.module:
            return False
        return part.adder is None or not (part.name or is_single_number(self._nodes[part.adder]))

    def _addends(self, part: _Part, index: int, names: list[str]) -> list[_Part]:
        node, groups = self._nodes[index], part.groups
        if part.name and part.adder is not None:
            groups = (*groups, (part.name, part.node, part.adder))
        totals = part.totals.union(names)
        operands = self._operands(node)
        addends = [
            _Part(child, index, operand, groups, totals) for child, operand in zip(node.inputs, operands, strict=True)
        ]
        if node.cuts and is_single_number(node):
            addends.append(_Part(index, index, None, groups, totals, self._name_of_constant(index), is_constant=True))
        return addends

    def _sides(self, node: Node) -> list[ast.expr]:
        stack = self._stacks[node.stack]
        return [] if stack.library else sides_of(self._source.node_at(stack.span))

    def _operands(self, node: Node) -> Sequence[ast.expr | None]:
        sides = self._sides(node)
        if len(sides) == len(node.inputs):
            return sides
        return [None] * len(node.inputs)

    def _name_of_constant(self, index: int) -> str:
        """The side of an addition that its input with a graph did not come from, where that can be told."""
        node = self._nodes[index]
        child = self._nodes[node.inputs[0]]
        made = [self._source.node_at(span) for span in self._stacks[child.stack].frames]
        names = self._names.get(node.inputs[0], ())
        others = [side for side in self._sides(node) if side not in made and ast.unparse(side) not in names]
        if len(others) == 1 and len(text := ast.unparse(others[0])) <= LONGEST_NAME:
            return text
        return CONSTANT

    def _term_of(self, part: _Part, opened: set[int]) -> Term:
        if part.is_constant:
            return Term(part.name, (), self._nodes[part.node].stack, (part.node,))
        closed = [group for group in part.groups if group[1] not in opened]
        name, node, adder = closed[0] if closed else (self._name_of(part), part.node, part.adder)
        path = self._path_below(node)
        named = next((index for index in path if name in self._names.get(index, ())), node)
        return Term(name, (node,), self._nodes[named].stack, () if adder is None else (adder,))

    def _name_of(self, part: _Part) -> str:
        spelled = "" if part.operand is None else ast.unparse(part.operand)
        if part.name:
            is_field = spelled.startswith((f"{part.name}.", f"{part.name}[")) and "(" not in spelled
            return spelled if is_field else part.name  # `outputs.loss`, where the call gave `outputs`
        span = self._stacks[self._nodes[part.node].stack].span
        if not spelled or spelled in part.totals:
            spelled = self._source.text(span, sys.maxsize)
        if not spelled:
            return "the loss" if part.adder is None else "a term in library code"
        if len(spelled) <= LONGEST_NAME:
            return spelled
        return self._shortened.setdefault(spelled, self._shorten(spelled))

    def _shorten(self, spelled: str) -> str:
        """The start of a long expression, with a number if another term starts alike."""
        short = f"{spelled[: LONGEST_NAME - 1]}…"
        alike = sum(other.startswith(short) for other in self._shortened.values())
        return f"{short} ({alike + 1})" if alike else short
