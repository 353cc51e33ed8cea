"""Words the finding for a cut whose value enters a loss."""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace

from gradscope.diagnose import cuts
from gradscope.diagnose.cuts import Account, CutPath
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.findings import Finding, Severity, Site
from gradscope.record.graph import Backward, CutId
from gradscope.record.places import Span, StackId
from gradscope.remedies.terms import UseAttached
from gradscope.source.files import is_dotted, span_of
from gradscope.source.flow import drops_value, follow
from gradscope.source.syntax import first_operand, reads


@dataclass(frozen=True)
class CutInLoss:
    path: CutPath
    call: Backward
    node: int | None = None  # where the constant enters the loss's graph
    term: str = ""  # the name of the term that it harms


def id_of(evidence: Evidence, path: CutPath) -> CutId:
    return next(index for index, cut in enumerate(evidence.record.cuts) if cut is path.cut)


def describe_cut(evidence: Evidence, found: CutInLoss, harm: str, severity: Severity) -> Finding:
    """A finding that blames a cut, and shows where its result enters the loss. `harm` begins the title."""
    graph, node = evidence.graph(found.call), found.node
    if graph and node is None:
        cut_id = id_of(evidence, found.path)
        entries = [index for index, entry in enumerate(graph.nodes) if cut_id in entry.cuts]
        node = min(entries, key=lambda index: graph.nodes[index].order, default=None)
    account = cuts.account_of(evidence, found.path, node)
    stack = graph.nodes[node].stack if graph and node is not None else None
    if stack is not None and found.node is not None and _serves_another_loss(evidence, found):
        account = _blame_use(evidence, found.path, stack, account)
    elif found.node is not None and _line_serves_another_loss(evidence, found):
        account = _blame_caller(evidence, found.path, account)
    entered = evidence.site(stack, "it enters the loss here, as a constant", "entered")
    if entered and account.cause and (entered.file, entered.line) == (account.cause.file, account.cause.line):
        entered = None
    return Finding(
        "graph-cut",
        severity,
        f"{harm}: {account.what} cuts the graph",
        account.cause,
        account.sites + some(entered),
        gather(account.names[:5], found.term, account.names[:6], evidence.names_at(stack)[::-1], account.names),
        account.remedy,
        account.notes,
        excerpt=evidence.excerpt(found.call, account.annotation),
    )


def _serves_another_loss(evidence: Evidence, found: CutInLoss) -> bool:
    """Whether the cut value also enters a loss that trains other weights, as a GAN's discriminator step does."""
    return _is_needed(evidence, found, {id_of(evidence, found.path)})


def _line_serves_another_loss(evidence: Evidence, found: CutInLoss) -> bool:
    """Whether the cut is in a helper that such a loss calls too."""
    span = evidence.span(found.path.cut.stack)
    twins = {index for index, cut in enumerate(evidence.record.cuts) if evidence.span(cut.stack) == span}
    return _is_needed(evidence, found, twins)


def _is_needed(evidence: Evidence, found: CutInLoss, cut_ids: set[CutId]) -> bool:
    if found.path.cut.kind not in ("detach", "data", "grad-mode"):
        return False
    others = (summary for summary in evidence.record.calls if summary.first.stack != found.call.stack)
    return any(summary.cuts & cut_ids and not summary.parameters & found.path.sources for summary in others)


def _blame_caller(evidence: Evidence, path: CutPath, account: Account) -> Account:
    frames = evidence.stack(path.cut.stack).frames
    if len(frames) < 2:
        return account
    caller = Site(frames[-2], "this call needs the graph", "used", None, frames[:-1])
    remedy = f"skip the cut for this call only, with an argument to `{frames[-1].function}`; another loss needs it"
    return replace(account, sites=(caller, *account.sites), remedy=remedy)


def _blame_use(evidence: Evidence, path: CutPath, entry: StackId, account: Account) -> Account:
    """Move the blame from a cut that must stay to the place where the wrong loss reads its value."""
    flow = follow(evidence.source, evidence.stack(path.cut.stack).frames, drops_value)
    name = next(iter(flow.names()), "")
    made = evidence.source.node_at(evidence.span(path.cut.stack))
    original = None
    if path.cut.kind != "grad-mode":
        original = first_operand(made) if isinstance(made, ast.Call) else getattr(made, "value", None)
    spelled = ast.unparse(original) if original is not None and is_dotted(original) else ""
    remedy = UseAttached(name, "" if spelled == name else spelled)
    use = _read_that_leads_to(evidence, name, entry)
    if use is None:
        return replace(account, remedy=UseAttached(name))
    cause = Site(use[-1], f"`{name}` has no grad_fn, so no gradient passes back from here", "used", None, use)
    cut = evidence.site(path.cut.stack, "the graph is cut here, as another loss needs", "cut")
    return replace(account, cause=cause, sites=some(cut), names=gather(name, spelled, account.names), remedy=remedy)


def _read_that_leads_to(evidence: Evidence, name: str, entry: StackId) -> tuple[Span, ...] | None:
    """The frames of the last place that reads a variable on the way to a node."""
    source, frames = evidence.source, evidence.stack(entry).frames
    for depth in reversed(range(len(frames))):
        target = source.node_at(frames[depth])
        if target is None:
            continue
        for read in reversed(reads(source.scope_of(target), name)):
            place = span_of(read, frames[depth])
            if read.lineno <= frames[depth].end_line and target in follow(source, (place,), drops_value).carriers:
                return (*frames[:depth], place)
    return None
