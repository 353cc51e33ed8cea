"""A loss, an activation or a distribution is given values on another scale than it expects."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope import op_families as families
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import named
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Finding
from gradscope.record.loss_inputs import Activation
from gradscope.record.places import Span, StackId
from gradscope.remedies import Remedy
from gradscope.remedies.loss_inputs import (
    ConvertArgument,
    PassAs,
    RemoveActivation,
    RemoveSecondActivation,
    UseLogSoftmax,
)
from gradscope.source.files import called_name, span_of, variables_in
from gradscope.source.operands import as_receiver, operand_at, spelled
from gradscope.source.syntax import reads

_RANKINGS = ("max", "min", "topk", "sort")
_SQUASHES = ("softmax", "sigmoid")
_SIGMOID_CONSUMERS = (
    "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss", "soft_margin_loss", "log_sigmoid", "sigmoid",
)  # fmt: skip
_LAYER_CLASSES = {
    "softmax": ("Softmax", "Softmax2d"),
    "sigmoid": ("Sigmoid",),
    "log_softmax": ("LogSoftmax",),
}
_FORMULA_OPS = (families.NONLINEARITIES - families.CLAMPS) | {"pow", "neg", "sub", "add"}
_PICKS_VALUES = Excuse("dismissed", "`nll_loss` only picks each sample's value here, for a formula of the script's own")
_MAXIMISES_LOGIT = Excuse("dismissed", "no model's weights are trained, so the aim may be to raise a logit")
_TEMPERED = Excuse("note", "the values are scaled or averaged first, so they may be meant as bounded logits")
_INSIDE_MODEL = Excuse("note", "the result goes on through further layers, and not straight into a loss")
_IN_LIBRARY = Excuse("dismissed", "a library's model applies both")
_NOT_TRAINED_ON = Excuse("note", "the result is not backpropagated")


def _detect(evidence: Evidence) -> Iterator[Suspicion[Activation]]:
    trains_weights = any(status.trained and status.facts.declared for status in evidence.statuses)
    for found in sorted(evidence.record.activations, key=lambda found: not found.backpropagated):
        is_nll, is_squash = found.consumer == "nll_loss", found.consumer in _SQUASHES
        is_in_formula = not found.is_reduced and not _FORMULA_OPS.isdisjoint(found.later_ops)
        is_normalised_by_hand = found.given == "logits" and bool(found.other_uses)
        stacks = evidence.stack(found.stack), evidence.stack(found.producer_stack)
        excuses = excuses_that_hold(
            (_PICKS_VALUES, is_nll and (is_in_formula or is_normalised_by_hand)),
            (_MAXIMISES_LOGIT, is_nll and found.given == "logits" and not trains_weights),
            (_IN_LIBRARY, all(stack.library and not stack.library.startswith("torch.") for stack in stacks)),
            (_NOT_TRAINED_ON, not found.backpropagated and not (is_squash and found.is_in_loss_formula)),
            (_INSIDE_MODEL, is_squash and not found.is_in_loss_formula),
            (_TEMPERED, found.is_changed and _may_be_rates(found)),
        )
        yield Suspicion(found, _cause(evidence, found), iteration=found.iteration, excuses=excuses)


def _may_be_rates(found: Activation) -> bool:
    """Whether sigmoids, such as a spiking network's firing rates, go to something other than a binary loss."""
    if found.consumer == "sigmoid":
        return True
    return found.producer == "sigmoid" and found.expected == "logits" and found.consumer not in _SIGMOID_CONSUMERS


def _cause(evidence: Evidence, found: Activation) -> Span | None:
    """The activation that comes too early; or the consumer, where an activation is missing."""
    if found.given == "logits" or found.position:
        return evidence.span(found.stack)
    return _layer_definition(evidence, found) or evidence.span(found.producer_stack)


def _layer_definition(evidence: Evidence, found: Activation) -> Span | None:
    """Where an activation layer is built, if a container called it and the source builds only one of its kind."""
    stack, source = evidence.stack(found.producer_stack), evidence.source
    if stack.library != "torch.nn.modules.activation":
        return None
    definitions = [
        (file, node)
        for file in source.files()
        for node in ast.walk(source.tree(file))
        if isinstance(node, ast.Call) and called_name(node) in _LAYER_CLASSES.get(found.producer, ())
    ]
    is_called_directly = called_name(source.node_at(stack.span)) == stack.module.rpartition(".")[2]
    if len(definitions) != 1 or is_called_directly or "." not in stack.module:
        return None
    file, node = definitions[0]
    function = source.enclosing(node, ast.FunctionDef)
    return span_of(node, Span(file, 1, 1, function=function.name if function else "<module>"))


def _describe(evidence: Evidence, verdict: Verdict[Activation]) -> Finding:
    found, argument = verdict.details, _argument(evidence, verdict.details)
    name, module = spelled(argument), evidence.stack(found.producer_stack).module
    consumer = f"`{found.consumer}`"
    if found.consumer == "Categorical":
        consumer = f"the `{_keyword_for(found.expected)}` argument of `Categorical`"
    given = "raw scores" if found.given == "logits" else found.given
    role = " as its target" if found.position else ""
    title = f"{consumer} expects {found.expected}{role}, but gets {given}"
    if name:
        title = f"{consumer} expects {found.expected}{role}, but {named(name)} holds {given}"
    made = f"`{found.producer}` makes {given} here"
    if evidence.stack(found.producer_stack).library and "." in module:
        made = f"`{module}` makes {given} here"
    needed = evidence.site(found.stack, _label_of_consumer(found), "needed")
    if found.given == "logits" or found.position:
        cause, other = needed, evidence.site(found.producer_stack, made, "made")
    else:
        cause, other = evidence.site(found.producer_stack, made, "made", span=verdict.suspicion.span), needed
    names = gather(
        variables_in(argument) if argument else (),
        evidence.flow(found.producer_stack).names()[:3],
        module if "." in module else "",
        evidence.names_at(found.producer_stack),
        evidence.names_at(found.stack),
    )
    remedy = _advise(evidence, found, argument)
    return Finding(verdict.code, verdict.severity, title, cause, some(other), names, remedy, _notes(evidence, found))


def _label_of_consumer(found: Activation) -> str:
    if found.expected == "logits":
        again = "sigmoid" if found.consumer in _SIGMOID_CONSUMERS else "softmax"
        return f"this applies a {again} to them" + (" again" * (again == found.producer))
    return f"this takes them for {found.expected}"


def _notes(evidence: Evidence, found: Activation) -> tuple[str, ...]:
    effect = "the loss is then not the one that the function's name promises"
    if found.expected == "logits":
        effect = (
            "logits between 0 and 1 cannot express a confident prediction, and confident mistakes get little gradient"
        )
    elif found.given == "logits" and not found.position:
        effect = "nothing normalises the scores, so the loss falls without bound as they grow"
    elif found.given == "probabilities" and not found.position:
        effect = "with no logarithm the loss can be negative, and confident mistakes get little gradient"
    notes = [effect]
    if (uses := _uses_of_values(evidence, found)) and found.given == "probabilities":
        op, stack = uses[0]
        notes.append(f"`{op}` at {evidence.place(stack)} also uses the probabilities")
    if places := _other_consumers(evidence, found):
        notes.append(f"the same fault is at {', '.join(places)}")
    return tuple(notes)


def _other_consumers(evidence: Evidence, found: Activation) -> list[str]:
    """The other lines that this finding stands for. A conversion at one consumer leaves them as they are."""
    cause = _cause(evidence, found)
    places = dict.fromkeys(
        evidence.place(other.stack)
        for other in evidence.record.activations
        if other.backpropagated and _cause(evidence, other) == cause
    )
    return [place for place in places if place != evidence.place(found.stack)]


def _uses_of_values(evidence: Evidence, found: Activation) -> list[tuple[str, StackId]]:
    """The other uses that a change of scale would affect. The index of a maximum stays the same."""
    return [(op, stack) for op, stack in found.other_uses if op not in _RANKINGS or _keeps_values(evidence, stack)]


def _keeps_values(evidence: Evidence, stack: StackId) -> bool:
    """Whether the script may use the first part of a `(values, indices)` result."""
    call = evidence.source.node_at(evidence.span(stack))
    if call is None or evidence.stack(stack).library:
        return True
    match evidence.source.parent(call):
        case ast.Subscript(slice=ast.Constant(value=1)) | ast.Attribute(attr="indices"):
            return False
        case ast.Assign(targets=[ast.Tuple(elts=[ast.Name(id=name), _])]):
            return bool(reads(evidence.source.scope_of(call), name))
    return True


def _argument(evidence: Evidence, found: Activation) -> ast.expr | None:
    stack = evidence.stack(found.stack)
    call = evidence.source.node_at(stack.span)
    is_layer = stack.library == "torch.nn.modules.activation" and called_name(call) == stack.module.rpartition(".")[2]
    if isinstance(call, ast.Call) and (is_layer or _is_distribution(call)):
        return next(iter([*call.args, *(keyword.value for keyword in call.keywords)]), None)
    return operand_at(evidence.source, stack, found.position)


def _is_distribution(call: ast.AST | None) -> bool:
    return called_name(call).endswith("Categorical")


def _keyword_for(scale: str) -> str:
    return "probs" if scale == "probabilities" else "logits"


def _advise(evidence: Evidence, found: Activation, argument: ast.expr | None) -> Remedy | str:
    span = evidence.span(found.stack)
    if evidence.stack(found.stack).library.startswith("torch.distributions"):
        is_at_hand = _is_distribution(evidence.source.node_at(span))
        return PassAs(spelled(argument), span if is_at_hand else None, _keyword_for(found.given))
    if found.consumer == found.producer and span is not None and not found.is_changed:
        return RemoveSecondActivation(spelled(argument), found.consumer, span)
    is_free = not _uses_of_values(evidence, found) and not found.position and found.producer in _SQUASHES
    if is_free and found.expected == "logits" and not _is_mixed(found):
        return RemoveActivation("", found.producer, found.consumer)
    if is_free and found.producer == "softmax" and not found.is_changed:
        return UseLogSoftmax("")
    where = span_of(argument, span) if argument and span else None
    return ConvertArgument(as_receiver(argument), where, _conversion(found), found.consumer, found.expected)


def _is_mixed(found: Activation) -> bool:
    """An average of probabilities is not the softmax of the average of their logits."""
    return found.is_changed and found.consumer != "log_softmax"


def _conversion(found: Activation) -> str:
    if found.given == "logits":
        return f".{'softmax' if found.expected == 'probabilities' else 'log_softmax'}({found.axis_from_end})"
    if found.given == "log-probabilities":
        return ".exp()"
    if found.expected == "logits" and (found.producer == "sigmoid" or found.consumer in _SIGMOID_CONSUMERS):
        return ".logit(eps=1e-6)"
    return ".clamp(min=1e-12).log()"


RULES = (
    Rule(
        "double-activation",
        "wrong-scale",
        "probabilities, log-probabilities or logits where another of them is expected",
        "loss inputs",
        _detect,
        _describe,
        applies=lambda evidence: evidence.record.has_loss_inputs and bool(evidence.record.calls),
    ),
)
