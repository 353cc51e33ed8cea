"""Answers "why does this parameter not learn?"."""

from __future__ import annotations

import math
import re
from collections import deque

from msgspec import structs

from gradscope.diagnose import cuts, graphs
from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.lookup import common_owner, parameters_named
from gradscope.diagnose.phrases import listed
from gradscope.diagnose.starvation import cuts_before
from gradscope.diagnose.why_measurements import Measurements, spike_data, spike_lines
from gradscope.findings import Answer, Report
from gradscope.ops import node_name
from gradscope.quantities import counted
from gradscope.record.graph import ParameterId
from gradscope.record.parameters import Origin, last_norm, origins
from gradscope.record.status import ParameterStatus

LONGEST_PATH = 8
LONGEST_SUBJECT = 4  # names
_ROLES = (
    ("filled by", ("backward", "assign")),
    ("changed by", ("modify",)),
    ("read by", ("read",)),
    ("cleared by", ("clear",)),
)


def explain_parameter(report: Report, name: str) -> list[Answer]:
    evidence = Evidence(report.records[0])
    made, crash_cuts = origins(evidence.record), _crash_cuts(evidence)
    groups: dict[tuple[Origin | None, str], list[ParameterId]] = {}
    for index in parameters_named(evidence, name):
        groups.setdefault((made.get(index), _verdict(evidence, report, index, index in crash_cuts)), []).append(index)
    answers = []
    for group in groups.values():
        subject, several = _subject(evidence, group, made)
        verdict = _verdict(evidence, report, group[0], group[0] in crash_cuts, several)
        measurements = Measurements(evidence, group)
        lines = _lines(evidence, group, crash_cuts.get(group[0]), measurements)
        answers.append(Answer(subject, verdict, lines, measurements.data()))
    return answers


def explain_spikes(report: Report) -> Answer:
    """The run's spikes, which stand below the table of modules."""
    evidence = Evidence(report.records[0])
    jumps = evidence.record.jumps
    spikes = [spike_data(evidence, jump) for jump in jumps]
    return Answer("", "", tuple(spike_lines(evidence, jumps)), {"spikes": spikes})


def _crash_cuts(evidence: Evidence) -> dict[ParameterId, cuts.CutPath]:
    """Where each parameter's path ends, if the script died of a loss that has no grad_fn."""
    found: dict[ParameterId, cuts.CutPath] = {}
    for failure in evidence.record.failures:
        roots = [operand for operand in failure.operands if not operand.requires_grad]
        if failure.fatal and failure.backward is not None and roots:
            paths = cuts.observed(evidence, roots[0].cuts) + cuts.inferred(evidence, failure.stack)
            paths = [path for path in paths if path.cut.kind != "frozen"]
            while path := cuts.likeliest(evidence, paths):
                paths.remove(path)
                found = dict.fromkeys(path.sources, path) | found
    return found


def _subject(evidence: Evidence, group: list[ParameterId], made: dict[ParameterId, Origin]) -> tuple[str, bool]:
    """The heading of an answer, and whether it names several modules."""
    names = list(dict.fromkeys(map(evidence.parameter_name, group)))
    origin = made.get(group[0])
    if origin is None:
        owners = evidence.owners(group) if len(names) > 1 else names
        return _abridged(owners), len(owners) > 1
    # With its namesakes in view, no module's name would cover just this group.
    alone = [
        parameter if made.get(index, origin) == origin else structs.replace(parameter, name="", other_name="")
        for index, parameter in enumerate(evidence.record.parameters)
    ]
    owners = Evidence(structs.replace(evidence.record, parameters=alone)).owners(group)
    subject = _abridged(owners) if len(owners) > 1 else common_owner(names)
    times = f", {origin.models:,} times" if origin.models > 1 else ""
    return f"{subject} (created at {evidence.place(origin.span)}{times})", len(owners) > 1


def _abridged(names: list[str]) -> str:
    """A list of modules, in which those that differ only in their first index stand as one: `blocks.*.norm`."""
    if len(names) <= LONGEST_SUBJECT:
        return ", ".join(names)
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"(?<=[.\[])\d+\b", "*", name, count=1), []).append(name)
    shown = [pattern if len(members) > 1 else members[0] for pattern, members in alike.items()]
    if len(shown) > LONGEST_SUBJECT:
        shown[LONGEST_SUBJECT:] = ["..."]
    return f"{', '.join(shown)} ({len(names):,} modules)"


def _verdict(evidence: Evidence, report: Report, index: ParameterId, cut_in_crash: bool, several: bool = False) -> str:
    status = evidence.statuses[index]
    for finding in report.findings:
        named = index in finding.parameters or (cut_in_crash and finding.fatal and finding.code == "graph-cut")
        if finding.record == 0 and named and not (status.facts.moved and finding.severity == "note"):
            where = f" at {evidence.place(finding.cause.span)}" if finding.cause else ""
            return f"{finding.title} ({finding.code}{where})"
    singular, plural = _state(status)
    return plural if several else singular


def _state(status: ParameterStatus) -> tuple[str, str]:
    """How a parameter that no finding concerns has fared, said of one module and of several."""
    facts = status.facts
    if not facts.trainable:
        return "it is frozen", "they are frozen"
    if not status.got_gradient and facts.moved:
        return "it gets no gradient, and is updated by hand", "they get no gradient, and are updated by hand"
    if not status.got_gradient:
        return "it gets no gradient", "they get no gradient"
    if facts.last_norm == 0 and facts.had_nonzero_grad:
        return "its gradient has become zero", "their gradients have become zero"
    if facts.last_norm == 0:
        return "its gradient is always zero", "their gradients are always zero"
    if math.isnan(last_norm(facts) or 0):
        return "its last gradient was NaN or infinite", "their last gradients were NaN or infinite"
    if not status.stepped and facts.moved:
        return "it is changed by the script, not by an optimizer", "they are changed by the script, not by an optimizer"
    if not status.stepped:
        return "it gets a gradient, but no optimizer steps it", "they get gradients, but no optimizer steps them"
    if facts.moved:
        return "it learns", "they learn"
    if not status.never_moved:
        return "it is stepped; whether it moved is not known", "they are stepped; whether they moved is not known"
    return "it gets a gradient and has not moved", "they get gradients and have not moved"


def _lines(
    evidence: Evidence, group: list[ParameterId], crash_cut: cuts.CutPath | None, measurements: Measurements
) -> tuple[tuple[str, str], ...]:
    record = evidence.record
    facts = [record.parameters[index] for index in group]
    lines = [("path", _ending(evidence, crash_cut) if crash_cut else _path(evidence, group[0]))]
    events = [event for index in group for history in evidence.histories[index] for event in history.events]
    for topic, kinds in _ROLES:
        if places := list(dict.fromkeys(evidence.place(event.stack) for event in events if event.kind in kinds)):
            lines.append((topic, ", ".join(places)))
    if norm := _norm(evidence, group):
        lines.append(("gradient norm", norm))
    lines += measurements.gradient_lines()
    # A gradient can turn zero after the last iteration in which its path was measured.
    is_unexplained = any(parameter.last_norm == 0 for parameter in facts) and "zero from" not in dict(lines)
    for blockage in record.blockages:
        if is_unexplained and not set(group).isdisjoint(blockage.parameters):
            where = f"`{node_name(blockage.op)}` at {evidence.place(blockage.stack)}"
            lines.append(
                ("zero from", f"{where} got a gradient and passed on only zeros, in iteration {blockage.iteration}")
            )
    by_hand = [
        f"updated by hand at {evidence.place(parameter.updated)}"
        for parameter in facts
        if parameter.updated is not None
    ][:1]
    moved = sum(parameter.moved for parameter in facts)
    lines.append(("optimizer", "; ".join(_optimizers(evidence, group) + by_hand) or "none"))
    lines += measurements.update_lines()
    lines.append(("moved", "yes" if moved == len(facts) else f"{moved} of {len(facts)} tensors" if moved else "no"))
    return tuple(lines)


def _norm(evidence: Evidence, group: list[ParameterId]) -> str:
    parameters = evidence.record.parameters
    norms = {index: norm for index in group if (norm := last_norm(parameters[index])) is not None}
    if not norms:
        return ""
    if spoiled := sum(map(math.isnan, norms.values())):
        return "NaN or inf at the end" + (f", in {spoiled} of {len(group)} tensors" if len(group) > 1 else "")
    # Of the models that one line made, only one tensor of each name counts.
    by_name = {evidence.parameter_name(index): norms[index] for index in sorted(norms, key=norms.__getitem__)}
    total = f"{math.hypot(*by_name.values()):.3g} at the end"
    highest = max(norms, key=lambda index: parameters[index].peak_norm)
    peak = parameters[highest].peak_norm
    if not any(parameters[index].had_nonzero_grad for index in norms):
        return "0 throughout"
    if len(by_name) == 1:
        return f"{total}, {peak:.3g} at its peak"
    return f"{total}, over {len(by_name):,} tensors; `{evidence.parameter_name(highest)}` peaked highest, at {peak:.3g}"


def _optimizers(evidence: Evidence, group: list[ParameterId]) -> list[str]:
    """Those that one line made are given as one, and those that share a name get their lines."""
    record = evidence.record
    steps: dict[str, dict[str, int]] = {}
    for index in sorted({optimizer for member in group for optimizer in record.parameters[member].optimizers}):
        places = steps.setdefault(evidence.optimizer_name(index), {})
        place = evidence.place(record.optimizers[index].born)
        places[place] = places.get(place, 0) + record.optimizers[index].steps
    return [
        f"`{name}`{f' (created at {place})' if len(places) > 1 else ''}, {counted(count, 'step')}"
        for name, places in steps.items()
        for place, count in places.items()
    ]


def _ending(evidence: Evidence, path: cuts.CutPath) -> str:
    return f"ends at {evidence.place(path.cut.stack)}, where {cuts.account_of(evidence, path).what} cuts the graph"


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
                f"{stack.module or node_name(graph.nodes[at].op)} ({evidence.place(stack.span)})",
            )
            at = came_from[at]
        shown = list(steps.values())[::-1]
        if len(shown) > LONGEST_PATH:
            shown[3:-3] = [f"{len(shown) - 6} more"]
        return " -> ".join([*shown, f"backward ({evidence.place(call.stack)})"])
    parameter = evidence.record.parameters[index]
    for path, _, _ in cuts_before(evidence, {index}):
        return _ending(evidence, path)
    frozen = next((cut for cut in evidence.record.cuts if cut.kind == "frozen" and index in cut.sources), None)
    if frozen is not None and not parameter.trainable:
        return f"none: {listed(evidence.owners([index]))} is frozen at {evidence.place(frozen.stack)}"
    if parameter.reached:
        return f"it was in the graphs of {counted(parameter.reached, 'backward call')}, none of which the record kept"
    return (
        "none: no operation used it"
        if parameter.used is None
        else f"used at {evidence.place(parameter.used)}, and the result reaches no loss"
    )
