"""Answers "why does this parameter not learn?"."""

from __future__ import annotations

import difflib
import re
from collections import deque

from gradscope.diagnose import cuts, graphs
from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.phrases import listed
from gradscope.diagnose.starvation import cuts_before
from gradscope.errors import GradscopeError
from gradscope.findings import Answer, Report
from gradscope.quantities import counted
from gradscope.record.graph import ParameterId

LONGEST_PATH = 8
_ROLES = (
    ("filled by", ("backward", "assign")),
    ("changed by", ("modify",)),
    ("read by", ("read",)),
    ("cleared by", ("clear",)),
)


def explain_parameter(report: Report, name: str) -> list[Answer]:
    """`name` is a parameter or a module, in full or from any dot on."""
    evidence = Evidence(report.records[0])
    names = [evidence.parameter_name(index) for index in range(len(evidence.record.parameters))]
    for start in ("^", r"(^|\.)"):
        if chosen := [at for at, one in enumerate(names) if re.search(rf"{start}{re.escape(name)}($|[.\[])", one)]:
            break
    else:
        known = sorted({*names, *(one.rpartition(".")[0] for one in names)} - {""})
        nearest = difflib.get_close_matches(name, known, n=5, cutoff=0.3) or known[:5]
        hint = f"the nearest names are {', '.join(nearest)}" if nearest else "this run saw no parameters"
        raise GradscopeError(f"no parameter or module is called {name!r}: {hint}")
    groups: dict[str, list[ParameterId]] = {}
    for index in chosen:
        groups.setdefault(_verdict(evidence, report, index), []).append(index)
    return [
        Answer(
            ", ".join(evidence.owners(group)) if len(group) > 1 else names[group[0]], verdict, _lines(evidence, group)
        )
        for verdict, group in groups.items()
    ]


def _verdict(evidence: Evidence, report: Report, index: ParameterId) -> str:
    one = evidence.record.parameters[index]
    for finding in report.findings:
        if finding.record == 0 and index in finding.parameters and not (one.moved and finding.severity == "note"):
            where = f" at {evidence.place(finding.cause.span)}" if finding.cause else ""
            return f"{finding.title} ({finding.code}{where})"
    if not one.trainable:
        return "it is frozen"
    if not (one.gradients or one.differentiated):
        return "it gets no gradient" + (", and is moved by hand" if one.moved else "")
    if one.last_norm == 0:
        return "its gradient has become zero" if one.peak_norm else "its gradient is always zero"
    if one.moved:
        return "it learns"
    return "it gets a gradient and has not moved" + ("; look at the learning rate" if one.optimizers else "")


def _lines(evidence: Evidence, group: list[ParameterId]) -> tuple[tuple[str, str], ...]:
    record = evidence.record
    facts = [record.parameters[index] for index in group]
    lines = [("path", _path(evidence, group[0]))]
    events = [event for index in group for history in evidence.histories[index] for event in history.events]
    for topic, kinds in _ROLES:
        if places := list(dict.fromkeys(evidence.place(event.stack) for event in events if event.kind in kinds)):
            lines.append((topic, ", ".join(places)))
    norms = [one.last_norm for one in facts if one.last_norm is not None]
    if norms:
        peak = max(one.peak_norm for one in facts)
        lines.append(
            (
                "gradient norm",
                f"{sum(norm**2 for norm in norms) ** 0.5:.3g} at the end; the largest of one tensor was {peak:.3g}",
            )
        )
    for blockage in record.blockages if not all(norms) else ():
        if not set(group).isdisjoint(blockage.parameters):
            where = f"`{graphs.spoken(blockage.op)}` at {evidence.place(blockage.stack)}"
            lines.append(
                ("zero from", f"{where} got a gradient and passed on only zeros, in iteration {blockage.iteration}")
            )
    optimizers = sorted({optimizer for one in facts for optimizer in one.optimizers})
    held = [f"`{evidence.optimizer_name(one)}`, {counted(record.optimizers[one].steps, 'step')}" for one in optimizers]
    by_hand = [f"updated by hand at {evidence.place(one.updated)}" for one in facts if one.updated is not None][:1]
    moved = sum(one.moved for one in facts)
    lines.append(("optimizer", "; ".join(held + by_hand) or "none"))
    lines.append(("moved", "yes" if moved == len(facts) else f"{moved} of {len(facts)} tensors" if moved else "no"))
    return tuple(lines)


def _path(evidence: Evidence, index: ParameterId) -> str:
    for call in evidence.kept_calls + evidence.record.backwards:
        graph = evidence.graph(call)
        leaf = next((at for at, node in enumerate(graph.nodes) if node.parameter == index), None) if graph else None
        if graph is None or leaf is None:
            continue
        users, came_from, queue = graphs.consumers(graph), {leaf: leaf}, deque([leaf])
        while (at := queue.popleft()) not in graph.roots:
            queue += [user for user in users[at] if came_from.setdefault(user, at) == at]
        steps: dict[str, str] = {}
        while at != leaf:
            stack = evidence.stack(graph.nodes[at].stack)
            steps.setdefault(
                f"{stack.module}{evidence.place(stack.span)}",
                f"{stack.module or graphs.spoken(graph.nodes[at].op)} ({evidence.place(stack.span)})",
            )
            at = came_from[at]
        shown = list(steps.values())[::-1]
        if len(shown) > LONGEST_PATH:
            shown[3:-3] = [f"{len(shown) - 6} more"]
        return " -> ".join([*shown, f"backward ({evidence.place(call.stack)})"])
    one = evidence.record.parameters[index]
    for cut, _, _ in cuts_before(evidence, {index}):
        return (
            f"ends at {evidence.place(cut.mark.stack)}, where {cuts.account_of(evidence, cut).what} drops the history"
        )
    frozen = next((mark for mark in evidence.record.marks if mark.kind == "frozen" and index in mark.sources), None)
    if frozen is not None and not one.trainable:
        return f"none: {listed(evidence.owners([index]))} is frozen at {evidence.place(frozen.stack)}"
    if one.reached:
        return f"it was in the graphs of {counted(one.reached, 'backward call')}, none of which the record kept"
    return (
        "none: no operation used it"
        if one.used is None
        else f"used at {evidence.place(one.used)}, and the result reaches no loss"
    )
