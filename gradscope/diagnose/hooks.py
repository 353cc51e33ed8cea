"""Finds module hooks that store tensors with their graphs. This is inferred from the source."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradscope.diagnose.evidence import Evidence
from gradscope.record.places import Span, StackId
from gradscope.source.files import Source, called_name, span_of
from gradscope.source.flow import Step, follow

_REGISTRATIONS = ("register_forward_hook", "register_forward_pre_hook", "register_module_forward_hook")


@dataclass(frozen=True)
class CollectingHook:
    span: Span  # of the call that registers it
    store: Step


def collecting_hook(evidence: Evidence, stack: StackId) -> CollectingHook | None:
    """The script's only hook that collects what a module is given or returns, if a module ran at this stack."""
    if not evidence.stack(stack).module:
        return None
    source, hooks = evidence.source, []
    for file in source.files():
        for call in ast.walk(source.tree(file)):
            if isinstance(call, ast.Call) and called_name(call) in _REGISTRATIONS and call.args:
                stores = (
                    step for hook in _functions(source, file, call.args[0]) for step in _stores(source, file, hook)
                )
                if store := next(stores, None):
                    hooks.append(CollectingHook(span_of(call, Span(file, 1, 1)), store))
    if len({hook.store.span for hook in hooks}) == 1:
        return hooks[0]
    return None


def _functions(source: Source, file: str, hook: ast.expr) -> Iterator[ast.FunctionDef]:
    """The functions that an argument may stand for: the one that it names, and those that this one defines."""
    for definition in ast.walk(source.tree(file)):
        if isinstance(definition, ast.FunctionDef) and definition.name == called_name(hook):
            yield from (node for node in ast.walk(definition) if isinstance(node, ast.FunctionDef))


def _stores(source: Source, file: str, hook: ast.FunctionDef) -> Iterator[Step]:
    tensors = {argument.arg for argument in hook.args.args[-2:]} - {"self"}
    for node in ast.walk(hook):
        if isinstance(node, ast.Name) and node.id in tensors:
            flow = follow(source, (span_of(node, Span(file, 1, 1, function=hook.name)),))
            yield from (step for step in flow.steps if step.kind in ("collect", "accumulate"))
