"""The places that clip gradients, with torch's functions or by hand, and what became of the gradients there."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gradscope.diagnose.evidence import Evidence
from gradscope.diagnose.uses import is_use
from gradscope.ops import node_name
from gradscope.record.graph import ParameterId
from gradscope.record.places import StackId
from gradscope.record.training import Event, History
from gradscope.record.updates import Clip
from gradscope.source.dependence import is_zero, results_of, statements_after
from gradscope.source.files import called_name, variables_in
from gradscope.source.syntax import calls_in, text

CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max", "foreach_clamp_min", "foreach_clamp_max")
_BOUNDS = (*CLAMPS, "min", "max", "minimum", "maximum", "where")
_SCALINGS = ("mul", "div", "foreach_mul", "foreach_div")
_WRITES = ("modify", "assign")
_UPDATES = ("step", "update")


@dataclass
class ClipSite:
    """One call stack that clips. Each count is that of the parameter for which it happened most."""

    stack: StackId
    iteration: int
    by_torch: bool
    calls: Clip | None = None  # only of `clip_grad_norm_`
    parameters: set[ParameterId] = field(default_factory=set)
    applied: set[ParameterId] = field(default_factory=set)  # an update may have used their clipped gradients
    after_step: int = 0
    before_backward: int = 0
    unused: int = 0  # the gradients were cleared, and no step had used them
    scaled: int = 0
    unscaled_at: Event | None = None  # where the loss scale was taken out, too late
    update: Event | None = None  # the step that came with it, even if that was another optimizer's


def clip_sites(evidence: Evidence) -> list[ClipSite]:
    record = evidence.record
    sites = {
        clip.stack: ClipSite(clip.stack, clip.iteration, True, clip, set(clip.parameters)) for clip in record.clips
    }
    by_frames = {evidence.stack(stack).frames: site for stack, site in sites.items()}
    reads = {event.stack for history in record.histories for event in history.events if event.kind == "read"}
    verdicts: dict[StackId, bool] = {}
    for history in record.histories:
        for position, event in enumerate(history.events):
            if event.kind not in _WRITES:
                continue
            stack = evidence.stack(event.stack)
            by_torch = "clipping" in stack.within
            if event.stack not in verdicts:
                verdicts[event.stack] = by_torch or _clips_by_hand(evidence, event.stack, reads)
            if not verdicts[event.stack]:
                continue
            site = sites.get(event.stack) or (by_frames.get(stack.frames) if by_torch else None)
            if site is None:
                site = sites[event.stack] = ClipSite(event.stack, history.iteration, by_torch)
            _note_fate(evidence, site, history, position)
    return list(sites.values())


def _note_fate(evidence: Evidence, site: ClipSite, history: History, position: int) -> None:
    events, count = history.events, max(history.counts.values())
    clip, earlier, later = events[position], events[:position], events[position + 1 :]
    if clip.kind == "assign" and Event("modify", clip.stack) in later:
        return  # a write to a zeroed gradient is both
    site.parameters.update(history.counts)
    steps = [event for event in (*later, *reversed(earlier)) if event.kind in (*_UPDATES, "other-step")]
    site.update = site.update or next(iter(steps), None)
    was_updated = any(event.kind in _UPDATES for event in earlier)
    was_zeroed = Event("assign", clip.stack) in earlier
    if was_zeroed and any(event.kind == "backward" for event in later):
        site.before_backward += count
    elif any(event.kind in _UPDATES for event in later) or (not was_updated and _is_used(evidence, clip, later)):
        site.applied.update(history.counts)
        if unscaling := _late_unscaling(evidence, clip, earlier, later):
            site.scaled, site.unscaled_at = max(site.scaled, count), unscaling
    elif was_updated:
        site.after_step = max(site.after_step, count)
    elif later and later[-1].kind == "clear":
        site.unused = max(site.unused, count)


def _is_used(evidence: Evidence, clip: Event, later: Sequence[Event]) -> bool:
    """Whether the script takes the gradient elsewhere, as to master weights. The clip's own reads do not count."""
    callers = evidence.stack(clip.stack).frames[:-1]
    for event in later:
        is_own = bool(callers) and evidence.stack(event.stack).frames[:-1] == callers
        if is_use(evidence, event) and not (is_own and "clipping" not in evidence.stack(clip.stack).within):
            return True
    return False


def _clips_by_hand(evidence: Evidence, stack: StackId, reads: set[StackId]) -> bool:
    """Whether a write clamps a gradient, or scales it by a bounded factor that was computed from gradients."""
    source, frames = evidence.source, evidence.stack(stack).frames
    write = source.statement_at(frames[-1]) if frames and not evidence.stack(stack).library else None
    if write is None or hasattr(write, "body"):
        return False
    if _calls_any(write, CLAMPS):
        return True
    operators = [type(getattr(node, "op", None)) for node in ast.walk(write)]
    if not (_calls_any(write, _SCALINGS) or ast.Mult in operators or ast.Div in operators):
        return False
    reading = {source.statement_at(span) for read in reads for span in evidence.stack(read).frames}
    is_bounded = _calls_any(write, _BOUNDS)
    for statement in filter(None, map(source.statement_at, reversed(frames))):
        scope = source.scope_of(statement)
        sources = [other for other in reading if other and other is not statement and source.scope_of(other) is scope]
        chain = statements_after(scope, [other for other in sources if not hasattr(other, "body")])
        names = {name for other in chain if other is not statement for name in results_of(other)}
        is_bounded |= any(_calls_any(other, _BOUNDS) for other in chain)
        is_bounded |= any(_compares(outer.test) for outer in source.around(statement) if isinstance(outer, ast.If))
        measures_itself = statement is write and _calls_any(write, ("norm", "vector_norm"))
        if is_bounded and (measures_itself or names.intersection(variables_in(statement))):
            return True
    return False


def _calls_any(root: ast.AST, names: Iterable[str]) -> bool:
    calls = (node for node in ast.walk(root) if isinstance(node, ast.Call))
    return any(called_name(call).strip("_") in names for call in calls)


def _compares(test: ast.expr) -> bool:
    """Whether a test holds a size against a limit. One against zero asks only for a sign."""
    for node in ast.walk(test):
        is_ordering = isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Lt, ast.LtE, ast.Gt, ast.GtE))
        if is_ordering and not any(map(is_zero, ast.iter_child_nodes(node))):
            return True
    return False


def _late_unscaling(evidence: Evidence, clip: Event, earlier: Sequence[Event], later: Sequence[Event]) -> Event | None:
    """The event that takes a loss scale out after the clip, unless the clip's limit allows for that scale."""
    scales = _scales_by_hand(evidence, earlier)

    def unscales(event: Event) -> bool:
        if "scaler" in evidence.stack(event.stack).within:
            return event.kind == "modify"
        return event.kind in ("read", *_WRITES) and _divides_by(evidence, event.stack, scales)

    if any(map(unscales, earlier)) or unscales(clip) or _limit_follows_scale(evidence, clip.stack, scales):
        return None
    return next(filter(unscales, later), None)


def _scales_by_hand(evidence: Evidence, events: Sequence[Event]) -> set[str]:
    """The factors of the product on which backward was called, as the source spells them."""
    stacks = {event.stack for event in events if event.kind == "backward"}
    factors: set[str] = set()
    for call, graph in evidence.kept_graphs:
        if call.stack in stacks and graph.roots:
            root = graph.nodes[graph.roots[0]]
            product = evidence.source.node_at(evidence.span(root.stack))
            if node_name(root.op) == "mul" and isinstance(product, ast.BinOp):
                factors.update((text(product.left), text(product.right)))
    return factors


def _divides_by(evidence: Evidence, stack: StackId, factors: set[str]) -> bool:
    statement = evidence.source.statement_at(evidence.span(stack))
    if statement is None or not factors or evidence.stack(stack).library:
        return False
    divisors: list[ast.expr] = []
    for node in ast.walk(statement):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
            divisors.append(node.right)
        elif isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Div):
            divisors.append(node.value)
        elif isinstance(node, ast.Call) and called_name(node).strip("_") in ("div", "foreach_div"):
            divisors += node.args[-1:]
    return any(text(divisor) in factors for divisor in divisors)


def _limit_follows_scale(evidence: Evidence, stack: StackId, scales: set[str]) -> bool:
    source = evidence.source

    def mentions_scale(statement: ast.stmt) -> bool:
        is_scaled_loss = bool(calls_in(statement, "backward"))
        spelled = {text(node) for node in ast.walk(statement) if isinstance(node, (ast.Name, ast.Attribute))}
        return bool(calls_in(statement, "get_scale")) or (len(spelled & scales) == 1 and not is_scaled_loss)

    for statement in filter(None, map(source.statement_at, evidence.stack(stack).frames)):
        scope = source.scope_of(statement)
        simple = (node for node in ast.walk(scope) if isinstance(node, ast.stmt) and not hasattr(node, "body"))
        sources = [node for node in simple if mentions_scale(node) and not _is_loss(node, scales)]
        if statement in statements_after(scope, sources):
            return True
    return False


def _is_loss(statement: ast.stmt, factors: set[str]) -> bool:
    """Whether a statement only defines one of the product's factors, which may be the loss itself."""
    return bool(factors.intersection(results_of(statement)))
