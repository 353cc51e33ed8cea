"""A write that autograd cannot record: to a leaf that requires grad, or to one of several views."""

from __future__ import annotations

import ast
import re

from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import named
from gradscope.findings import Finding
from gradscope.record.facts import Failure, TensorFacts
from gradscope.record.places import StackId
from gradscope.remedies import Remedy
from gradscope.remedies.writes import DropInplace, OutOfPlace, WriteWithoutGrad

_DATA_NOTE = "writing through .data would also silence the error, and hide later faults from torch's checks"


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    if failure.backward is not None or not re.search(r"in-?place|out=|resize", failure.message):
        return None
    suspects = [one for one in failure.operands if one.requires_grad and (one.leaf or one.view)]
    if "out=" in failure.message:
        return _with_out_argument(evidence, failure)
    if not suspects or any(one.inference for one in failure.operands):
        return None
    tensor = suspects[0] if failure.in_place else next((one for one in suspects if one.view), suspects[0])
    name = evidence.tensor_name(tensor, failure.stack) or next(iter(evidence.names_at(failure.stack)), "")
    names = gather(name, evidence.tensor_names(tensor)[:4], evidence.names_at(failure.stack))
    if tensor.parameter is not None and "leaf" in failure.message:
        return _to_leaf(evidence, failure, tensor, name, names)
    return _to_view(evidence, failure, tensor, name, names)


def out_of_place(evidence: Evidence, stack: StackId) -> str:
    """The write at a place, spelled so that it makes a new tensor."""
    node = evidence.source.node_at(evidence.span(stack))
    statement = evidence.source.statement_at(evidence.span(stack))
    if isinstance(statement, ast.AugAssign) and (node is statement or not isinstance(node, ast.Call)):
        text = (
            f"{ast.unparse(statement.target)} ="
            f" {ast.unparse(ast.BinOp(statement.target, statement.op, statement.value))}"
        )
        return f"`{text}`" if len(text) < 70 else "`x = x + y` in place of `x += y`"
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr.endswith("_"):
        return f"assign the result of `.{node.func.attr[:-1]}(...)` in place of `.{node.func.attr}(...)`"
    module = evidence.stack(stack).module if evidence.stack(stack).library else ""
    return (
        f"remove inplace=True from `{module}`"
        if module
        else "use an out-of-place operation, such as torch.where or torch.cat"
    )


def _to_leaf(evidence: Evidence, failure: Failure, tensor: TensorFacts, name: str, names: tuple[str, ...]) -> Finding:
    assert tensor.parameter is not None
    leaf, leaf_name = evidence.record.parameters[tensor.parameter], evidence.parameter_name(tensor.parameter)
    is_update = not any(one.requires_grad and not one.leaf for one in failure.operands[1:])
    is_weight = leaf.declared or bool(leaf.gradients or leaf.differentiated)
    if is_weight and (is_update or leaf.gradients):
        remedy: Remedy | str = WriteWithoutGrad(leaf_name)
    elif is_weight:
        remedy = (
            "to set the weight, write under torch.no_grad(); to train through it,"
            f" compute a new tensor from `{leaf_name}`; torch.func.functional_call runs a module with it"
        )
    elif failure.op == "__setitem__" and leaf.optimizers:
        remedy = f"write into a .clone() of `{leaf_name}`, or under torch.no_grad() if this sets its values"
    elif failure.op == "__setitem__":
        remedy = f"make `{leaf_name}` without requires_grad: it gains a history from what is written into it"
    else:
        remedy = OutOfPlace(name, out_of_place(evidence, failure.stack))
    what = f"a view of the leaf `{leaf_name}`" if tensor.view else "a leaf that requires grad"
    viewed = evidence.site(tensor.made, "the view is taken here", "made") if tensor.view else None
    cause = evidence.site(failure.stack, "written in place here, with grad mode on", "written")
    return Finding(
        "illegal-inplace",
        "error",
        f"{named(name if name != leaf_name or not tensor.view else '', 'the target')} is {what},"
        " and is written in place",
        cause,
        some(evidence.site(leaf.born, f"`{leaf_name}` becomes a leaf here", "born"), viewed),
        names,
        remedy,
        (_DATA_NOTE,),
    )


def _to_view(evidence: Evidence, failure: Failure, tensor: TensorFacts, name: str, names: tuple[str, ...]) -> Finding:
    earlier = None if failure.in_place and "has been modified" not in failure.message else tensor.written
    stack = earlier.stack if earlier else failure.stack
    if "no_grad mode" in failure.message:
        what = "a view made under no_grad"
    elif "custom Function" in failure.message:
        what = "a view that a custom Function returned"
    else:
        what = f"one of several views that {named(_view_op(failure).lower(), 'one call')} returned"
    label = "its memory is written in place here" if earlier else "written in place here"
    return Finding(
        "illegal-inplace",
        "error",
        f"{named(name, 'the target')} is {what}, and is written in place",
        evidence.site(stack, label, "written"),
        some(
            evidence.site(tensor.made, "the view is made here", "made"),
            evidence.site(failure.stack, "and the view is used here", "used") if earlier else None,
        ),
        gather(names, evidence.names_at(stack)),
        OutOfPlace(name, out_of_place(evidence, stack), of_view=True),
    )


def _with_out_argument(evidence: Evidence, failure: Failure) -> Finding:
    return Finding(
        "illegal-inplace",
        "error",
        f"`{failure.op}` writes to out= while one of its arguments requires grad",
        evidence.site(failure.stack, "autograd cannot record a call with out=", "written"),
        names=gather(evidence.names_at(failure.stack)),
        remedy=DropInplace("", "out="),
    )


def _view_op(failure: Failure) -> str:
    match = re.search(r"Output \d+ of (Split|Unbind)", failure.message)
    return match[1] if match else ""
