"""Matches the calls in the user's source with the functions that it defines. It goes by names, so it may find more."""

from __future__ import annotations

import ast
from functools import cached_property

from gradscope.source.files import FUNCTIONS, Function, Source, called_name
from gradscope.source.syntax import keyword

_CALLED_THROUGH_INSTANCE = ("forward", "__call__")


class Calls:
    def __init__(self, source: Source) -> None:
        self._source = source

    @cached_property
    def nodes(self) -> list[ast.AST]:
        """Every node of every file."""
        return [node for file in self._source.files() for node in ast.walk(self._source.tree(file))]

    def callees(self, call: ast.Call) -> list[Function]:
        """The functions of that name, and the `forward` or `__call__` of an instance of that name."""
        return self._functions.get(called_name(call), [])

    def callers(self, function: Function) -> list[ast.Call]:
        """A method that instances share, such as `forward`, is found only through instances that the source names."""
        calls = [node for node in self.nodes if isinstance(node, ast.Call) and function in self.callees(node)]
        return [call for call in calls if called_name(call) not in _CALLED_THROUGH_INSTANCE]

    def returns_of(self, call: ast.Call) -> list[ast.expr]:
        """What a call may return from the user's code."""
        nodes = (node for function in self.callees(call) for node in ast.walk(function))
        return [node.value for node in nodes if isinstance(node, ast.Return) and node.value is not None]

    def is_class(self, name: str) -> bool:
        return any(isinstance(node, ast.ClassDef) and node.name == name for node in self.nodes)

    def imported_name(self, node: ast.expr) -> str:
        """`numpy.mean` for `np.mean`. It is empty unless the node's file imports its first part."""
        first, dot, rest = ast.unparse(node).partition(".")
        for statement in ast.walk(self._source.module_of(node)):
            if not isinstance(statement, (ast.Import, ast.ImportFrom)):
                continue
            for alias in statement.names:
                if isinstance(statement, ast.ImportFrom) and (alias.asname or alias.name) == first:
                    return f"{statement.module or ''}.{alias.name}{dot}{rest}"
                if isinstance(statement, ast.Import) and alias.asname == first:
                    return f"{alias.name}{dot}{rest}"
                if isinstance(statement, ast.Import) and not alias.asname and alias.name.partition(".")[0] == first:
                    return f"{first}{dot}{rest}"
        return ""

    @cached_property
    def _functions(self) -> dict[str, list[Function]]:
        functions: dict[str, list[Function]] = {}
        of_instances: dict[str, list[Function]] = {}
        for node in self.nodes:
            if isinstance(node, FUNCTIONS):
                functions.setdefault(node.name, []).append(node)
                owner = self._source.parent(node)
                if isinstance(owner, ast.ClassDef) and node.name in _CALLED_THROUGH_INSTANCE:
                    of_instances.setdefault(owner.name, []).append(node)
        for node in self.nodes:
            if isinstance(node, ast.Assign) and called_name(node.value) in of_instances:
                for name in filter(None, map(called_name, node.targets)):
                    functions.setdefault(name, []).extend(of_instances[called_name(node.value)])
        return functions


def parameters_of(function: Function) -> list[str]:
    return [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]


def argument_for(call: ast.Call, function: Function, parameter: str) -> ast.expr | None:
    positional = (*function.args.posonlyargs, *function.args.args)
    names = [node.arg for node in positional if node.arg not in ("self", "cls")]
    return keyword(call, parameter) or dict(zip(names, call.args, strict=False)).get(parameter)
