"""Repairs that respell one expression."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.ops import Trait, of_call
from gradscope.remedies.backward import BindLoopVariable, NonReentrant
from gradscope.remedies.old_graphs import FreshDefault, UseFunctionalCall
from gradscope.remedies.paths import DropOnceDifferentiable, ScalarSeed
from gradscope.remedies.values import DetachUsed
from gradscope.repair.context import RepairContext
from gradscope.repair.edits import (
    SAME_FIRST_LOSS,
    SAME_TRAINING,
    BindDefaults,
    Candidate,
    Decorate,
    Edit,
    Replace,
    SetKeyword,
    inserted_before,
    suffixed,
)
from gradscope.repair.rules.carried import without_retaining
from gradscope.source.calls import parameters_of
from gradscope.source.files import called_name
from gradscope.source.syntax import (
    asks_for_form,
    assigned,
    brief,
    calls_in,
    chain_of,
    elements,
    has_docstring,
    keyword,
    reads,
    receiver,
    text,
)


def fresh_default(context: RepairContext) -> Iterator[Candidate]:
    default = context.node
    function = context.source.enclosing(default, ast.FunctionDef)
    if function is None or not isinstance(default, ast.expr) or default not in function.args.defaults:
        return
    name = function.args.args[function.args.defaults.index(default) - len(function.args.defaults)].arg
    made = inserted_before(function.body[has_docstring(function)], f"if {name} is None:\n    {name} = {text(default)}")
    yield from without_retaining(
        context, f"make `{name}` anew in each call", [Replace(default, "None"), made], SAME_FIRST_LOSS
    )


def detach_overwritten_weight(context: RepairContext) -> Iterator[Candidate]:
    """Overwriting a weight replaces its values and keeps its graph, unless that is dropped first."""
    call = getattr(context.statement, "value", None)
    weight, calls = chain_of(call) if isinstance(call, ast.Call) else (None, [])
    if weight is not None and calls and of_call(called_name(calls[0])).has(Trait.REFILLS):
        summary = f"drop the graph of {brief(weight)} before it is overwritten"
        yield from without_retaining(context, summary, [suffixed(weight, ".detach_()")])


def detach_used(context: RepairContext) -> Iterator[Candidate]:
    call = context.node
    if not isinstance(call, ast.Call):
        return
    if called_name(call) == "numpy" and (tensor := receiver(call)) is not None:
        if called_name(tensor) == "cpu":
            tensor = receiver(tensor) or tensor
        places = [tensor]
    else:
        places = [argument for argument in call.args if text(argument) == context.name]
    if places:
        yield Candidate(f"detach {brief(places[0])}", [suffixed(place, ".detach()") for place in places], SAME_TRAINING)


def non_reentrant(context: RepairContext) -> Iterator[Candidate]:
    if isinstance(context.node, ast.Call) and _takes_reentrant(context, context.node):
        yield Candidate(
            "pass use_reentrant=False", [SetKeyword(context.node, "use_reentrant", "False")], SAME_FIRST_LOSS
        )


def bind_loop_variables(context: RepairContext) -> Iterator[Candidate]:
    function = next(iter(getattr(context.node, "args", [])), None)
    if not isinstance(function, ast.Lambda) or function.args.vararg:
        return
    own = {argument.arg for argument in function.args.args}
    changing = dict.fromkeys(name for loop in context.source.loops_around(function) for name in assigned(loop))
    names = tuple(name for name in changing if name.isidentifier() and name not in own and reads(function.body, name))
    if names:
        yield Candidate(
            f"bind {', '.join(names)} when the lambda is made", [BindDefaults(function, names)], SAME_FIRST_LOSS
        )


def drop_once_differentiable(context: RepairContext) -> Iterator[Candidate]:
    """Only where backward uses nothing that forward computed, since that has no graph to differentiate."""
    for owner in context.calls.nodes:
        if not isinstance(owner, ast.ClassDef) or owner.name != context.name:
            continue
        methods = {method.name: method for method in owner.body if isinstance(method, ast.FunctionDef)}
        if "backward" not in methods or not _saves_only_inputs_and_outputs(methods):
            continue
        for decorator in methods["backward"].decorator_list:
            if called_name(decorator) == "once_differentiable":
                edits = [Decorate(methods["backward"], remove=decorator), *context.without_import(decorator)]
                yield Candidate(f"remove @once_differentiable from `{owner.name}`", edits, SAME_FIRST_LOSS)


def scalar_seed(context: RepairContext) -> Iterator[Candidate]:
    """Respells `torch.ones(1)` or `torch.tensor([1.0])` where it is made, from which other seeds may be computed."""
    call = context.call("needed")
    seed = call and (keyword(call, "gradient") or next(iter(call.args), None))
    if not seed:
        return
    pending, seen = [seed], set()
    while pending:
        for origin in context.origins(pending.pop()):
            if origin in seen:
                continue
            seen.add(origin)
            if edit := _as_scalar(origin):
                yield Candidate(f"give {brief(origin)} no dimensions", [edit], SAME_TRAINING)
            elif isinstance(origin, (ast.BinOp, ast.UnaryOp)):
                pending += [child for child in ast.iter_child_nodes(origin) if isinstance(child, ast.expr)]
            elif (inner := receiver(origin)) is not None:
                pending.append(inner)
    yield Candidate(f"give {brief(seed)} no dimensions", [suffixed(seed, ".reshape(())")], SAME_TRAINING)


def _as_scalar(node: ast.expr) -> Edit | None:
    if not isinstance(node, ast.Call) or len(node.args) != 1:
        return None
    argument, function = node.args[0], text(node.func)
    if function == "torch.ones" and text(argument) == "1":
        return Replace(argument, "()")
    if not isinstance(argument, ast.List) or len(argument.elts) != 1:
        return None
    if function == "torch.tensor":
        return Replace(argument, "$0", (argument.elts[0],))
    if (
        function in ("torch.Tensor", "torch.FloatTensor")
        and text(argument.elts[0]).lstrip("-").replace(".", "").isdigit()
    ):
        return Replace(node, f"torch.tensor({float(text(argument.elts[0]))})")
    return None


def _saves_only_inputs_and_outputs(methods: dict[str, ast.FunctionDef]) -> bool:
    forward = methods.get("forward")
    if forward is None or "setup_context" in methods:
        return forward is not None  # setup_context gets nothing else
    returned = [node.value for node in ast.walk(forward) if isinstance(node, ast.Return) and node.value is not None]
    outputs = {text(output) for value in returned for output in elements(value)}
    allowed = outputs | (set(parameters_of(forward)) - set(assigned(forward)))
    kept = [argument for call in calls_in(forward, "save_for_backward") for argument in call.args]
    assignments = (node for node in ast.walk(forward) if isinstance(node, ast.Assign))
    kept += [node.value for node in assignments if any("." in name for name in assigned(node))]
    return all(text(value) in allowed or isinstance(value, ast.Constant) or asks_for_form(value) for value in kept)


def _takes_reentrant(context: RepairContext, call: ast.Call) -> bool:
    is_torchs = context.calls.imported_name(call.func).startswith("torch.utils.checkpoint.")
    return is_torchs or keyword(call, "use_reentrant") is not None


RULES = {
    FreshDefault: (fresh_default,),
    UseFunctionalCall: (detach_overwritten_weight,),
    DetachUsed: (detach_used,),
    NonReentrant: (non_reentrant,),
    BindLoopVariable: (bind_loop_variables,),
    DropOnceDifferentiable: (drop_once_differentiable,),
    ScalarSeed: (scalar_seed,),
}
