"""A finding with its record and its source, and the look-ups that the rules share."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from gradscope.diagnose.evidence import Evidence
from gradscope.findings import Finding, Role, Site
from gradscope.record.facts import Overwrite
from gradscope.record.graph import Graph
from gradscope.record.model import Record
from gradscope.record.places import Span, StackId
from gradscope.remedies import Remedy
from gradscope.remedies.old_graphs import OldGraph, OldGraphRemedy
from gradscope.repair.edits import UnchangedUntil
from gradscope.source.files import FUNCTIONS, called_name
from gradscope.source.syntax import contains

_CALLED = ("forward", "__call__")


@dataclass(frozen=True)
class Siblings:
    """The statements of one block in which two events happen."""

    block: list[ast.stmt]
    first: ast.stmt
    second: ast.stmt

    @property
    def in_order(self) -> bool:
        return self.block.index(self.first) < self.block.index(self.second)

    @property
    def between(self) -> list[ast.stmt]:
        return self.block[self.block.index(self.first) + 1 : self.block.index(self.second)]


class RepairContext:
    def __init__(self, finding: Finding, record: Record, is_whole: bool) -> None:
        self.finding = finding
        remedy = finding.remedy
        self.name = remedy.name if isinstance(remedy, Remedy) else ""  # of what the remedy changes
        self.aliases = remedy.aliases if isinstance(remedy, OldGraphRemedy) else ()
        old = remedy.old if isinstance(remedy, OldGraphRemedy) else None
        self._old = old or OldGraph(Graph([], ()), frozenset())
        self.record = record
        self.is_whole = is_whole  # the run was not cut short, so a trial may well reach the program's last line
        self.evidence = Evidence(record)
        self.source = self.evidence.source
        self.node = self.source.node_at(finding.cause.span if finding.cause else None)
        self.statement = self.source.enclosing(self.node, ast.stmt)

    def site(self, *roles: Role) -> Site | None:
        sites = [site for site in (self.finding.cause, *self.finding.sites) if site is not None]
        return next((site for role in roles for site in sites if site.role == role), None)

    def frames(self, *roles: Role) -> tuple[Span, ...]:
        site = self.site(*roles)
        return site.frames if site else ()

    def call(self, *roles: Role) -> ast.Call | None:
        """The call into torch at a site, even where the site points at a helper's caller."""
        frames = self.frames(*roles)
        node = self.source.node_at(frames[-1]) if frames else None
        return node if isinstance(node, ast.Call) else None

    def statements(self, frames: Iterable[Span]) -> list[ast.stmt]:
        """The statement that each frame is running, outermost first."""
        return list(dict.fromkeys(filter(None, map(self.source.statement_at, frames))))

    def statements_on(self, stacks: Iterable[StackId | None]) -> set[ast.stmt]:
        return set(self.statements({span for stack in set(stacks) for span in self.evidence.stack(stack).frames}))

    def siblings(self, first: Iterable[Span], second: Iterable[Span]) -> Siblings | None:
        """Where two call stacks part."""
        for statement, other in zip(self.statements(first), self.statements(second), strict=False):
            for lifted in self.source.around(statement) if statement is not other else ():
                block = self.source.block_of(lifted)
                if match := next((each for each in block if contains(each, other)), None):
                    return Siblings(block, lifted, match) if match is not lifted else None
        return None

    def end_of_update(self, statement: ast.stmt) -> ast.stmt:
        """The last statement of its block, from this one on, that backpropagates or steps."""
        busy = self.backward_statements | self.step_statements
        later = [
            other for other in self.source.following(statement) if self.holds(other, busy) or self._calls_step(other)
        ]
        return [statement, *later][-1]

    def holds(self, root: ast.AST, statements: set[ast.stmt]) -> bool:
        return any(node in statements for node in ast.walk(root))

    def is_exclusive(self, root: ast.AST) -> bool:
        """Whether no graph that a backward call rightly needs is built, or backpropagated, under this code."""
        return not self.holds(root, self.live_statements | self.backward_statements)

    def returns_of(self, call: ast.Call) -> list[ast.expr]:
        """What a call may return from the user's code, going by names: a function's, or an instance's `forward`."""
        name = called_name(call)
        makers = (
            node for node in self.nodes if isinstance(node, ast.Assign) and name in map(called_name, node.targets)
        )
        classes = {called_name(maker.value) for maker in makers}
        functions = [node for node in self.nodes if isinstance(node, FUNCTIONS) and node.name == name]
        for owner in (node for node in self.nodes if isinstance(node, ast.ClassDef) and node.name in classes):
            functions += [
                statement for statement in owner.body if isinstance(statement, FUNCTIONS) and statement.name in _CALLED
            ]
        returns = (node for function in functions for node in ast.walk(function) if isinstance(node, ast.Return))
        return [returned.value for returned in returns if returned.value is not None]

    def is_made_under(self, depth: int) -> bool:
        """Whether the written tensor was made within the call that this frame of the write is making."""
        overwrite, call = self.overwrite, self.frames("written")[: depth + 1]
        is_result = overwrite is not None and overwrite.slot.startswith("result")
        return is_result and self.frames("saved")[: depth + 1] == call

    def until_fault(self, gradients: bool = True) -> UnchangedUntil:
        """For a patch that changes nothing until the old graph is first used."""
        iteration = (self.finding.iteration or 1) if self.finding.fatal else 2
        return UnchangedUntil(iteration, iteration - 1 if gradients else 0)

    @property
    def graph(self) -> Graph:
        return self._old.graph

    @property
    def survivors(self) -> set[int]:
        return set(self._old.nodes)

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return [node for file in self.source.files() for node in ast.walk(self.source.tree(file))]

    @cached_property
    def overwrite(self) -> Overwrite | None:
        overwrites = [failure.overwrite for failure in self.record.failures]
        overwrites += [hidden.overwrite for hidden in self.record.hidden_writes]
        frames = self.frames("written")
        return next(
            (
                overwrite
                for overwrite in overwrites
                if overwrite and overwrite.write and self.evidence.stack(overwrite.write.stack).frames == frames
            ),
            None,
        )

    @cached_property
    def backward_statements(self) -> set[ast.stmt]:
        return self.statements_on(call.first.stack for call in self.record.calls)

    @cached_property
    def step_statements(self) -> set[ast.stmt]:
        steps = [event.stack for _, event in self.record.timeline if event.kind == "step"]
        return self.statements_on([*steps, *(optimizer.stepped for optimizer in self.record.optimizers)])

    @cached_property
    def live_statements(self) -> set[ast.stmt]:
        if self.finding.code == "stale-graph":
            old = self.survivors
            nodes = [node for at, node in enumerate(self.graph.nodes) if at not in old]
        else:
            graphs = filter(None, map(self.evidence.graph, [*self.evidence.kept_calls, *self.record.backwards]))
            nodes = [node for graph in graphs for node in graph.nodes]
        return self.statements_on(node.stack for node in nodes if node.parameter is None)

    def _calls_step(self, statement: ast.stmt) -> bool:
        """A crash can come before the first step, which the record then lacks."""
        value = statement.value if isinstance(statement, ast.Expr) else None
        return (
            isinstance(value, ast.Call)
            and isinstance(value.func, ast.Attribute)
            and value.func.attr == "step"
            and not value.args
        )
