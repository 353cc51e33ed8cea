"""The places where a value lost its `grad_fn`: which of them reach a loss, and how to describe each."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass

from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import listed, verb
from gradscope.findings import Annotation, Inference, Site
from gradscope.record.facts import Cut
from gradscope.record.graph import CutId, ParameterId
from gradscope.record.places import Span, StackId
from gradscope.remedies import Remedy
from gradscope.remedies.backward import CreateGraph
from gradscope.remedies.paths import ClearCache, ConnectedZero, EnableGrad, RebindInsteadOfData, UnwrapParameter
from gradscope.remedies.terms import KeepLocalShard
from gradscope.remedies.values import KeepTensor, RemoveDetach, Rsample, StackTensors
from gradscope.source.files import FUNCTIONS, called_name, span_of, variables_in
from gradscope.source.flow import Flow, drops_value, follow, last_word
from gradscope.source.syntax import receiver

INFERRED = Inference("past this line the value is not a tensor, so its path to the loss is inferred from the source")
_SWITCHES = ("no_grad", "inference_mode", "set_grad_enabled")
_FUNCTIONAL_CALL = "pass computed weights with torch.func.functional_call"


@dataclass(frozen=True)
class CutPath:
    """A cut, and the parameters whose values pass through it."""

    cut: Cut
    sources: set[ParameterId]
    escape: Cut | None = None  # through which the value left torch, when its path from there is inferred


@dataclass(frozen=True)
class Account:
    """One cut, in words."""

    what: str
    cause: Site | None
    sites: tuple[Site, ...]
    names: tuple[str, ...]
    remedy: Remedy | str
    notes: tuple[str, ...]
    annotation: Annotation


def observed(evidence: Evidence, cut_ids: Iterable[CutId]) -> list[CutPath]:
    """The paths through these cuts. The layers of one no_grad block count as a single cut, at the first of them."""
    found: dict[CutId, CutPath] = {}
    for index in cut_ids:
        cut = evidence.record.cuts[index]
        head = index if cut.head is None else cut.head
        if cut.kind != "nonfinite":
            found.setdefault(head, CutPath(evidence.record.cuts[head], set())).sources.update(cut.sources)
    return list(found.values())


def escapes(evidence: Evidence) -> list[tuple[CutPath, Flow]]:
    """Values that became Python numbers or arrays, with where the source takes them."""
    found = []
    for escape in evidence.record.cuts:
        if escape.kind == "escape":
            flow = follow(evidence.source, evidence.stack(escape.stack).frames, drops_value)
            paths = [CutPath(escape, escape.sources)] if escape.sources else observed(evidence, escape.after)
            found += [(CutPath(path.cut, path.sources, escape), flow) for path in paths]
    return found


def inferred(evidence: Evidence, call: StackId) -> list[CutPath]:
    """The escapes that the source leads to a backward call."""
    stack = evidence.stack(call)
    nodes = [evidence.source.node_at(span) for span in stack.frames]
    by_framework = len(nodes) == 1 and stack.library.partition(".")[0] not in ("", "torch")

    def arrives(path: CutPath, flow: Flow) -> bool:
        assert path.escape is not None
        frames = evidence.stack(path.escape.stack).frames
        shared = [ours == theirs for ours, theirs in zip(frames, stack.frames, strict=False)]
        depth = [*shared, False].index(False)
        return any(node in flow.carriers for node in nodes[depth:]) or (by_framework and flow.returned)

    return [path for path, flow in escapes(evidence) if arrives(path, flow)]


def likeliest(evidence: Evidence, paths: list[CutPath]) -> CutPath | None:
    """Of several cuts on the way to one loss, the one least likely to be meant."""

    def rank(path: CutPath) -> tuple[bool, bool, bool, int]:
        frozen = path.cut.kind == "frozen"
        trained = any(map(evidence.is_trained, path.sources))
        return trained, not frozen, path.cut.from_history, -path.cut.order if frozen else path.cut.order

    return max(paths, key=rank, default=None)


def is_reentrant(evidence: Evidence, path: CutPath) -> bool:
    return path.cut.kind == "grad-mode" and "reentrant" in evidence.stack(path.cut.stack).within


def is_comparison(cut: Cut) -> bool:
    return cut.kind == "discrete" and cut.op.strip("_") in ("gt", "ge", "lt", "le", "eq", "ne")


def switch_around(evidence: Evidence, stack: StackId, switches: tuple[str, ...] = _SWITCHES) -> Span | None:
    """The `with` statement or decorator that turned grad mode off for a call."""
    for span in evidence.stack(stack).frames[::-1]:
        for node in evidence.source.ancestors(evidence.source.node_at(span)):
            for context in _contexts_of(node):
                if called_name(context) in switches:
                    return span_of(context, span)
            if isinstance(node, FUNCTIONS):
                break
    return None


def _contexts_of(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.With):
        return [item.context_expr for item in node.items]
    if isinstance(node, FUNCTIONS):
        return node.decorator_list
    return []


def account_of(evidence: Evidence, path: CutPath, node: int | None = None) -> Account:
    """Describe a cut. `node` is where its result enters the graph that the picture will show."""
    cut, frames = path.cut, evidence.stack(path.cut.stack).frames
    flow, owners = follow(evidence.source, frames, drops_value), evidence.owners(path.sources)
    what, remedy = _wording(evidence, path, owners)
    cause, sites = evidence.site(cut.stack, "the graph is cut here", "cut"), some()
    read = evidence.names_at(cut.stack)
    callers = [name for span in frames[-2:-1] for name in evidence.source.names_in(span)]
    names = gather(read[:2], flow.names()[:3], owners[:1], callers, read)
    if cut.kind == "frozen":
        cause = evidence.site(cut.stack, f"{listed(owners)} {verb(owners, 'is', 'are')} frozen here", "cut")
        names = gather(owners[:2], names)
    elif cut.kind == "grad-mode":
        cause, sites, remedy = _blame_grad_mode(evidence, cut, flow, remedy)
    notes: tuple[str, ...] = ()
    if path.escape is not None:
        notes = (INFERRED,)
        left = evidence.site(path.escape.stack, "and it leaves torch here", "cut")
        if left and cause and left.line != cause.line:
            sites += (left,)
    annotation = Annotation("cut", what, evidence.span(cut.stack), node, ", ".join(owners[:3]))
    return Account(what, cause, sites, names, remedy, notes, annotation)


def _blame_grad_mode(
    evidence: Evidence, cut: Cut, flow: Flow, remedy: Remedy | str
) -> tuple[Site | None, tuple[Site, ...], Remedy | str]:
    """The cause, the other sites and the remedy of a value that was computed with grad mode off."""
    source = evidence.source
    switch, seen = switch_around(evidence, cut.stack), source.node_at(evidence.span(cut.switch))
    if switch is None and (isinstance(seen, ast.With) or called_name(seen) in _SWITCHES):
        switch = evidence.span(cut.switch)
    switched = evidence.site(None, "grad mode is switched off here", "switched", None, switch)
    for step in flow.steps:
        if step.kind == "store" and _is_guarded(evidence, step.statement, step.target):
            label = f"`{step.target}` is filled here with grad mode off, and used later"
            cached = evidence.site(cut.stack, label, "stored", cut.iteration, step.span)
            return cached, some(switched), ClearCache(step.target)
    computed = evidence.site(cut.stack, "computed here with grad mode off", "cut")
    if switched is None:
        return computed, (), remedy
    if not isinstance(source.parent(source.node_at(switch) or ast.Pass()), (ast.withitem, *FUNCTIONS)):
        remedy = "switch grad mode on again before training; `with torch.no_grad():` does that by itself"
    return switched, some(computed), remedy


def _is_guarded(evidence: Evidence, statement: ast.stmt, target: str) -> bool:
    """Whether a store runs only under a test of its own target, as that of a cache does."""
    tests = (node.test for node in evidence.source.within_function(statement) if isinstance(node, ast.If))
    return any(last_word(target) in ast.unparse(test) for test in tests)


def _wording(evidence: Evidence, path: CutPath, owners: list[str]) -> tuple[str, Remedy | str]:
    """What makes the cut, and the remedy."""
    cut, op = path.cut, path.cut.op.strip("_")
    node = evidence.source.node_at(evidence.span(cut.stack))
    if path.escape is not None and path.escape.op in ("numpy", "__array__"):
        return "the conversion to NumPy", "do this computation with torch functions, so that it stays in the graph"
    if wording := _wording_in_library(evidence, cut):
        return wording
    if cut.kind == "escape":
        return _wording_of_escape(op, node)
    if cut.kind == "copy" and op in ("tensor", "as_tensor", "new_tensor", "asarray"):
        return _wording_of_copy(op, node)
    if op == "multinomial":
        return "the draw", "a discrete draw has no derivative: use F.gumbel_softmax, or train through log_prob()"
    if cut.kind == "gather":
        return "`all_gather`", _remedy_of_gather(evidence, cut, node)
    if op == "Variable":
        return "`Variable(...)`", RemoveDetach("", "Variable(...)")
    if is_comparison(cut):
        return "the comparison", "a comparison has no derivative: give the loss the scores themselves, or their sigmoid"
    wordings: dict[str, tuple[str, Remedy | str]] = {
        "detach": ("`.detach()`", RemoveDetach("")),
        "data": ("`.data`", RemoveDetach("", ".data")),
        "set-data": ("assigning to `.data`", RebindInsteadOfData("")),
        "parameter": ("`nn.Parameter(...)`", UnwrapParameter("")),
        "cast": ("the cast to integers", "keep it in floating point; to round it, use `x + (x.round() - x).detach()`"),
        "sample": ("`sample()`", Rsample("")),
        "grad-mode": ("switching grad mode off", EnableGrad("")),
        "gradient": ("a backward call without create_graph", CreateGraph("")),
        "frozen": ("freezing", f"unfreeze {listed(owners)} before training: undo this line with requires_grad_(True)"),
    }
    remedy = f"`{op}` has no derivative: give the loss the scores, their softmax, or a straight-through estimator"
    return wordings.get(cut.kind, (f"`{op}`", remedy))


def _wording_in_library(evidence: Evidence, cut: Cut) -> tuple[str, str] | None:
    """The wording for a cut that one of torch's own functions makes, where the script shows no detach to remove."""
    stack = evidence.stack(cut.stack)
    if cut.kind == "grad-mode" and "loading" in stack.within:
        return "`load_state_dict`", _FUNCTIONAL_CALL
    if cut.kind == "data" and stack.library.startswith("torch.nn.utils"):
        return "copying into parameters", _FUNCTIONAL_CALL
    if cut.kind == "detach" and stack.library == "torch.nn.modules.module":
        return "`state_dict()`", "use named_parameters(): the tensors of a state_dict are detached"
    if cut.kind in ("detach", "data") and stack.library and not stack.library.startswith("torch.autograd"):
        remedy = f"`{stack.library}` detaches the value: use a differentiable function in place of this call"
        return f"a detach inside `{stack.library}`", remedy
    return None


def _remedy_of_gather(evidence: Evidence, cut: Cut, node: ast.AST | None) -> Remedy | str:
    library = evidence.stack(cut.stack).library.partition(".")[0]
    if library in ("lightning", "lightning_fabric", "pytorch_lightning"):
        return "pass sync_grads=True to all_gather"
    if library in ("", "torch") and isinstance(node, ast.Call) and called_name(node) == "all_gather" and node.args[1:]:
        sent = node.args[1]
        while called_name(sent) in ("detach", "data", "contiguous", "clone") and (inner := _operand_of(sent)):
            sent = inner
        if switch_around(evidence, cut.stack) is None:
            return KeepLocalShard(ast.unparse(node.args[0]), ast.unparse(sent))
    return KeepLocalShard("")


def _operand_of(node: ast.expr) -> ast.expr | None:
    return node.value if isinstance(node, ast.Attribute) else receiver(node)


def _wording_of_escape(op: str, node: ast.AST | None) -> tuple[str, Remedy]:
    if op == "float" and isinstance(node, ast.Call) and called_name(node) != op:
        return f"`{ast.unparse(node.func)}(...)`", KeepTensor("")
    call = f"{op}()" if op in ("float", "int") else f".{op}()"
    return f"`{call}`", KeepTensor("", call)


def _wording_of_copy(op: str, node: ast.AST | None) -> tuple[str, Remedy | str]:
    if not isinstance(node, ast.Call) or not node.args:
        return f"`{op}(...)`", StackTensors("")
    what, data = f"`{ast.unparse(node.func)}(...)`", node.args[0]
    if not variables_in(data):  # the only tensor in the call gives the type and the device
        template = ast.unparse(node.func.value) if isinstance(node.func, ast.Attribute) else ""
        return f"the constant from {what}", ConnectedZero(template)
    return what, StackTensors("")
