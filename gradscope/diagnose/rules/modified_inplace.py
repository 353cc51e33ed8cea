"""A tensor is overwritten between the operation that saved it and the backward call that needs it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradscope.diagnose import graphs
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import named
from gradscope.diagnose.rules.illegal_inplace import out_of_place
from gradscope.findings import Annotation, Finding, Highlight
from gradscope.record.facts import CompiledOp, Failure, Overwrite, Write
from gradscope.record.graph import Backward
from gradscope.remedies import Remedy
from gradscope.remedies.writes import CloneSaved, DropInplace, MoveStep, MoveWrite, OutOfPlace

_KEEPS_RESULT = {"relu", "sigmoid", "tanh", "exp", "softmax", "log_softmax", "sqrt", "rsqrt", "reciprocal", "tan"}
_KEEPS_NOTHING = {"add", "sub", "iadd", "isub", "sum", "mean", "cat", "stack", "clone", "neg", "size", "detach"}
_VIEWS = {"getitem", "view", "reshape", "t", "transpose", "permute", "squeeze", "unsqueeze", "flatten"}
_CLONE_NOTE = "a .clone() elsewhere, or writing through .data, can hide the error and leave the gradient wrong"


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    if failure.backward is None:
        return _in_compiled_code(evidence, failure)
    if failure.overwrite is None or failure.node is None:
        return None
    return _tell(evidence, failure.backward, failure.node, failure.overwrite)


def find(evidence: Evidence) -> Iterator[Finding]:
    for hidden in evidence.record.hidden_writes:
        write, graph = hidden.overwrite.write, evidence.graph(hidden.backward)
        if write is None or graph is None:
            continue
        node = graph.nodes[hidden.node]
        rewalked = node.age and node.visits  # the old graph is the fault, and has its own finding
        if rewalked or (write.optimizer is None and evidence.stack(write.stack).library):
            continue
        finding = _tell(evidence, hidden.backward, hidden.node, hidden.overwrite)
        way = "a write through .data" if write.optimizer is None else "this optimizer's step"
        note = f"torch raises nothing, because {way} does not raise the version counter"
        title = f"{finding.title}, so the gradient is silently wrong"
        yield replace(finding, title=title, notes=(note,), count=hidden.count, iteration=hidden.backward.iteration)


def _tell(evidence: Evidence, call: Backward, index: int, overwrite: Overwrite) -> Finding:
    graph = evidence.graph(call)
    assert graph is not None
    node, write, tensor = graph.nodes[index], overwrite.write, overwrite.tensor
    stack = write.stack if write else None
    if write and write.optimizer is not None:
        stack = evidence.record.optimizers[write.optimizer].stepped if not evidence.stack(stack).library else stack
    spelled, span = evidence.spoken_name(tensor.names, stack)
    targets = evidence.names_at(stack) if write and write.optimizer is None else []
    name = evidence.tensor_name(tensor, node.stack) if span is None else spelled
    if tensor.parameter is not None or not name:
        name = evidence.parameter_name(tensor.parameter) if tensor.parameter is not None else next(iter(targets), "")
    what = named(name)
    op = graphs.spoken(node.op)
    remedy, by = _advice(evidence, write, name, tensor.parameter is not None)
    kept = "its result" if overwrite.slot.startswith("result") else what
    saved = evidence.site(node.stack, f"`{op}` saves {kept} here for its backward", "saved")
    written = evidence.site(stack, f"{what} is overwritten here{by}", "written")
    notes = [_CLONE_NOTE]
    if write is None:
        notes.insert(0, "the write was not seen: it came from compiled code, an extension or another thread")
    elif overwrite.inferred:
        notes.insert(0, "this node hides what it saved, so the write is inferred from the version in torch's message")
    elif tensor.view and write.op == "__setitem__":
        notes.insert(0, "all views of a tensor share one version counter, so a write to any part counts")
    return Finding(
        "modified-inplace",
        "error",
        f"{what} is overwritten after `{op}` saved it for backward",
        written or saved,
        some(saved if written else None, evidence.site(call.stack, "the old value is needed here", "needed")),
        gather(
            name,
            targets[:2],
            evidence.tensor_names(tensor)[:4],
            evidence.stack(stack).module,
            evidence.names_at(node.stack),
        ),
        remedy,
        tuple(notes),
        excerpt=evidence.excerpt(
            call,
            Highlight(index, "saved", f"saved {name}".strip()),
            Annotation("write", f"overwrites {name}".strip(), evidence.span(stack), index),
        ),
    )


def _advice(evidence: Evidence, write: Write | None, name: str, is_weight: bool) -> tuple[Remedy | str, str]:
    """The remedy, and who wrote."""
    if write is None:
        return CloneSaved(name, "unseen"), ""
    stack = evidence.stack(write.stack)
    if write.optimizer is not None:
        return MoveStep(evidence.optimizer_name(write.optimizer)), " by the step"
    if write.op.startswith("embedding"):
        return CloneSaved(name, "max_norm"), " by max_norm"
    if stack.library.startswith("torch.nn.modules") and not write.op.endswith("_"):
        if "norm" in write.op:
            advice = "run the module once over the joined batches, or backpropagate before its next call"
            return advice, f" by `{stack.module}`"
        return DropInplace(stack.module), f" by `{stack.module}` (inplace=True)"
    if is_weight:
        return MoveWrite(name), ""
    if write.op == "__setitem__":
        return CloneSaved(name, "element"), ""
    if write.op in ("copy_", "fill_", "zero_", ".data =", "normal_", "uniform_", "random_"):
        return CloneSaved(name, "refill"), ""
    if "inplace" in evidence.source.text(stack.span, 400):
        return DropInplace(""), ""
    if "out=" in evidence.source.text(stack.span, 400):
        return DropInplace("", "out="), ""
    return OutOfPlace(name, out_of_place(evidence, write.stack)), ""


def _in_compiled_code(evidence: Evidence, failure: Failure) -> Finding | None:
    """torch.compile derives the backward pass while it compiles, and fails there."""
    if "modified by an inplace" not in failure.message:
        return None
    operations = evidence.record.compiled
    for index, write in enumerate(operations):
        if not (write.failed and write.in_place and write.inputs) or write.inputs[0] is None:
            continue
        target = _base(operations, write.inputs[0])
        savers = (one for one in operations[target + 1 : index] if one.op not in _KEEPS_NOTHING | _VIEWS)
        users = [one for one in savers if any(at is not None and _base(operations, at) == target for at in one.inputs)]
        saver = operations[target] if operations[target].op.strip("_") in _KEEPS_RESULT else next(iter(users), None)
        if saver is not None:
            names = evidence.source.names_in(evidence.span(write.stack))
            statement = evidence.source.statement_at(evidence.span(write.stack))
            name = (
                names[-1] if names and statement is not None and hasattr(statement, "target") else next(iter(names), "")
            )
            return Finding(
                "modified-inplace",
                "error",
                f"{named(name)} is overwritten after `{saver.op}` saved it for backward",
                evidence.site(write.stack, f"{named(name)} is overwritten here", "written"),
                some(evidence.site(saver.stack, f"`{saver.op}` saves it here", "saved")),
                gather(name, names),
                OutOfPlace(name, out_of_place(evidence, write.stack)),
                ("sight ends at torch.compile: the write is inferred from the graph that it captured",),
            )
    return None


def _base(operations: list[CompiledOp], index: int) -> int:
    while operations[index].op in _VIEWS and (source := next(iter(operations[index].inputs), None)) is not None:
        index = source
    return index
