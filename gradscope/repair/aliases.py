"""Who else could see a write in place, as far as the source shows."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from itertools import pairwise

from gradscope.repair.context import RepairContext
from gradscope.repair.edits import AliasRisk
from gradscope.source.calls import argument_for, parameters_of
from gradscope.source.files import FUNCTIONS, called_name, is_dotted, targets_of
from gradscope.source.flow import last_word
from gradscope.source.lifetimes import Lifetimes
from gradscope.source.syntax import COLLECTORS, assigned, contains, elements, shared_with, text

_OPERATIONS = ("torch", "torch.nn.functional", "torch.linalg", "torch.fft", "torch.special", "torch.autograd")


def risk_of_rebinding(context: RepairContext, target: ast.expr, write: ast.AST) -> AliasRisk:
    """Who would miss the write, if `target` were bound to a new tensor instead."""
    if not is_dotted(target) or getattr(target, "attr", "") in ("data", "grad", "T", "mT"):
        return AliasRisk.OTHERS
    if not Lifetimes(context.source).is_read_after(text(target), write):
        return AliasRisk.OTHERS  # the write can only be for the sake of another name
    return _Search(context, rebound=(text(target), write)).among(target, write, write)


def risk_of_result(context: RepairContext, tensor: ast.expr, call: ast.AST) -> AliasRisk:
    """Who would miss the write to `tensor`, if only the result of the call showed it."""
    return _Search(context).among(tensor, call, call)


class _Search:
    """Follows a tensor back from a write, through assignments and callers, to the call that made it."""

    def __init__(self, context: RepairContext, rebound: tuple[str, ast.AST] | None = None) -> None:
        self._context = context
        self._lifetimes = Lifetimes(context.source)
        self._rebound = rebound
        self._seen: set[tuple[ast.AST, ast.AST]] = set()

    def among(self, value: ast.expr, place: ast.AST, write: ast.AST) -> AliasRisk:
        """`value` is computed at `place`, and `write` is the code of the same function under which it is written."""
        if (value, write) in self._seen:
            return AliasRisk.NOBODY
        self._seen.add((value, write))
        found = [self._of_variable(shared, place, write) for shared in shared_with(value) if is_dotted(shared)]
        found += [self._of_result(call, place, write) for call in shared_with(value) if isinstance(call, ast.Call)]
        return max(found, default=AliasRisk.NOBODY)

    def _of_result(self, call: ast.Call, place: ast.AST, write: ast.AST) -> AliasRisk:
        """The user's function may return a tensor that it was given, or that it keeps."""
        risk = AliasRisk.NOBODY
        returned = [shared for value in self._context.calls.returns_of(call) for shared in shared_with(value)]
        for variable in filter(is_dotted, returned):
            name, function = text(variable), self._context.source.scope_of(variable)
            past = self._lifetimes.past(name, variable)
            stored = (value for statement in past.statements for _, value in _stores(statement))
            if not isinstance(variable, ast.Name) or any(name in map(text, shared_with(value)) for value in stored):
                return AliasRisk.UNKNOWN
            if past.from_outside:
                argument = argument_for(call, function, name) if isinstance(function, FUNCTIONS) else None
                if argument is None or self.among(argument, place, write) > AliasRisk.UNSEEN_CALLERS:
                    return AliasRisk.UNKNOWN
                risk = AliasRisk.UNSEEN_CALLERS
        return risk

    def _of_variable(self, variable: ast.expr, place: ast.AST, write: ast.AST) -> AliasRisk:
        name = text(variable)
        if (name, write) != self._rebound and self._lifetimes.is_read_after(name, write):
            return AliasRisk.OTHERS
        past = self._lifetimes.past(name, place)
        since = past.statements if place is write else [*past.statements, *self._lifetimes.between(place, write)]
        if self._is_handed_on(name, since, write):
            return AliasRisk.OTHERS
        found = [self._of_binding(name, binding, write) for binding in past.bindings]
        if any(self._is_given_to_object(name, statement) for statement in since):
            found.append(AliasRisk.UNKNOWN)
        if past.from_outside:
            found.append(self._from_outside(name, write))
        return max(found, default=AliasRisk.NOBODY)

    def _of_binding(self, name: str, binding: ast.stmt, write: ast.AST) -> AliasRisk:
        if isinstance(binding, ast.For):
            return max(AliasRisk.UNKNOWN, self.among(binding.iter, binding, write))
        if not isinstance(binding, (ast.Assign, ast.AnnAssign)) or binding.value is None:
            return AliasRisk.UNKNOWN
        own = next((target for target in targets_of(binding) if name in assigned(target)), None)
        if any(self._is_heard(target, binding, write) for target in targets_of(binding) if target is not own):
            return AliasRisk.OTHERS
        value = binding.value
        if isinstance(own, ast.Tuple) and isinstance(value, ast.Tuple) and len(own.elts) == len(value.elts):
            value = next(item for part, item in zip(own.elts, value.elts, strict=True) if name in assigned(part))
        return self.among(value, binding, write)

    def _from_outside(self, name: str, write: ast.AST) -> AliasRisk:
        function = self._context.source.scope_of(write)
        if isinstance(function, FUNCTIONS) and name in parameters_of(function):
            arguments = ((argument_for(call, function, name), call) for call in self._callers(function))
            found = [self.among(argument, call, call) for argument, call in arguments if argument is not None]
            return max([AliasRisk.UNSEEN_CALLERS, *found])
        if isinstance(function, ast.Module) and "." not in name:
            return AliasRisk.NOBODY  # it is unbound on this path
        return AliasRisk.OTHERS if self._is_shared_elsewhere(name, write) else AliasRisk.UNKNOWN

    def _callers(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[ast.Call]:
        context = self._context
        nodes = [context.source.node_at(span) for span in context.frames("written")]
        for depth, (outer, inner) in enumerate(pairwise(nodes)):
            # Through a container such as nn.Sequential, the function gets another tensor than the call's argument.
            is_direct = not context.is_made_under(depth)
            if (
                isinstance(outer, ast.Call)
                and inner is not None
                and context.source.scope_of(inner) is function
                and is_direct
            ):
                yield outer
        yield from context.calls.callers(function)

    def _is_given_to_object(self, name: str, statement: ast.stmt) -> bool:
        """To one of the user's classes, or to something imported that is no tensor operation: either may keep it."""
        calls = self._context.calls
        for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
            arguments = (*call.args, *(passed.value for passed in call.keywords))
            if any(name in map(text, shared_with(argument)) for argument in arguments):
                module = calls.imported_name(call.func).rpartition(".")[0]
                is_foreign = bool(module) and module not in _OPERATIONS and not calls.callees(call)
                if is_foreign or calls.is_class(called_name(call)):
                    return True
        return False

    def _is_handed_on(self, name: str, statements: Sequence[ast.stmt], write: ast.AST) -> bool:
        """Whether one of the statements gives the tensor a second holder that outlasts the write."""
        for statement in statements:
            for holder, value in _stores(statement):
                is_same = any(text(shared) == name for shared in shared_with(value))
                if is_same and text(holder) != name and self._is_heard(holder, statement, write):
                    return True
        return False

    def _is_heard(self, holder: ast.expr, store: ast.stmt, write: ast.AST) -> bool:
        if (holder, write) in self._seen:
            return False
        self._seen.add((holder, write))
        for shared in (each for part in elements(holder) for each in shared_with(part)):
            name = text(shared)
            if (name, write) == self._rebound:
                continue
            if not isinstance(shared, ast.Name) or self._lifetimes.is_read_after(name, write):
                return True
            is_container = isinstance(shared.ctx, ast.Load)  # which has holders of its own
            if is_container and self.among(shared, store, write) is not AliasRisk.NOBODY:
                return True
            if self._is_handed_on(name, self._lifetimes.between(store, write), write):
                return True
        return False

    def _is_shared_elsewhere(self, name: str, write: ast.AST) -> bool:
        """Whether another function gives an attribute or a global a tensor that has a second holder."""
        context, word = self._context, last_word(name)

        def is_it(node: ast.expr) -> bool:
            return is_dotted(node) and last_word(text(node)) == word and ("." in text(node)) == ("." in name)

        for statement in (
            inner for inner in context.calls.nodes if isinstance(inner, ast.stmt) and not contains(inner, write)
        ):
            for holder, value in _stores(statement):
                sources, scope = list(filter(is_dotted, shared_with(value))), context.source.scope_of(statement)
                if is_it(holder):
                    given = parameters_of(scope) if isinstance(scope, FUNCTIONS) else []
                    if any(
                        not is_it(shared) and (not isinstance(shared, ast.Name) or shared.id in given)
                        for shared in sources
                    ):
                        return True
                elif any(map(is_it, sources)) and not _is_local(holder, statement, scope):
                    return True
        return False


def _stores(statement: ast.stmt) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each holder to which a simple statement gives a value, with that value."""
    value = getattr(statement, "value", None)
    if isinstance(statement, ast.Expr) and isinstance(value, ast.Call) and called_name(value) in COLLECTORS:
        if isinstance(value.func, ast.Attribute):
            yield from (
                (value.func.value, argument) for argument in (*value.args, *(each.value for each in value.keywords))
            )
    elif isinstance(statement, ast.AugAssign):
        if isinstance(value, (ast.List, ast.Tuple, ast.Dict)):
            yield statement.target, value
    elif value is not None:
        for target in targets_of(statement):
            if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
                yield from zip(target.elts, value.elts, strict=True)
            else:
                yield target, value


def _is_local(holder: ast.expr, store: ast.stmt, scope: ast.AST) -> bool:
    return isinstance(store, ast.Assign) and isinstance(holder, ast.Name) and not isinstance(scope, ast.Module)
