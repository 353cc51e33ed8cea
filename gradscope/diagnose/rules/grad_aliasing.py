"""A `.grad` tensor is overwritten while another name or another parameter relies on it."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator

from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed, named
from gradscope.diagnose.uses import keeps_reference
from gradscope.findings import Finding
from gradscope.record.facts import KeptGradient
from gradscope.record.graph import ParameterId
from gradscope.record.places import StackId
from gradscope.record.training import Event
from gradscope.remedies.gradients import CloneGrad
from gradscope.source.flow import drops_value, follow

LIVE_VIEW_USES = 3


def find(evidence: Evidence) -> Iterator[Finding]:
    for kept in evidence.record.kept_gradients:
        if (taken := _stale_take(evidence, kept)) is not None:
            yield _kept(evidence, kept, taken)
    yield from _shared(evidence)


def _stale_take(evidence: Evidence, kept: KeptGradient) -> StackId | None:
    """Where the reference was taken, if the use went through one from before the overwrite."""
    takes = [stack for stack in kept.takes if keeps_reference(evidence, stack) and not evidence.stack(stack).library]
    if kept.alias is not None:
        same_line = (one for one in takes if _line(evidence, one) == _line(evidence, kept.alias))
        taken = next(same_line, kept.alias)
    else:
        use = evidence.source.node_at(evidence.span(kept.used))
        fetched = [one for one in kept.retaken if _consumer(evidence, one) is use]
        renewed = any(keeps_reference(evidence, one) for one in kept.retaken if one not in fetched)
        if not takes or len(fetched) >= kept.times or (renewed and not kept.references_grew):
            return None
        taken = takes[0]
    # Taken once and read after every backward call, it serves as a live view.
    live_view = kept.takes.get(taken, 1) == 1 and kept.generations >= LIVE_VIEW_USES and kept.times == 1
    return None if live_view else taken


def _consumer(evidence: Evidence, take: StackId) -> ast.AST | None:
    """The operation that a fetched `.grad` goes straight into."""
    around = list(evidence.source.ancestors(evidence.source.node_at(evidence.span(take))))[1:]
    operations = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.FormattedValue, ast.stmt)
    return next((node for node in around if isinstance(node, operations)), None)


def _line(evidence: Evidence, stack: StackId) -> tuple[str, int] | None:
    span = evidence.span(stack)
    return (span.file, span.line) if span else None


def _kept(evidence: Evidence, kept: KeptGradient, taken: StackId) -> Finding:
    holders = follow(evidence.source, evidence.stack(taken).frames, drops_value).names()
    name = next(iter(holders), "")
    return Finding(
        "grad-aliasing",
        "warning",
        f"{named(name, 'a kept gradient')} is the .grad tensor itself, and is overwritten before it is used",
        evidence.site(taken, "this keeps a reference, not a copy", "taken"),
        some(
            evidence.site(kept.overwritten, "the tensor is overwritten here", "written"),
            evidence.site(kept.used, "and read here, with the new values", "used"),
        ),
        gather(holders[:3], evidence.names_at(kept.used)[:3], evidence.names_at(taken)),
        CloneGrad(name),
        (".detach() and .data share the memory too",),
        count=kept.count,
        iteration=kept.iteration,
        parameters=tuple(
            sorted(
                {one for call in evidence.record.calls if kept.parameter in call.parameters for one in call.parameters}
            )
        ),
    )


def _shared(evidence: Evidence) -> Iterator[Finding]:
    harmed: dict[tuple[Event, Event], Counter[ParameterId]] = {}
    for history in evidence.record.histories:
        pending, spoiled = False, None
        for event in history.events:
            if event.kind in ("assign", "backward"):
                pending = True
            elif event.kind == "overwritten" and pending:
                spoiled = spoiled or event
            elif event.kind == "step":
                if spoiled:
                    harmed.setdefault((spoiled, event), Counter()).update(history.counts)
                pending, spoiled = False, None
    for (spoiled, step), counts in harmed.items():
        # The giver's history shows the assignment as a read.
        seen = [event.stack for history in evidence.histories[min(counts)] for event in history.events]
        assignments = {
            event.stack for past in evidence.record.histories for event in past.events if event.kind == "assign"
        }
        assigned = next((stack for stack in seen if stack in assignments), None)
        if max(counts.values()) < 2 or assigned is None:
            continue
        owners = evidence.owners(counts)
        yield Finding(
            "grad-aliasing",
            "warning",
            f"{listed(owners)} shares its .grad tensors with other parameters, which overwrite them before the step",
            evidence.site(assigned, "both parameters have the same tensor from here on", "taken"),
            some(
                evidence.site(spoiled.stack, "written here, through the other parameter", "written"),
                evidence.site(step.stack, "this step applies what is left", "stepped"),
            ),
            gather(evidence.names_at(assigned), owners),
            CloneGrad("", assigned=True),
            count=max(counts.values()),
            parameters=tuple(index for index, one in enumerate(evidence.record.parameters) if one.gradients),
        )
