"""The places where history was dropped: which of them reach a loss, and how to speak of each."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass

from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed
from gradscope.findings import Annotation, Site
from gradscope.record.facts import Cut
from gradscope.record.graph import ParameterId
from gradscope.record.places import Span, StackId
from gradscope.remedies import Remedy
from gradscope.remedies.backward import CreateGraph
from gradscope.remedies.values import KeepTensor, RemoveDetach, Rsample, StackTensors
from gradscope.source.files import FUNCTIONS, called_name, span_of
from gradscope.source.flow import Flow, drops_value, follow, last_word

_SWITCHES = ("no_grad", "inference_mode", "set_grad_enabled")
INFERRED = "past this line the value is not a tensor, so its way to the loss is inferred from the source"


@dataclass(frozen=True)
class CutPath:
    mark: Cut
    sources: set[ParameterId]
    escape: Cut | None = None  # through which it left torch, when the way on from there is inferred


@dataclass(frozen=True)
class Account:
    """One cut, in words."""

    what: str
    cause: Site | None
    sites: tuple[Site, ...]
    names: tuple[str, ...]
    advice: Remedy | str
    notes: tuple[str, ...]
    aside: Annotation


def observed(evidence: Evidence, marks: Iterable[int]) -> list[CutPath]:
    """The layers of one no_grad block count as a single cut, at the first of them."""
    found: dict[int, CutPath] = {}
    for index in marks:
        mark = evidence.record.cuts[index]
        head = index if mark.head is None else mark.head
        if mark.kind != "nonfinite":
            found.setdefault(head, CutPath(evidence.record.cuts[head], set())).sources.update(mark.sources)
    return list(found.values())


def escapes(evidence: Evidence) -> list[tuple[CutPath, Flow]]:
    """Values that became Python numbers or arrays, with where the source takes them."""
    found = []
    for mark in evidence.record.cuts:
        if mark.kind == "escape":
            flow = follow(evidence.source, evidence.stack(mark.stack).frames, drops_value)
            first = [CutPath(mark, mark.sources)] if mark.sources else observed(evidence, mark.after)
            found += [(CutPath(cut.mark, cut.sources, mark), flow) for cut in first]
    return found


def inferred(evidence: Evidence, call: StackId) -> list[CutPath]:
    """The escapes that the source leads to a backward call."""
    nodes = [evidence.source.node_at(span) for span in evidence.stack(call).frames]
    by_framework = len(nodes) == 1 and evidence.stack(call).library.partition(".")[0] not in ("", "torch")

    def arrives(cut: CutPath, flow: Flow) -> bool:
        assert cut.escape is not None
        ours = evidence.stack(cut.escape.stack).frames
        shared = [a == b for a, b in zip(ours, evidence.stack(call).frames, strict=False)]
        depth = shared.index(False) if False in shared else len(shared)
        return any(node in flow.carriers for node in nodes[depth:]) or (by_framework and flow.returned)

    return [cut for cut, flow in escapes(evidence) if arrives(cut, flow)]


def likeliest(evidence: Evidence, cuts: list[CutPath]) -> CutPath | None:
    """Of several cuts on the way to one loss, the one least likely to be meant."""

    def rank(cut: CutPath) -> tuple[bool, bool, bool, int]:
        frozen = cut.mark.kind == "frozen"
        trained = any(map(evidence.is_trained, cut.sources))
        return trained, not frozen, cut.mark.from_history, -cut.mark.order if frozen else cut.mark.order

    return max(cuts, key=rank, default=None)


def is_reentrant(evidence: Evidence, cut: CutPath) -> bool:
    return cut.mark.kind == "grad-mode" and "reentrant" in evidence.stack(cut.mark.stack).within


def switch_around(evidence: Evidence, stack: StackId) -> Span | None:
    """The `with` statement or decorator that turned grad mode off for a call."""
    for span in evidence.stack(stack).frames[::-1]:
        for node in evidence.source.ancestors(evidence.source.node_at(span)):
            items = [item.context_expr for item in node.items] if isinstance(node, ast.With) else []
            for item in node.decorator_list if isinstance(node, FUNCTIONS) else items:
                if called_name(item) in _SWITCHES:
                    return span_of(item, span)
            if isinstance(node, FUNCTIONS):
                break
    return None


def account_of(evidence: Evidence, cut: CutPath, node: int | None = None) -> Account:
    mark = cut.mark
    flow = follow(evidence.source, evidence.stack(mark.stack).frames, drops_value)
    owners = evidence.owners(cut.sources)
    what, advice = _wording(evidence, cut, owners)
    cause = evidence.site(mark.stack, f"{what} drops the history here", "cut")
    sites: tuple[Site, ...] = ()
    if mark.kind == "frozen":
        cause = evidence.site(mark.stack, f"{listed(owners)} frozen here", "cut")
    elif mark.kind == "grad-mode":
        switch = switch_around(evidence, mark.stack)
        seen = evidence.source.node_at(evidence.span(mark.switch))
        if switch is None and (isinstance(seen, ast.With) or called_name(seen) in _SWITCHES):
            switch = evidence.span(mark.switch)
        computed = evidence.site(mark.stack, "computed here with grad mode off", "cut")
        switched = Site(switch, "grad mode is switched off here", "switched") if switch else None
        cache = next(
            (
                step
                for step in flow.steps
                if step.kind == "store" and _is_guarded(evidence, step.statement, step.target)
            ),
            None,
        )
        if cache is not None:
            cause = evidence.site(
                mark.stack,
                f"`{cache.target}` is filled here with grad mode off, and used later",
                "stored",
                mark.iteration,
                cache.span,
            )
            sites = some(switched)
            advice = f"clear `{cache.target}` after evaluation, or cache only while torch.is_grad_enabled()"
        else:
            cause, sites = (switched, some(computed)) if switched else (computed, ())
            if switch and not isinstance(
                evidence.source.parent(evidence.source.node_at(switch) or ast.Pass()), (ast.withitem, *FUNCTIONS)
            ):
                advice = "switch grad mode on again before training; `with torch.no_grad():` does that by itself"
    left = evidence.site(cut.escape.stack, "and it leaves torch here", "cut") if cut.escape else None
    if left and cause and left.line != cause.line:
        sites += (left,)
    read = evidence.names_at(mark.stack)
    callers = [name for span in evidence.stack(mark.stack).frames[-2:-1] for name in evidence.source.names_in(span)]
    names = gather(owners[:2] if mark.kind == "frozen" else (), read[:2], flow.names()[:3], owners[:1], callers, read)
    aside = Annotation("cut", what, evidence.span(mark.stack), node, ", ".join(owners[:3]))
    return Account(what, cause, sites, names, advice, (INFERRED,) if cut.escape else (), aside)


def _is_guarded(evidence: Evidence, statement: ast.stmt, target: str) -> bool:
    tests = (ast.unparse(one.test) for one in evidence.source.within_function(statement) if isinstance(one, ast.If))
    return any(last_word(target) in test for test in tests)


def _wording(evidence: Evidence, cut: CutPath, owners: list[str]) -> tuple[str, Remedy | str]:
    mark, op = cut.mark, cut.mark.op.strip("_")
    if cut.escape is not None and cut.escape.op in ("numpy", "__array__"):
        return (
            "the way through NumPy",
            "do this computation with torch's own functions, so that it stays in the graph",
        )
    node = evidence.source.node_at(evidence.span(mark.stack))
    if mark.kind == "escape" and op == "float" and isinstance(node, ast.Call) and called_name(node) != op:
        return f"`{ast.unparse(node.func)}(...)`", KeepTensor("")
    if mark.kind == "grad-mode" and "loading" in evidence.stack(mark.stack).within:
        return "`load_state_dict`", "pass computed weights with torch.func.functional_call"
    if mark.kind == "data" and evidence.stack(mark.stack).library.startswith("torch.nn.utils"):
        return "copying into parameters", "pass computed weights with torch.func.functional_call"
    if mark.kind == "escape":
        call = f"{op}()" if op in ("float", "int") else f".{op}()"
        return f"`{call}`", KeepTensor("", call)
    if mark.kind == "detach" and evidence.stack(mark.stack).library == "torch.nn.modules.module":
        return "`state_dict()`", "use named_parameters(): the tensors of a state_dict are detached"
    if op == "Variable":
        return "`Variable(...)`", RemoveDetach("", "Variable(...)")
    if mark.kind == "discrete" and op in ("gt", "ge", "lt", "le", "eq", "ne"):
        return (
            "the comparison",
            "a comparison has no derivative: give the loss the scores themselves, or their sigmoid",
        )
    if mark.kind == "copy" and op in ("tensor", "as_tensor", "new_tensor", "asarray"):
        return f"`torch.{op}(...)`", StackTensors("")
    wordings: dict[str, tuple[str, Remedy | str]] = {
        "detach": ("`.detach()`", RemoveDetach("")),
        "data": ("`.data`", RemoveDetach("", ".data")),
        "set-data": (
            "assigning to `.data`",
            "bind the name to the new tensor instead; autograd does not record .data",
        ),
        "parameter": (
            "`nn.Parameter(...)`",
            "use the computed tensor as it is, since a Parameter starts a new graph;"
            " torch.func.functional_call runs a module with it",
        ),
        "cast": (
            "the cast to integers",
            "keep the value in floating point; to round it, use `x + (x.round() - x).detach()`",
        ),
        "sample": ("`sample()`", Rsample("")),
        "grad-mode": (
            "switching grad mode off",
            "compute this with grad mode on, or under torch.enable_grad(); to hold weights still,"
            " use requires_grad_(False) on them",
        ),
        "gradient": (
            "a backward call without create_graph",
            CreateGraph(""),
        ),
        "frozen": (
            "freezing",
            f"unfreeze {listed(owners)} before it is to be trained again, by undoing what this line does",
        ),
    }
    return wordings.get(
        mark.kind,
        (
            f"`{op}`",
            f"`{op}` has no derivative: give the loss the scores themselves,"
            " their softmax, or a straight-through estimate",
        ),
    )
