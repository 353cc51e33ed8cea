"""Code that should run with grad mode off."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.record.training import Parameter
from gradscope.repair.edits import SAME_TRAINING, Candidate, Decorate, Replace, renamed, without_grad
from gradscope.repair.scene import RepairContext
from gradscope.source.files import called_name
from gradscope.source.syntax import brief, written_by


def write_without_grad(scene: RepairContext) -> Iterator[Candidate]:
    """An initialisation, an update by hand or a constraint."""
    statement = scene.statement
    if scene.finding.code != "illegal-inplace" or statement is None:
        return
    if _is_arithmetic(scene) and _is_looped(scene) and scene.record.optimizers and not scene.record.calls:
        return  # before any gradient exists, this is part of a forward pass, such as a step of a simulation
    statements = _run_of_writes(scene, statement)
    while isinstance(loop := scene.source.parent(statements[0]), ast.For) and loop.body == statements:
        statements = _run_of_writes(scene, loop)
    if all(map(_only_writes, statements)):
        yield Candidate(f"run {brief(statement)} under torch.no_grad()", without_grad(statements), SAME_TRAINING)


def constrain_leaf(scene: RepairContext) -> Iterator[Candidate]:
    """A plain tensor that an optimizer holds. Rebinding its name would take it out of the optimizer's sight."""
    leaf = _leaf_set_to_constant(scene)
    if leaf is not None and leaf.optimizers and not _is_arithmetic(scene):
        yield from write_without_grad(scene)


def initialise_leaf(scene: RepairContext) -> Iterator[Candidate]:
    if _leaf_set_to_constant(scene) is not None and not _is_looped(scene):
        yield from write_without_grad(scene)


def evaluate_without_grad(scene: RepairContext) -> Iterator[Candidate]:
    """The widest code around the growth that no backward call needs: a function, a loop or a statement."""
    if scene.finding.code != "graph-growth":
        return
    births = scene.statements_on(parameter.born for parameter in scene.record.parameters)
    for statement in scene.statements(scene.frames("stored")):
        function = scene.scope_of(statement)
        choices = [function, *scene.loops_around(statement)[::-1], statement]
        for one in choices:
            if not scene.is_exclusive(one) or scene.holds(one, births | scene.step_statements):
                continue
            if isinstance(one, ast.FunctionDef):
                yield Candidate(
                    f"run `{one.name}` under torch.no_grad()", [Decorate(one, "torch.no_grad()")], SAME_TRAINING
                )
            elif isinstance(one, ast.stmt) and not _calls_own_function(scene, one):
                yield Candidate(f"run {brief(one)} under torch.no_grad()", without_grad([one]), SAME_TRAINING)
            else:
                continue
            return


def replace_inference_mode(scene: RepairContext) -> Iterator[Candidate]:
    site = scene.site("switched")
    node = scene.source.node_at(site.span if site else None)
    function = node.func if isinstance(node, ast.Call) and not (node.args or node.keywords) else node
    if isinstance(function, (ast.Name, ast.Attribute)) and called_name(function) == "inference_mode":
        edit = (
            renamed(function, "no_grad") if isinstance(function, ast.Attribute) else Replace(function, "torch.no_grad")
        )
        yield Candidate("use torch.no_grad() in place of inference mode", [edit], SAME_TRAINING)


def _calls_own_function(scene: RepairContext, statement: ast.stmt) -> bool:
    """Whether the store lies in a function that this statement calls, and that can take a decorator instead."""
    assert scene.statement is not None
    function = scene.scope_of(scene.statement)
    return function is not scene.scope_of(statement) and scene.is_exclusive(function)


def _leaf_set_to_constant(scene: RepairContext) -> Parameter | None:
    operands = next((failure.operands for failure in scene.record.failures if failure.fatal), ())
    if not operands or operands[0].parameter is None or any(one.requires_grad for one in operands[1:]):
        return None
    return scene.record.parameters[operands[0].parameter]


def _is_arithmetic(scene: RepairContext) -> bool:
    return isinstance(scene.statement, ast.AugAssign) or called_name(scene.node) in ("add_", "sub_", "mul_", "div_")


def _is_looped(scene: RepairContext) -> bool:
    return bool(scene.source.loops(scene.frames("written")))


def _run_of_writes(scene: RepairContext, statement: ast.stmt) -> list[ast.stmt]:
    run = [statement]
    for one in scene.following(statement):
        if not _only_writes(one) or not _is_alike(one, statement):
            break
        run.append(one)
    return run


def _is_alike(statement: ast.stmt, first: ast.stmt) -> bool:
    """A running sum that follows an update is a write too, but not to a weight."""
    return not isinstance(statement, ast.AugAssign) or ("grad" in ast.unparse(statement)) == (
        "grad" in ast.unparse(first)
    )


def _only_writes(statement: ast.stmt) -> bool:
    if isinstance(statement, (ast.For, ast.If)):
        return all(map(_only_writes, [*statement.body, *statement.orelse]))
    clears = isinstance(statement, ast.Assign) and getattr(statement.targets[0], "attr", "") == "grad"
    return clears or written_by(statement) is not None
