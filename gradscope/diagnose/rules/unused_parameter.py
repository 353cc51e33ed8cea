"""A trainable parameter is in an optimizer and never in the loss."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from dataclasses import replace

from gradscope.diagnose.branches import unreached_use
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.excuses import GRADIENT_ELSEWHERE, LIBRARY_PART
from gradscope.diagnose.phrases import listed, verb
from gradscope.diagnose.respelling import is_read_later
from gradscope.diagnose.starvation import cuts_before, lacking_gradient, without_gradient
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict
from gradscope.findings import Annotation, Finding, Site
from gradscope.quantities import counted
from gradscope.record.facts import Failure
from gradscope.record.graph import ParameterId
from gradscope.record.places import Span, StackId
from gradscope.remedies.results import AssignResult
from gradscope.source.files import span_of
from gradscope.source.syntax import text
from gradscope.torch_errors import FailureKind, classify

_BEHIND_A_CUT = Excuse("dismissed", "its output reaches the loss through a cut, which is graph-cut")
_PICKED_AT_TIMES = Excuse("note", "others like it are each used only now and then, as experts are")


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    """Explain the error with which DistributedDataParallel waits for every parameter's gradient."""
    if not failure.parameters or classify(failure) is not FailureKind.DDP_UNFINISHED:
        return None
    parameters = evidence.record.parameters
    most = max(parameters[index].gradients for index in failure.parameters)
    unused = {index for index in failure.parameters if parameters[index].gradients < most}
    if not unused:
        return None
    finding, owners = _finding(evidence, unused), evidence.owners(unused)
    return replace(
        finding,
        severity="error",
        title=f"DistributedDataParallel waits for the gradient of {listed(owners)},"
        f" which {verb(owners, 'was', 'were')} not in the loss",
        sites=finding.sites + some(evidence.site(failure.stack, "the next forward pass raises here", "needed")),
        notes=("find_unused_parameters=True is right only where parameters are unused on purpose",),
    )


def _detect(evidence: Evidence) -> Iterator[Suspicion[None]]:
    record = evidence.record
    unused = {index for index in lacking_gradient(evidence) if not record.parameters[index].reached}
    cut_off = {index for _, _, explained in cuts_before(evidence, without_gradient(evidence)) for index in explained}
    excuses = _picked_at_times(evidence, unused) | dict.fromkeys(cut_off, _BEHIND_A_CUT)
    for owner, members in evidence.by_owner(unused - excuses.keys()).items():
        if not any(map(evidence.ran_in_training, members)) and (use := unreached_use(evidence, owner, min(members))):
            reason = f"it is used at {evidence.place(use)}, under a condition that this run did not meet"
            excuses.update(dict.fromkeys(members, Excuse("note", reason)))
    groups: dict[tuple[bool, Excuse | None], set[ParameterId]] = {}
    for index in sorted(unused):
        groups.setdefault((evidence.ran_in_training(index), excuses.get(index)), set()).add(index)
    for (_, excuse), parameters in groups.items():
        yield Suspicion(None, parameters=parameters, excuses=[excuse] if excuse else [])


def _picked_at_times(evidence: Evidence, unused: set[ParameterId]) -> dict[ParameterId, Excuse]:
    """Of the unused parameters, those whose siblings are in some backward calls and not in all."""
    parameters = evidence.record.parameters
    most = max((parameter.reached for parameter in parameters), default=0)
    occasional = {(parameter.born, parameter.shape) for parameter in parameters if 0 < parameter.reached < most}
    return {
        index: _PICKED_AT_TIMES for index in unused if (parameters[index].born, parameters[index].shape) in occasional
    }


def _finding(evidence: Evidence, unused: Collection[ParameterId]) -> Finding:
    record, owners = evidence.record, evidence.owners(unused)
    who, first = listed(owners), min(unused)
    ran = [record.parameters[index] for index in unused if evidence.ran_in_training(index)]
    dropped = max((facts for facts in ran if not facts.reached), key=lambda facts: facts.used_order, default=None)
    born, creation = record.parameters[first].born, evidence.creation_of(first, owners[0])
    remedy: AssignResult | str
    if dropped is not None:
        title = f"{who} {verb(owners, 'runs', 'run')}, but the result never reaches the loss"
        cause = evidence.site(dropped.used, "this result is dropped", "used")
        sites = some(evidence.site(born, f"`{owners[0]}` is created here", "born", None, creation))
        remedy = _assignment(evidence, dropped.used) or f"use this result in the output or the loss, or remove {who}"
    else:
        title = f"{who} {verb(owners, 'is', 'are')} in the optimizer, but never used"
        cause = evidence.site(born, f"`{owners[0]}` is created here, and never used", "born", None, creation)
        sites = some(_repeated_sibling(evidence, creation or evidence.span(born)))
        remedy = f"use {who} in the forward pass, or remove {verb(owners, 'it', 'them')}"
    annotation = Annotation("unused", f"{', '.join(owners[:3])}: not in the loss", cause.span if cause else None)
    return Finding(
        "unused-parameter",
        "warning",
        title,
        cause,
        sites,
        gather(owners[:4], evidence.source.names_in(cause.span if cause else None)),
        remedy,
        (f"{counted(len(unused), 'parameter')} got no gradient in {counted(record.observed_iterations, 'iteration')}",),
        parameters=tuple(sorted(unused)),
        excerpt=evidence.excerpt(next(iter(evidence.kept_calls), None), annotation),
    )


def _repeated_sibling(evidence: Evidence, creation: Span | None) -> Site | None:
    """The second call, in one method, of a layer that is made just like the unused one, as after copy and paste."""
    made = evidence.source.statement_at(creation)
    owner = evidence.source.enclosing(made, ast.ClassDef)
    if creation is None or owner is None or not isinstance(made, ast.Assign):
        return None
    alike = {
        text(statement.targets[0])
        for statement in evidence.source.block_of(made)
        if isinstance(statement, ast.Assign) and statement is not made and text(statement.value) == text(made.value)
    }
    for method in owner.body:
        seen = set()
        calls = [node for node in ast.walk(method) if isinstance(node, ast.Call) and text(node.func) in alike]
        for call in sorted(calls, key=lambda node: (node.lineno, node.col_offset)):
            if (layer := text(call.func)) in seen:
                label = f"`{layer}` is made with the same arguments, and is called a second time here"
                return evidence.site(None, label, "used", None, span_of(call, creation))
            seen.add(layer)
    return None


def _assignment(evidence: Evidence, stack: StackId | None) -> AssignResult | None:
    """The remedy for a statement such as `self.norm(x)`, after which `x` is used again."""
    statement = evidence.source.statement_at(evidence.span(stack))
    if not isinstance(statement, ast.Expr) or not isinstance(call := statement.value, ast.Call):
        return None
    if call is not evidence.source.node_at(evidence.span(stack)) or len(call.args) != 1:
        return None
    if isinstance(call.args[0], ast.Name) and is_read_later(evidence.source, statement, call.args[0].id):
        return AssignResult(call.args[0].id, ast.unparse(call))
    return None


def _describe(evidence: Evidence, verdict: Verdict[None]) -> Finding:
    return _finding(evidence, verdict.parameters)


RULES = (
    Rule(
        "unused-parameter",
        "unused",
        "parameters in an optimizer that are in no loss",
        "unused parameters",
        _detect,
        _describe,
        excuses=(*GRADIENT_ELSEWHERE, LIBRARY_PART),
        rests_on_absence=True,
        blinded_by=("backward-calls",),
        follows_from=("checkpoint", "not-optimized", "graph-cut", "shared-gradient"),
        applies=lambda evidence: bool(evidence.record.calls and evidence.stepping_optimizers),
    ),
)
