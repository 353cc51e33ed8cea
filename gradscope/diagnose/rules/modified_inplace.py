"""A tensor is overwritten between the operation that saved it and the backward call that needs it."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace

from gradscope import ops
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import named
from gradscope.diagnose.respelling import out_of_place, write_to_part
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Annotation, Finding, Highlight, Inference
from gradscope.ops import Trait
from gradscope.record.facts import CompiledOp, Failure, HiddenWrite, Overwrite, Write
from gradscope.record.graph import Backward
from gradscope.record.places import StackId
from gradscope.remedies import Remedy
from gradscope.remedies.writes import CloneSaved, DropInplace, MoveStep, MoveWrite
from gradscope.torch_errors import FailureKind, classify

_CLONE_NOTE = "a .clone() elsewhere, or writing through .data, can hide the error and leave the gradient wrong"
_OLD_GRAPH = Excuse("dismissed", "the graph is an old one, which has a finding of its own")
_BY_LIBRARY = Excuse("dismissed", "a library makes the write, and is taken to know what it does")


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    if failure.backward is None:
        return _in_compiled_code(evidence, failure)
    if failure.overwrite is None or failure.node is None:
        return None
    return _overwrite_finding(evidence, failure.backward, failure.node, failure.overwrite)


def _detect(evidence: Evidence) -> Iterator[Suspicion[HiddenWrite]]:
    """Writes to saved tensors that torch's version check let through."""
    for hidden in evidence.record.hidden_writes:
        write, graph = hidden.overwrite.write, evidence.graph(hidden.backward)
        if write is None or graph is None:
            continue
        node = graph.nodes[hidden.node]
        excuses = excuses_that_hold(
            (_OLD_GRAPH, node.age and node.visits),
            (_BY_LIBRARY, write.optimizer is None and evidence.stack(write.stack).library),
        )
        span = evidence.span(_writer(evidence, write))
        yield Suspicion(hidden, span, (), hidden.count, 0, hidden.backward.iteration, excuses, proven=True)


def _describe(evidence: Evidence, verdict: Verdict[HiddenWrite]) -> Finding:
    hidden, write = verdict.details, verdict.details.overwrite.write
    finding = _overwrite_finding(evidence, hidden.backward, hidden.node, hidden.overwrite)
    way = "this optimizer's step" if write and write.optimizer is not None else "a write through .data"
    note = f"torch raises no error, because {way} does not increase the version counter"
    return replace(finding, title=f"{finding.title}, so the gradient is silently wrong", notes=(note,))


def _overwrite_finding(evidence: Evidence, call: Backward, index: int, overwrite: Overwrite) -> Finding:
    graph = evidence.graph(call)
    assert graph is not None
    node, write, tensor = graph.nodes[index], overwrite.write, overwrite.tensor
    writer = _writer(evidence, write) if write else None
    targets = evidence.names_at(writer) if write and write.optimizer is None else []
    name = _name(evidence, overwrite, writer, node.stack) or next(iter(targets), "")
    what, op = named(name), ops.node_name(node.op).removeprefix("native_")
    remedy, actor = _advise(evidence, call, node.stack, overwrite, name)
    kept = "its result" if overwrite.slot.startswith("result") else what
    saved = evidence.site(node.stack, f"`{op}` saves {kept} here for its backward", "saved")
    written = evidence.site(writer, f"{what} is overwritten here{actor}", "written")
    aliases = evidence.tensor_names(tensor)[:4]
    return Finding(
        "modified-inplace",
        "error",
        f"{what} is overwritten after `{op}` saved it for backward",
        written or saved,
        some(saved if written else None, evidence.site(call.stack, "the old value is needed here", "needed")),
        gather(name, targets[:2], aliases, evidence.stack(writer).module, evidence.names_at(node.stack)),
        remedy,
        (*_notes(overwrite), _CLONE_NOTE),
        excerpt=evidence.excerpt(
            call,
            Highlight(index, "saved", f"saved {name}".strip()),
            Annotation("write", f"overwrites {name}".strip(), evidence.span(writer), index),
        ),
    )


def _writer(evidence: Evidence, write: Write) -> StackId | None:
    """Where to blame a write: at the call of `step`, when the user's own optimizer class makes it."""
    if write.optimizer is not None and not evidence.stack(write.stack).library:
        return evidence.record.optimizers[write.optimizer].stepped
    return write.stack


def _name(evidence: Evidence, overwrite: Overwrite, writer: StackId | None, saver: StackId) -> str:
    tensor = overwrite.tensor
    if tensor.parameter is not None:
        return evidence.parameter_name(tensor.parameter)
    name, span = evidence.spoken_name(tensor.names, writer)
    return name if span else evidence.tensor_name(tensor, saver)


def _notes(overwrite: Overwrite) -> list[str]:
    if overwrite.write is None:
        return [Inference("the write was not seen: it came from compiled code, an extension or another thread")]
    if overwrite.inferred:
        return [
            Inference("this node hides what it saved, so the write is inferred from the version in torch's message")
        ]
    if overwrite.tensor.view and overwrite.write.op == "__setitem__":
        return ["all views of a tensor share one version counter, so a write to any part counts"]
    return []


def _advise(
    evidence: Evidence, call: Backward, saver: StackId, overwrite: Overwrite, name: str
) -> tuple[Remedy | str, str]:
    """The remedy, and who wrote, as the end of a label."""
    write, tensor = overwrite.write, overwrite.tensor
    if write is None:
        return CloneSaved(name, "unseen"), ""
    stack = evidence.stack(write.stack)
    if write.optimizer is not None:
        has_own_loss = any(other.first.stack != call.stack for other in evidence.record.calls)
        return MoveStep(evidence.optimizer_name(write.optimizer), has_own_loss), " by the step"
    if write.op.startswith("embedding"):
        return CloneSaved(name, "max_norm"), " by max_norm"
    if stack.library.startswith("torch.nn.modules") and not ops.writes_in_place(write.op):
        if "norm" in write.op:
            advice = "run the module once over the concatenated batches, or call backward before its next call"
            return advice, f" by `{stack.module}`, which updates its running statistics"
        return DropInplace(stack.module), f" by `{stack.module}` (inplace=True)"
    if tensor.parameter is not None:
        return MoveWrite(name), ""
    if write.op == "__setitem__":
        in_one_loop = set(evidence.loops(saver)) & set(evidence.loops(write.stack)) - set(evidence.loops(call.stack))
        if tensor.view and in_one_loop and not overwrite.slot.startswith("result"):  # a table that is filled row by row
            return CloneSaved(name, "rows"), ""
        return write_to_part(evidence, write.stack, name), ""
    if write.op == ".data =" or ops.of_call(write.op).has(Trait.REFILLS):
        return CloneSaved(name, "refill"), ""
    return out_of_place(evidence, write.stack, name), ""


def _in_compiled_code(evidence: Evidence, failure: Failure) -> Finding | None:
    """The finding for torch.compile, which derives the backward pass while it compiles, and fails there."""
    if classify(failure) is not FailureKind.SAVED_TENSOR_MODIFIED:
        return None
    operations = evidence.record.compiled
    for index, write in enumerate(operations):
        saver = _compiled_saver(operations, index) if write.failed and write.in_place else None
        if saver is None:
            continue
        names = evidence.names_at(write.stack)
        statement = evidence.source.statement_at(evidence.span(write.stack))
        name = ast.unparse(statement.target) if isinstance(statement, ast.AugAssign) else next(iter(names), "")
        return Finding(
            "modified-inplace",
            "error",
            f"{named(name)} is overwritten after `{saver.op}` saved it for backward",
            evidence.site(write.stack, f"{named(name)} is overwritten here", "written"),
            some(evidence.site(saver.stack, f"`{saver.op}` saves it here", "saved")),
            gather(name, names),
            out_of_place(evidence, write.stack, name),
            (
                Inference(
                    "gradscope cannot see inside torch.compile: the write is inferred from the graph that it captured"
                ),
            ),
        )
    return None


def _compiled_saver(operations: list[CompiledOp], write: int) -> CompiledOp | None:
    """The earlier operation that saves the tensor which this one writes to."""
    written = next(iter(operations[write].inputs), None)
    if written is None:
        return None
    target = _base(operations, written)
    if ops.of_call(operations[target].op).has(Trait.SAVES_RESULT):
        return operations[target]
    for operation in operations[target + 1 : write]:
        bases = {_base(operations, index) for index in operation.inputs if index is not None}
        if target in bases and not ops.of_call(operation.op).has(Trait.SAVES_NOTHING):
            return operation
    return None


def _base(operations: list[CompiledOp], index: int) -> int:
    """The operation whose result this one's is a view of."""
    while ops.of_call(operations[index].op).has(Trait.VIEW):
        source = next(iter(operations[index].inputs), None)
        if source is None:
            break
        index = source
    return index


RULES = (
    Rule(
        "modified-inplace",
        "hidden-write",
        "a write to a saved tensor that torch does not notice",
        "in-place writes",
        _detect,
        _describe,
        unit="backward call",
    ),
)
