"""A trainable parameter is in an optimizer and never in the loss."""

from __future__ import annotations

from collections.abc import Iterator

from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed, verb
from gradscope.diagnose.starvation import cuts_before, without_gradient
from gradscope.findings import Annotation, Finding, Severity
from gradscope.quantities import counted
from gradscope.record.facts import Failure
from gradscope.record.graph import ParameterId
from gradscope.record.training import Parameter


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    """DistributedDataParallel waits for every parameter's gradient."""
    if not failure.parameters or "finished reduction" not in failure.message:
        return None
    record = evidence.record
    most = max(record.parameters[one].gradients for one in failure.parameters)
    idle = {one for one in failure.parameters if record.parameters[one].gradients < most}
    if not idle:
        return None
    finding = _tell(evidence, idle, "error")
    owners = evidence.owners(idle)
    return Finding(
        finding.code,
        "error",
        f"DistributedDataParallel waits for the gradient of {listed(owners)}, which was not in the loss",
        finding.cause,
        finding.sites + some(evidence.site(failure.stack, "the next forward pass raises here", "needed")),
        finding.names,
        finding.help,
        ("find_unused_parameters=True is right only where parameters are idle on purpose",),
        parameters=finding.parameters,
        excerpt=finding.excerpt,
    )


def find(evidence: Evidence) -> Iterator[Finding]:
    record = evidence.record
    idle = without_gradient(evidence) if record.calls else set()
    idle -= {one for _, _, explained in cuts_before(evidence, idle) for one in explained}
    groups: dict[tuple[bool, bool], set[ParameterId]] = {}
    for index in sorted(idle):
        one = record.parameters[index]
        if not one.reached:
            groups.setdefault((evidence.ran_in_training(index), _may_be_meant(evidence, one)), set()).add(index)
    for (_, meant), parameters in groups.items():
        yield _tell(evidence, parameters, "note" if meant else "warning")


def _may_be_meant(evidence: Evidence, parameter: Parameter) -> bool:
    """A spare part of a library's model, or one of several alike of which each is picked only now and then."""
    if parameter.in_library:
        return True
    record = evidence.record
    most = max(one.reached for one in record.parameters)
    alike = (one for one in record.parameters if one.born == parameter.born and one.shape == parameter.shape)
    return any(0 < one.reached < most for one in alike)


def _tell(evidence: Evidence, parameters: set[ParameterId], severity: Severity) -> Finding:
    facts = [evidence.record.parameters[index] for index in sorted(parameters)]
    owners = evidence.owners(parameters)
    who, it = listed(owners), verb(owners, "it", "them")
    dropped = [evidence.record.parameters[index] for index in parameters if evidence.ran_in_training(index)]
    used = max((one for one in dropped if not one.reached), key=lambda one: one.used_order, default=None)
    born = evidence.site(
        facts[0].born,
        f"`{owners[0]}` is made here" + ("" if used else ", and not called"),
        "born",
        None,
        evidence.birthplace(min(parameters)),
    )
    if used is not None:
        title = f"{who} {verb(owners, 'runs', 'run')}, but the result never reaches the loss"
        cause, sites = evidence.site(used.used, "this result is dropped", "used"), some(born)
        advice = f"use this result in the output or the loss, or remove {who}"
    else:
        title = f"{who} {verb(owners, 'is', 'are')} in the optimizer, and never used"
        cause, sites, advice = born, (), f"call {who} in the forward pass, or remove {it}"
    call = next(iter(evidence.kept_calls), None)
    return Finding(
        "unused-parameter",
        severity,
        title,
        cause,
        sites,
        gather(owners[:4], evidence.names_at(used.used if used else facts[0].born)),
        advice,
        (
            f"{counted(len(parameters), 'parameter')} got no gradient in"
            f" {counted(evidence.record.iterations, 'iteration')}",
        ),
        parameters=tuple(sorted(parameters)),
        excerpt=evidence.excerpt(
            call, Annotation("unused", f"{', '.join(owners[:3])}: not in the loss", cause.span if cause else None)
        ),
    )
