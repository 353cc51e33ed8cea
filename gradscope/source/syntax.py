"""Questions about a piece of syntax that need no record."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from gradscope.ops import SHARES_MEMORY, Trait, of_call, writes_in_place
from gradscope.source.files import called_name, is_dotted, targets_of

REFERENCES = (ast.Name, ast.Attribute, ast.Subscript)
COLLECTORS = frozenset(
    {"append", "appendleft", "extend", "insert", "add", "put", "push", "setdefault", "update", "register_buffer"}
)
NAMESPACES = ("torch", "F", "nn.functional", "torch.nn.functional")
_VIEW_ATTRIBUTES = ("T", "mT", "data")
_HANDING_ON = {"get", "items", "values", "requires_grad_"}
_WRAPPERS = {"list", "tuple", "dict", "zip", "enumerate", "reversed", "iter", "next", "getattr", "SimpleNamespace"}

text = ast.unparse


def brief(node: ast.AST) -> str:
    """For a message: the code in backticks, or its line if it is long."""
    code = text(node)
    return f"`{code}`" if len(code) <= 50 and "\n" not in code else f"the code on line {getattr(node, 'lineno', 0)}"


def calls_in(root: ast.AST, *names: str) -> list[ast.Call]:
    return [node for node in ast.walk(root) if isinstance(node, ast.Call) and called_name(node) in names]


def receiver(node: ast.AST | None) -> ast.expr | None:
    """`x` for `x.method(...)`."""
    return node.func.value if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else None


def first_operand(call: ast.Call) -> ast.expr | None:
    """`x` for `x.sqrt()` and for `torch.sqrt(x)`."""
    inner = receiver(call)
    if inner is not None and text(inner) not in NAMESPACES:
        return inner
    return next(iter(call.args), None)


def factor_at(product: ast.AST | None, side: int) -> ast.expr | None:
    """One factor of `a * b`, `a *= b`, `a.mul(b)` or `torch.dot(a, b)`."""
    if isinstance(product, ast.BinOp) and isinstance(product.op, (ast.Mult, ast.MatMult)):
        return (product.left, product.right)[side]
    if isinstance(product, ast.AugAssign) and side:
        return product.value
    if isinstance(product, ast.Call) and called_name(product) in ("mul", "multiply", "dot") and product.args:
        return (first_operand(product), product.args[-1])[side]
    return None


def mentions_attribute(root: ast.AST, name: str) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr == name for node in ast.walk(root))


def keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((one.value for one in call.keywords if one.arg == name), None)


def is_true(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is True


def contains(root: ast.AST, node: ast.AST | None) -> bool:
    return any(one is node for one in ast.walk(root))


def reads(root: ast.AST, name: str) -> list[ast.expr]:
    """The places that read a variable or a dotted name, in the order of the source."""
    found = [
        node
        for node in ast.walk(root)
        if isinstance(node, REFERENCES) and isinstance(node.ctx, ast.Load) and text(node) == name
    ]
    found += [one.target for one in ast.walk(root) if isinstance(one, ast.AugAssign) and text(one.target) == name]
    return sorted(found, key=lambda node: (node.lineno, node.col_offset))


def assigned(root: ast.AST) -> list[str]:
    """The variables and dotted names that are bound anywhere within."""
    stores = (one for one in ast.walk(root) if isinstance(one, (ast.Name, ast.Attribute)))
    return [text(one) for one in stores if isinstance(one.ctx, ast.Store) and is_dotted(one)]


def uses_any(statements: Iterable[ast.AST], names: Iterable[str]) -> bool:
    names = list(names)
    return any(reads(statement, name) for statement in statements for name in names)


def is_in_place_call(node: ast.AST | None) -> bool:
    name = called_name(node) if isinstance(node, ast.Call) else ""
    return name.endswith("_") and writes_in_place(name)


def asks_for_form(node: ast.AST | None) -> bool:
    """Whether this is `x.shape`, `x.size`, `len(x)` or the like, which read none of a tensor's values."""
    if isinstance(node, ast.Attribute):
        return of_call(node.attr).has(Trait.READS_FORM)
    return isinstance(node, ast.Call) and (called_name(node) == "len" or asks_for_form(node.func))


def chain_of(call: ast.Call) -> tuple[ast.expr, list[ast.Call]]:
    """`x` and the two calls, first to last, for `x.mul_(a).add_(b)`."""
    calls: list[ast.Call] = []
    node: ast.expr = call
    while isinstance(node, ast.Call) and is_in_place_call(node) and (inner := receiver(node)) is not None:
        calls.insert(0, node)
        node = inner
    return node, calls


def written_by(statement: ast.stmt) -> ast.expr | None:
    """What a statement changes in place, if that is all it does."""
    if isinstance(statement, ast.AugAssign):
        return statement.target
    if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call) and is_in_place_call(call):
        return chain_of(call)[0]
    targets = targets_of(statement)
    return targets[0].value if len(targets) == 1 and isinstance(targets[0], ast.Subscript) else None


def viewed(node: ast.expr) -> ast.expr:
    """`x` for `x[0].view(-1).T`: the tensor whose memory an expression may share."""
    while True:
        if isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr in _VIEW_ATTRIBUTES):
            node = node.value
        elif of_call(called_name(node)).has(SHARES_MEMORY) and (inner := receiver(node)) is not None:
            node = node.args[0] if text(inner) in NAMESPACES and isinstance(node, ast.Call) and node.args else inner
        else:
            return node


def shared_with(value: ast.expr) -> Iterator[ast.expr]:
    """The innermost expressions whose tensors a value may be, hold, or be a view of."""
    for item in map(viewed, elements(value)):
        parts: list[ast.expr] = []
        if isinstance(item, ast.IfExp):
            parts = [item.body, item.orelse]
        elif isinstance(item, ast.BoolOp):
            parts = item.values
        elif isinstance(item, (ast.NamedExpr, ast.Starred)):
            parts = [item.value]
        elif isinstance(item, ast.Call):
            inner = receiver(item)
            if inner is not None and (called_name(item) in _HANDING_ON or is_in_place_call(item)):
                parts = item.args[:1] if text(inner) in NAMESPACES else [inner]
            elif called_name(item) in _WRAPPERS:
                parts = [*item.args, *(one.value for one in item.keywords)]
        if not parts:
            yield item
        for part in parts:
            yield from shared_with(part)


def elements(value: ast.expr) -> Iterator[ast.expr]:
    """The items of a list, tuple or dict that is spelled out, or else the value itself."""
    if isinstance(value, (ast.Tuple, ast.List, ast.Dict)):
        for item in value.values if isinstance(value, ast.Dict) else value.elts:
            yield from elements(item)
    elif isinstance(value, (ast.ListComp, ast.GeneratorExp, ast.DictComp)):
        yield from elements(value.value if isinstance(value, ast.DictComp) else value.elt)
    else:
        yield value


def has_docstring(node: ast.Module | ast.FunctionDef) -> bool:
    return ast.get_docstring(node) is not None


def binds_globally(module: ast.Module, name: str) -> bool:
    """Whether an import at the top level gives this name."""
    imports = (one for one in module.body if isinstance(one, (ast.Import, ast.ImportFrom)))
    return any((alias.asname or alias.name.partition(".")[0]) == name for one in imports for alias in one.names)
