"""Finds all the code that may read a value, whether or not it ran. Where the source is unclear, it finds more."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable

from gradscope.source.calls import Calls, argument_for, parameters_of
from gradscope.source.files import FUNCTIONS, Source, called_name, targets_of
from gradscope.source.flow import drops_history
from gradscope.source.lifetimes import Lifetimes, is_local
from gradscope.source.syntax import COLLECTORS, assigned, reads, receiver, shared_with, written_by

_CONTAINING = (
    ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Starred, ast.IfExp, ast.BoolOp, ast.ListComp, ast.SetComp,
    ast.DictComp, ast.GeneratorExp,
)  # fmt: skip
_RETURNS = (ast.Return, ast.Yield)
_CONTAINER_METHODS = {*COLLECTORS, "items", "values", "get", "pop", "popleft", "clear", "copy"} - {"add"}
_MAKERS = {"list", "dict", "deque", "defaultdict", "zeros"}
_PASS_NUMBERS_ON = {"sum", "min", "max", "abs", "sorted", "list", "tuple", "dict", "reversed", "enumerate", "zip"}
_TAKE_NUMBERS = {"len", "print", "float", "round", "str", "repr", "format"}
_LIBRARIES_OF_NUMBERS = {"numpy", "math", "statistics", "matplotlib", "pandas", "json", "logging"}


class Readers:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._calls = Calls(source)
        self._lifetimes = Lifetimes(source)

    def accept_numbers(self, statement: ast.stmt) -> bool:
        """Whether the source shows every reader of what a statement stores, and each works with a Python number."""
        if not all(self._is_private(holder) for holder in _holders(statement)):
            return False
        uses = self._uses(self._stored_by(statement), self._passes_number_on, follow_attributes=False)
        return all(map(self._takes_number, uses))

    def backward_calls(self, statements: Iterable[ast.stmt]) -> list[ast.AST]:
        """The backward calls that what these statements store or return may reach, with its graph.

        A `return` to a caller that the source does not show counts as one.
        """
        starts: list[ast.expr] = []
        for statement in statements:
            starts += self._stored_by(statement)
            if isinstance(statement, ast.Return) and statement.value is not None:
                starts.append(statement.value)
        uses = self._uses(starts, lambda user: not drops_history(user) and not _is_backward_call(user))
        return [user for user in uses if isinstance(user, _RETURNS) or _is_backward_call(user)]

    def numpy_calls(self, value: ast.expr) -> list[ast.AST]:
        """The calls of `.numpy()` on this very value, which fail once it requires grad."""
        uses = self._uses([value], lambda user: called_name(user) in ("cpu", "to"))
        return [user for user in uses if called_name(user) == "numpy"]

    def _uses(
        self, starts: list[ast.expr], passes_on: Callable[[ast.expr], bool], follow_attributes: bool = True
    ) -> list[ast.AST]:
        """Follows values through variables, containers, the user's functions and what `passes_on`, to their ends."""
        uses: list[ast.AST] = []
        pending, seen = list(starts), set(starts)
        while pending:
            value = pending.pop()
            user = self._user_of(value)
            onward = self._moves_to(value, user)
            if not follow_attributes and any(isinstance(holder, ast.Attribute) for holder in _holders(user)):
                onward = None
            elif onward is None and isinstance(user, ast.expr) and passes_on(user):
                onward = [user]
            if onward is None:
                uses.append(user)
            else:
                pending += [node for node in dict.fromkeys(onward) if node not in seen]
                seen.update(onward)
        return uses

    def _user_of(self, value: ast.expr) -> ast.AST:
        user = self._source.parent(value)
        if isinstance(user, ast.keyword):
            user = self._source.parent(user)
        return user or value

    def _moves_to(self, value: ast.expr, user: ast.AST) -> list[ast.expr] | None:
        """The expressions that hold the value next, or None if its user does more than move it."""
        if isinstance(user, (ast.Expr, ast.If, ast.While, ast.Assert)):
            return []
        if isinstance(user, (*_CONTAINING, ast.Subscript)):
            return [user]
        if isinstance(user, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.For)):
            return self._stored_by(user)
        if isinstance(user, ast.comprehension):
            whole = self._source.parent(user) or user
            return [place for holder in _holders(user) for place in reads(whole, ast.unparse(holder))]
        if isinstance(user, ast.NamedExpr):
            return [user, *reads(self._source.scope_of(user), user.target.id)]
        if isinstance(user, _RETURNS):
            function = self._source.scope_of(user)
            if isinstance(function, FUNCTIONS) and (callers := self._calls.callers(function)):
                return list(callers)
        if isinstance(user, ast.Call) and value is not user.func and not _is_backward_call(user):
            return self._passed_to(value, user)
        return None

    def _passed_to(self, value: ast.expr, call: ast.Call) -> list[ast.expr] | None:
        places: list[ast.expr] = []
        for function in self._calls.callees(call):
            names = [name for name in parameters_of(function) if argument_for(call, function, name) is value]
            if not names:
                return None
            places += reads(function, names[0])
        if self._calls.callees(call):
            return places
        statement = self._source.parent(call)
        if isinstance(statement, ast.Expr) and _holders(statement):
            return self._stored_by(statement)
        return None

    def _stored_by(self, statement: ast.stmt) -> list[ast.expr]:
        """The places that may read what a statement stores."""
        places: list[ast.expr] = []
        for holder in _holders(statement):
            if isinstance(holder, ast.Name) and isinstance(holder.ctx, ast.Store):
                places += [place for place in self._reads_of(holder) if self._may_follow(statement, place)]
            else:  # a container, which may have been handed on before
                places += [place for alias in (holder, *self._arguments_of(holder)) for place in self._reads_of(alias)]
        return places

    def _reads_of(self, holder: ast.expr) -> list[ast.expr]:
        if isinstance(holder, ast.Name):
            home = self._home_of(holder.id, holder)
            return [place for place in reads(home, holder.id) if self._home_of(holder.id, place) is home]
        if isinstance(holder, ast.Attribute):
            attributes = (node for node in self._calls.nodes if isinstance(node, ast.Attribute))
            return [node for node in attributes if node.attr == holder.attr and isinstance(node.ctx, ast.Load)]
        return []

    def _may_follow(self, statement: ast.stmt, place: ast.expr) -> bool:
        """Whether a read of a variable may get what the statement gave it."""
        if self._source.scope_of(place) is not self._source.scope_of(statement):
            return True
        past = self._lifetimes.past(ast.unparse(place), place)
        return past.from_outside or statement in (*past.bindings, *past.statements)

    def _arguments_of(self, holder: ast.expr) -> list[ast.expr]:
        """What the callers pass, if the holder is a parameter."""
        function = self._source.scope_of(holder)
        if not isinstance(function, FUNCTIONS):
            return []
        passed = (argument_for(call, function, ast.unparse(holder)) for call in self._calls.callers(function))
        return [argument for argument in passed if argument is not None]

    def _is_private(self, holder: ast.expr) -> bool:
        """Whether it is a variable that holds nothing from elsewhere. Code that never ran may read an attribute."""
        if not isinstance(holder, ast.Name):
            return False
        home = self._home_of(holder.id, holder)
        if isinstance(home, FUNCTIONS) and holder.id in parameters_of(home):
            return False
        bindings = [node for node in ast.walk(home) if isinstance(node, ast.Assign) and holder.id in assigned(node)]
        if not bindings or any(len(binding.targets) > 1 for binding in bindings):
            return False
        return all(_is_new(part) for binding in bindings for part in shared_with(binding.value))

    def _home_of(self, name: str, node: ast.AST) -> ast.AST:
        """The function or module whose variable it is."""
        scope = self._source.scope_of(node)
        while isinstance(scope, FUNCTIONS) and not is_local(name, scope):
            scope = self._source.scope_of(scope)
        return scope

    def _passes_number_on(self, user: ast.expr) -> bool:
        if isinstance(user, ast.Attribute):
            return user.attr in _CONTAINER_METHODS
        if isinstance(user, ast.Call) and isinstance(user.func, ast.Name):
            return user.func.id in _PASS_NUMBERS_ON
        if isinstance(user, ast.Call):
            return called_name(user) in _CONTAINER_METHODS
        return isinstance(user, (ast.BinOp, ast.UnaryOp))

    def _takes_number(self, user: ast.AST) -> bool:
        if isinstance(user, ast.Call):
            library = self._calls.imported_name(user.func).partition(".")[0]
            return ast.unparse(user.func) in _TAKE_NUMBERS or library in _LIBRARIES_OF_NUMBERS
        return isinstance(user, (ast.FormattedValue, ast.Compare))


def _holders(node: ast.AST) -> list[ast.expr]:
    """The variables and attributes that a statement binds, or whose tensor or container it changes."""
    pending = list(targets_of(node))
    if isinstance(node, (ast.For, ast.comprehension)):
        pending = [node.target]
    elif isinstance(node, ast.Expr) and (written := written_by(node)) is not None:
        pending = [written]
    elif isinstance(node, ast.Expr) and called_name(node.value) in COLLECTORS and (inner := receiver(node.value)):
        pending = [inner]
    holders = []
    while pending:
        target = pending.pop()
        if isinstance(target, (ast.Tuple, ast.List)):
            pending += target.elts
        elif isinstance(target, (ast.Subscript, ast.Starred)):
            pending.append(target.value)
        elif (inner := receiver(target)) is not None:  # as in `log.setdefault(key, []).append(value)`
            pending.append(inner)
        else:
            holders.append(target)
    return holders


def _is_new(value: ast.expr) -> bool:
    """A number, a result of arithmetic or an empty container: nothing that other code knows of."""
    return isinstance(value, (ast.Constant, ast.BinOp)) or (
        isinstance(value, ast.Call) and called_name(value) in _MAKERS
    )


def _is_backward_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and called_name(node) in ("backward", "grad", "manual_backward")
