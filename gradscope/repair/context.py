"""A finding with its record and its source, and the look-ups that the rules share."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator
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
from gradscope.repair.edits import Edit, UnchangedUntil, removed
from gradscope.source.calls import Calls, parameters_of
from gradscope.source.files import FUNCTIONS
from gradscope.source.lifetimes import Lifetimes
from gradscope.source.readers import Readers
from gradscope.source.syntax import assigned, binds_globally, contains, reads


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
    """What a rule gets. `node` and `statement` are the syntax at the finding's cause."""

    def __init__(self, finding: Finding, record: Record) -> None:
        self.finding = finding
        remedy = finding.remedy
        self.name = remedy.name if isinstance(remedy, Remedy) else ""  # of what the remedy changes
        self.aliases = remedy.aliases if isinstance(remedy, OldGraphRemedy) else ()
        old = remedy.old if isinstance(remedy, OldGraphRemedy) else None
        self._old = old or OldGraph(Graph([], ()), frozenset())
        self.record = record
        self.evidence = Evidence(record)
        self.source = self.evidence.source
        self.calls = Calls(self.source)
        self.readers = Readers(self.source)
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

    def origins(self, value: ast.expr, steps: int = 4) -> Iterator[ast.expr]:
        """The expression, and those that it may have been assigned, defaulted or returned from."""
        yield value
        if not steps:
            return
        earlier: list[ast.expr] = []
        if isinstance(value, ast.Name):
            past = Lifetimes(self.source).past(value.id, value)
            earlier += [binding.value for binding in past.bindings if isinstance(binding, ast.Assign)]
            if past.from_outside:
                earlier += self._given_outside(value)
        elif isinstance(value, ast.Call):
            earlier += self.calls.returns_of(value)
        for origin in earlier:
            yield from self.origins(origin, steps - 1)

    def unused_name(self, wanted: str, near: ast.AST) -> str:
        """A name for a new variable, which nothing in that file has."""
        taken = {node.id for node in ast.walk(self.source.module_of(near)) if isinstance(node, ast.Name)}
        numbered = (f"{wanted}_{number}" for number in itertools.count(2))
        return next(name for name in itertools.chain([wanted], numbered) if name not in taken)

    def without_import(self, decorator: ast.expr) -> list[Edit]:
        """Removes the import that only this decorator needs."""
        module = self.source.module_of(decorator)
        name = ast.unparse(decorator).partition("(")[0].partition(".")[0]
        if len(reads(module, name)) > 1:
            return []
        imports = [node for node in module.body if isinstance(node, (ast.Import, ast.ImportFrom))]
        return [
            removed(node) for node in imports if len(node.names) == 1 and binds_globally(ast.Module([node], []), name)
        ]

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

    def _given_outside(self, variable: ast.Name) -> list[ast.expr]:
        """The default of a parameter, or the value of a global."""
        function = self.source.scope_of(variable)
        if isinstance(function, FUNCTIONS) and variable.id in parameters_of(function):
            defaults = zip(reversed(function.args.args), reversed(function.args.defaults), strict=False)
            return [default for parameter, default in defaults if parameter.arg == variable.id]
        bindings = (
            statement for statement in self.source.module_of(variable).body if isinstance(statement, ast.Assign)
        )
        return [binding.value for binding in bindings if assigned(binding) == [variable.id]]

    def _calls_step(self, statement: ast.stmt) -> bool:
        """A crash can come before the first step, which the record then lacks."""
        value = statement.value if isinstance(statement, ast.Expr) else None
        return (
            isinstance(value, ast.Call)
            and isinstance(value.func, ast.Attribute)
            and value.func.attr == "step"
            and not value.args
        )
