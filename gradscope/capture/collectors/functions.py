"""What a custom `autograd.Function` takes and returns."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function

from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.internals import AutogradNode
from gradscope.record.facts import FunctionFacts
from gradscope.record.graph import Shape
from gradscope.record.places import Span

if TYPE_CHECKING:
    from gradscope.capture.session import Session


class Functions:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._returned: tuple[int, tuple[Shape | str | None, ...]] | None = None  # by the node with this id

    def install(self) -> None:
        self._session.patches.wrap(BackwardCFunction, "apply", self._applier, "custom Functions are only partly seen")

    def _applier(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def apply(node: Any, *args: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(node, *args)
            self._returned = None
            result = original(node, *args)
            self._session.guarded(self._note_result, node, result)
            return result

        return apply

    def _note_result(self, node: AutogradNode, result: Any) -> None:
        with internals.unobserved():
            self._returned = id(node), tuple(map(_form, result if isinstance(result, tuple) else (result,)))

    def facts_of(self, node: AutogradNode) -> FunctionFacts | None:
        facts = self.facts_of_class(internals.custom_function(node))
        if facts is not None:
            facts.outputs = len(internals.output_shapes(node))
            edges = iter(edge for edge in node.next_functions if edge[0] is not None)
            facts.inputs = tuple(
                _shape_along(next(edges, None)) if needed else None for needed in node.needs_input_grad
            )
            facts.returned = self._returned[1] if self._returned and self._returned[0] == id(node) else None
        return facts

    def facts_of_class(self, kind: Any) -> FunctionFacts | None:
        kind = type(kind) if isinstance(kind, Function) else kind
        if not (isinstance(kind, type) and issubclass(kind, Function)):
            return None
        backward = kind.vjp if kind.vjp is not Function.vjp else kind.backward
        facts = FunctionFacts(kind.__name__, self._span_of(kind.forward), self._span_of(backward))
        parameters = list(inspect.signature(backward).parameters.values())
        positional = [one for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
        unlimited = any(one.kind is one.VAR_POSITIONAL for one in parameters)
        required = sum(one.default is one.empty for one in positional)
        facts.takes = max(required - 1, 0), None if unlimited else len(positional) - 1
        return facts

    def _span_of(self, function: Any) -> Span | None:
        function = inspect.unwrap(function)
        code = getattr(function, "__code__", None)
        if code is None or not self._session.user.owns_file(code.co_filename, function.__module__):
            return None
        line = code.co_firstlineno
        return Span(self._session.user.file_key(code.co_filename), line, line, function=code.co_name)


def _form(value: object) -> Shape | str | None:
    if isinstance(value, Tensor):
        return () if value.is_nested else tuple(value.shape)
    return None if value is None else type(value).__name__


def _shape_along(edge: tuple[AutogradNode, int] | None) -> Shape | None:
    shapes = internals.output_shapes(edge[0]) if edge else []
    return shapes[edge[1]] if edge and edge[1] < len(shapes) else None
