"""Patches that let go of memory which nothing needs: `no_grad` around an evaluation, and `del` after a last use."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator

from gradscope.diagnose.phrases import listed
from gradscope.memory.context import MemoryContext
from gradscope.repair.edits import SAME_TRAINING, Candidate, inserted_after, without_grad
from gradscope.source.files import FUNCTIONS, Source, targets_of
from gradscope.source.lifetimes import is_local
from gradscope.source.readers import Readers
from gradscope.source.syntax import assigned, contains

_JUMPS = (ast.Return, ast.Raise, ast.Break, ast.Continue)


def no_grad_candidates(context: MemoryContext) -> Iterator[Candidate]:
    """Put the code that builds graphs which are never backpropagated under `torch.no_grad()`."""
    source, evidence = context.source, context.evidence
    training = {call.first.stack for call in context.record.calls}
    training |= {node.stack for _, graph in evidence.kept_graphs for node in graph.nodes if node.order}
    needed = {source.statement_at(span) for stack in training for span in evidence.stack(stack).frames}
    sizes: Counter[ast.stmt] = Counter()
    for allocation in context.abandoned:
        statements = map(source.statement_at, evidence.stack(allocation.stack).frames)
        outermost = next((statement for statement in statements if statement and statement not in needed), None)
        if outermost is not None:
            sizes[outermost] += allocation.size
    chosen = [
        statement
        for statement, size in sizes.most_common()
        if context.is_worth_a_trial(size) and not _may_be_backpropagated(source, statement)
    ]
    if chosen:
        lines = ", ".join(str(line) for line in sorted(statement.lineno for statement in chosen))
        summary = f"run line{'s' if len(chosen) > 1 else ''} {lines} under torch.no_grad()"
        yield Candidate(summary, [edit for statement in chosen for edit in without_grad([statement])], SAME_TRAINING)


def _may_be_backpropagated(source: Source, statement: ast.stmt) -> bool:
    """By code that the trial did not run."""
    inner = [node for node in ast.walk(statement) if isinstance(node, ast.stmt)]
    return bool(Readers(source).backward_calls(inner))


def deletion_candidates(context: MemoryContext) -> Iterator[Candidate]:
    """Delete, after their last uses, the variables that alone keep a large tensor alive."""
    source = context.source
    sizes: Counter[tuple[ast.AST, str]] = Counter()
    for allocation in context.profile.allocations:
        if allocation.saved_by and not allocation.abandoned:
            continue
        for variable in allocation.variables:
            node = source.node_at(variable.scope)
            name = variable.text.partition(".")[0].partition("[")[0]
            if node is not None:
                sizes[source.scope_of(node), name] += allocation.size
    names_by_anchor: dict[ast.stmt, list[str]] = {}
    total = 0
    for (scope, name), size in sizes.most_common():
        if context.is_worth_a_trial(4 * size) and (anchors := _last_uses(source, scope, name)):
            total += size
            for anchor in anchors:
                names_by_anchor.setdefault(anchor, []).append(name)
    if context.is_worth_a_trial(total):
        edits = [inserted_after(anchor, f"del {', '.join(names)}") for anchor, names in names_by_anchor.items()]
        deleted = [name for names in names_by_anchor.values() for name in names]
        yield Candidate(f"delete {listed(deleted)} after the last use", edits, SAME_TRAINING)


def _last_uses(source: Source, scope: ast.AST, name: str) -> list[ast.stmt]:
    """For each assignment of a name, the last statement of its block that mentions it.

    There are none unless those stretches hold every mention, so that no code, run or not, can miss the variable.
    """
    if isinstance(scope, FUNCTIONS) and not is_local(name, scope):
        return []
    mentions = []
    for node in ast.walk(scope):
        if isinstance(node, (ast.Global, ast.Nonlocal)) and name in node.names:
            return []
        if isinstance(node, ast.Name) and node.id == name:
            function = source.enclosing(node, ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.GeneratorExp)
            if function is None or function is scope:
                mentions.append(node)
            elif isinstance(function, ast.GeneratorExp) or not is_local(name, function):
                return []
    mentions.sort(key=lambda node: (node.lineno, node.col_offset))
    anchors = []
    while mentions:
        first = source.around(mentions[0])[0]
        is_read = any(isinstance(node.ctx, ast.Load) and contains(first, node) for node in mentions)
        if is_read or not isinstance(first, ast.Assign) or not any(name in assigned(t) for t in targets_of(first)):
            return []
        while isinstance(outer := source.parent(first), ast.With):  # such as autocast, whose variables live on
            first = outer
        stretch = [first, *source.following(first)]
        using = [statement for statement in stretch if any(contains(statement, node) for node in mentions)]
        inside = [node for node in mentions if any(contains(statement, node) for statement in using)]
        if any(isinstance(node.ctx, ast.Del) for node in inside):
            return []
        mentions = [node for node in mentions if node not in inside]
        is_scope_over = using[-1] is stretch[-1] and source.parent(first) is scope
        if not isinstance(using[-1], _JUMPS) and not is_scope_over:
            anchors.append(using[-1])
    return anchors
