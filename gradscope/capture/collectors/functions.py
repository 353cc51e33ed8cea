"""What a custom `autograd.Function` takes and returns."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor
from torch.autograd.function import Function

from gradscope.capture.stacks.usercode import UserCode
from gradscope.capture.torchapi import internals
from gradscope.capture.torchapi.guard import suspended
from gradscope.capture.torchapi.internals import AutogradNode
from gradscope.record.facts import FunctionFacts
from gradscope.record.graph import Shape
from gradscope.record.places import Span


class Functions:
    def __init__(self, user: UserCode) -> None:
        self._user = user
        self._returned: dict[int, tuple[Shape | str | None, ...]] = {}  # of the latest node to run, by its id

    def note_entry(self) -> None:
        """Note that a Function's backward is about to run."""
        self._returned = {}

    def note_result(self, node: AutogradNode, result: Any) -> None:
        with suspended():
            self._returned = {id(node): tuple(map(_form, result if isinstance(result, tuple) else (result,)))}

    def facts_of(self, node: AutogradNode) -> FunctionFacts | None:
        facts = self.facts_of_class(internals.custom_function(node))
        if facts is not None:
            facts.outputs = len(internals.output_shapes(node))
            edges = (edge for edge in node.next_functions if edge[0] is not None)
            facts.inputs = tuple(
                _shape_along(next(edges, None)) if needed else None for needed in node.needs_input_grad
            )
            facts.returned = self._returned.get(id(node))
        return facts

    def facts_of_class(self, kind: Any) -> FunctionFacts | None:
        if isinstance(kind, Function):
            kind = type(kind)
        if not (isinstance(kind, type) and issubclass(kind, Function)):
            return None
        backward = kind.backward if kind.vjp is Function.vjp else kind.vjp
        facts = FunctionFacts(kind.__name__, self._span_of(kind.forward), self._span_of(backward))
        facts.takes = _gradients_taken(backward)
        return facts

    def _span_of(self, function: Any) -> Span | None:
        function = inspect.unwrap(function)
        code = getattr(function, "__code__", None)
        if code is None or not self._user.owns_file(code.co_filename, function.__module__):
            return None
        line = code.co_firstlineno
        return Span(self._user.file_key(code.co_filename), line, line, function=code.co_name)


def _gradients_taken(backward: Any) -> tuple[int, int | None]:
    """The least and the most arguments that `backward` accepts after `ctx`."""
    parameters = inspect.signature(backward).parameters.values()
    by_position = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    positional = [parameter for parameter in parameters if parameter.kind in by_position]
    least = max(sum(parameter.default is parameter.empty for parameter in positional) - 1, 0)
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return least, None
    return least, len(positional) - 1


def _form(value: object) -> Shape | str | None:
    if isinstance(value, Tensor):
        return () if value.is_nested else tuple(value.shape)
    return None if value is None else type(value).__name__


def _shape_along(edge: tuple[AutogradNode, int] | None) -> Shape | None:
    if edge is None:
        return None
    node, output = edge
    shapes = internals.output_shapes(node)
    return shapes[output] if output < len(shapes) else None
