"""An allocation failed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradscope import ops
from gradscope.diagnose.evidence import Evidence, gather, readable, some
from gradscope.diagnose.phrases import shape_text
from gradscope.findings import Finding, Site
from gradscope.quantities import bytes_text
from gradscope.record.facts import Failure
from gradscope.record.memory import SavedMemory, Shortage
from gradscope.record.places import Span
from gradscope.torch_errors import requested_bytes

CODE = "out-of-memory"
MOST_LINES = 3
LEAST_SHARE = 0.05  # of what was found, for a line or a variable to be worth showing
LARGEST_REQUEST_OF_A_LEAK = 4  # times what has leaked
_MEASURE = "`gradscope memory` measures what checkpointing would save"


@dataclass
class _Line:
    largest: SavedMemory
    size: int = 0


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    shortage = failure.shortage
    if shortage is None:
        return None
    requested = requested_bytes(failure.message)
    amount = "memory" if requested is None else bytes_text(requested)
    cause = evidence.site(failure.stack, f"this asked for {amount}", "used")
    sites = _saving_lines(evidence, shortage)
    if shortage.node is not None:
        op, stack = shortage.node
        label = f"the backward of `{ops.node_name(op)}` asked for {amount}"
        sites = (*some(evidence.site(failure.stack, "it ran in this backward call", "backward")), *sites)
        cause = evidence.site(stack, label, "used") or cause
    allocation = "an allocation" if requested is None else f"an allocation of {amount}"
    finding = Finding(
        CODE,
        "error",
        f"out of memory on {_device_text(shortage)}: {allocation} failed",
        cause,
        sites,
        gather(evidence.names_at(failure.stack)),
        _advice(shortage, requested),
        _inventory(shortage),
    )
    if shortage.pile is not None and _could_have_made_room(shortage.pile.size, failure):
        return _blame_holder(evidence, shortage, finding)
    return finding


def blame_leaks(findings: list[Finding], evidences: Sequence[Evidence]) -> list[Finding]:
    """Make a leak that `graph-growth` has found the cause of a failed allocation, if it led there."""
    leaks = [finding for finding in findings if finding.code == "graph-growth" and finding.severity != "note"]
    blamed = []
    for finding in findings:
        if finding.code == CODE:
            own = (leak for leak in leaks if leak.record == finding.record)
            if leak := next((leak for leak in own if _led_to(leak, finding, evidences[finding.record])), None):
                sites = finding.sites if _blames_holder(finding) else (*some(finding.cause), *finding.sites)
                title = f"{finding.title.partition(': ')[0]}: {leak.title}"
                finding = replace(finding, title=title, cause=leak.cause, sites=sites, remedy=leak.help)
                finding = replace(finding, names=gather(leak.names, finding.names))
        blamed.append(finding)
    return blamed


def _led_to(leak: Finding, finding: Finding, evidence: Evidence) -> bool:
    if _blames_holder(finding):
        return finding.names[0] in leak.names
    # The search at the failure may not have reached the holder.
    record = evidence.record
    leaking = [nodes for nodes in record.live_nodes if nodes.rising and nodes.peak > 2 * nodes.freed]
    leaked = sum((nodes.peak - nodes.freed) * nodes.bytes_per_node for nodes in leaking)
    return any(
        failure.shortage and leaked > 2 * _found(failure.shortage) and _could_have_made_room(leaked, failure)
        for failure in record.failures
    )


def _could_have_made_room(size: int, failure: Failure) -> bool:
    """A request that dwarfs a leak would have failed without it."""
    return LARGEST_REQUEST_OF_A_LEAK * size >= (requested_bytes(failure.message) or 0)


def _blames_holder(finding: Finding) -> bool:
    return finding.cause is not None and finding.cause.role == "stored"


def _blame_holder(evidence: Evidence, shortage: Shortage, finding: Finding) -> Finding:
    """Blame a variable that has gathered the graphs of several passes, if they are most of what is saved."""
    pile = shortage.pile
    if pile is None or 2 * pile.size < _saved(shortage) or 5 * pile.size < _found(shortage):
        return finding
    name = readable(pile.name).removesuffix("[...]")
    binding = evidence.store(pile.made, [pile.name])
    label = f"`{name}` keeps this with its graph: {bytes_text(pile.size)} so far"
    advice = (
        f"if no backward call needs these graphs, store `.detach()` or `.item()` in `{name}`, or run this code under"
        " torch.no_grad(); if one does, call backward() in each pass, since gradients accumulate"
    )
    return replace(
        finding,
        title=f"out of memory on {_device_text(shortage)}: `{name}` keeps the graphs of {pile.passes:,} passes alive",
        cause=evidence.site(pile.made, label, "stored", None, binding.span if binding else None),
        sites=(*some(finding.cause), *finding.sites),
        names=gather(name, finding.names),
        remedy=advice,
    )


def _saving_lines(evidence: Evidence, shortage: Shortage) -> tuple[Site, ...]:
    lines: dict[tuple[str, int], _Line] = {}
    for saved in shortage.saved:  # largest first
        span: Span | None = evidence.span(saved.stack)
        if span is not None:
            lines.setdefault((span.file, span.line), _Line(saved)).size += saved.size
    sites = []
    for line in sorted(lines.values(), key=lambda line: -line.size)[:MOST_LINES]:
        if line.size >= LEAST_SHARE * _saved(shortage):
            saved = line.largest
            label = (
                f"this line has saved {bytes_text(line.size)} for backward,"
                f" such as {saved.dtype} {shape_text(saved.shape)} for `{ops.node_name(saved.op)}`"
            )
            sites.append(evidence.site(saved.stack, label, "saved"))
    return some(*sites)


def _inventory(shortage: Shortage) -> tuple[str, ...]:
    sizes = {
        "saved for backward": _saved(shortage),
        "of parameters": shortage.parameters,
        "of gradients": shortage.gradients,
        "of optimizer state": shortage.optimizer_state,
    }
    for name, size in shortage.variables.items():
        if size >= LEAST_SHARE * _found(shortage):
            sizes[f"in `{readable(name).removesuffix('[...]')}`"] = size
    parts = [f"{bytes_text(size)} {what}" for what, size in sorted(sizes.items(), key=lambda pair: -pair[1]) if size]
    if not parts:
        return ()
    return (f"found alive at that moment: {', '.join(parts)}",)


def _advice(shortage: Shortage, requested: int | None) -> str:
    saved, weights, found = _saved(shortage), _weights(shortage), _found(shortage)
    if requested is not None and requested > found:
        return (
            "this one request is larger than all the tensors that were found alive: check the shapes on this line,"
            " since broadcasting can multiply them, or compute it in chunks or with a smaller batch"
        )
    if 2 * saved >= found > 0 and shortage.evaluating:
        return (
            "the model is in eval mode and still builds a graph: if nothing here is backpropagated, use torch.no_grad()"
        )
    if 2 * saved >= found > 0:
        return f"use a smaller batch with gradient accumulation, or checkpoint the code that saves the most; {_MEASURE}"
    if 2 * weights >= found > 0:
        return (
            "the weights, their gradients and the optimizer's state take most of it, so checkpointing or a smaller"
            " batch will help little: freeze layers, use a lower precision or an optimizer with less state, or shard"
        )
    if shortage.variables:
        name = readable(next(iter(shortage.variables))).removesuffix("[...]")
        return (
            f"most of it is not in the graph: keep less in `{name}`, or keep it elsewhere and load one batch at a time"
        )
    return "no tensor that the program can reach explains it: look for other processes that use this memory"


def _device_text(shortage: Shortage) -> str:
    return "the CPU" if shortage.device == "cpu" else shortage.device


def _saved(shortage: Shortage) -> int:
    return sum(saved.size for saved in shortage.saved)


def _weights(shortage: Shortage) -> int:
    return shortage.parameters + shortage.gradients + shortage.optimizer_state


def _found(shortage: Shortage) -> int:
    return _saved(shortage) + _weights(shortage) + sum(shortage.variables.values())
