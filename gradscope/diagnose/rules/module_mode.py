"""A model trains in eval mode, is evaluated in train mode, or keeps dropping values in eval mode."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradscope.diagnose import passes
from gradscope.diagnose.evidence import Evidence, gather, readable, some
from gradscope.diagnose.phrases import listed, verb
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Finding
from gradscope.record.modes import ActiveDropout, EvalModeTraining, TrainModePass
from gradscope.remedies import Remedy
from gradscope.remedies.modes import EvaluateInEvalMode, PassTrainingFlag, RestoreTrainMode
from gradscope.source.syntax import is_true, keyword, mentions_attribute, text

TOPIC = "train and eval mode"
_FIX_AGAIN = "; then call .eval() again on the layers that you keep in eval mode"
_ATTENTION = "scaled_dot_product_attention"

_THROUGHOUT = Excuse("dismissed", "the model is in eval mode for all of its training")
_NEW_PHASE = Excuse("note", "this training code never ran in train mode, so eval mode may be intended here")
_PARTLY_RESTORED = Excuse(
    "note", "the script switches a part of the model back, so the rest may be meant to stay fixed"
)
_NOT_TRAINED = Excuse("dismissed", "the layer is never backpropagated through, as in a teacher or a target network")
_IGNORES_MODE = Excuse("dismissed", "the script sets this call's `training` argument itself, whatever the mode")
_FEEDS_TRAINING = Excuse("dismissed", "the output goes into a loss that is backpropagated")
_NOT_SCORED = Excuse("dismissed", "the output is not compared with labels, as when statistics are recalibrated")
_MONTE_CARLO = Excuse("dismissed", "the model runs several times on one input, as for Monte Carlo dropout")
_TRAINING_BATCH = Excuse("dismissed", "the input is the batch that the model is training on")
_NO_LABELS = Excuse("note", "the predictions were not seen to be compared with labels")
_CHOSEN_MODE = Excuse("note", "the script calls train() just before, so train mode may be intended")
_OWN_FLAG = Excuse("dismissed", "the script decides for itself when this dropout applies")
_ALWAYS_ON = Excuse("note", "the call says `training=True`, as for Monte Carlo dropout")
_LIBRARY_DROPOUT = Excuse("dismissed", "a library makes this call")


def _detect_training(evidence: Evidence) -> Iterator[Suspicion[EvalModeTraining]]:
    for found in evidence.record.eval_mode_trainings:
        is_for_evaluation = found.was_in_train_mode and _belongs_to_evaluation(evidence, found)
        is_unplanned = found.trained_before or is_for_evaluation
        excuses = excuses_that_hold(
            (_THROUGHOUT, not is_unplanned and found.iteration == 1),
            (_NEW_PHASE, not is_unplanned),
            (_PARTLY_RESTORED, found.partly_restored),
        )
        yield Suspicion(found, evidence.span(found.switched), iteration=found.iteration, excuses=excuses)


def _belongs_to_evaluation(evidence: Evidence, found: EvalModeTraining) -> bool:
    """Whether eval() is in a function that only evaluates, or undoes a train() that was meant for the whole loop."""
    with_evaluation = passes.shared_depth(evidence, found.switched, found.evaluated)
    if with_evaluation > passes.shared_depth(evidence, found.switched, found.trained):
        return True
    training_loops = set(evidence.loops(found.trained))
    is_repeated = not training_loops.isdisjoint(evidence.loops(found.switched))
    return found.train_call is not None and is_repeated and not training_loops <= set(evidence.loops(found.train_call))


def _describe_training(evidence: Evidence, verdict: Verdict[EvalModeTraining]) -> Finding:
    found, model = verdict.details, readable(verdict.details.model)
    switch, evaluation = evidence.span(found.switched), passes.model_call(evidence, found.evaluated)
    training = passes.model_call(evidence, found.trained)
    frames, depth = (
        evidence.stack(found.evaluated).frames,
        passes.shared_depth(evidence, found.switched, found.evaluated),
    )
    depth = min(depth, passes.depth_of_model_call(evidence, found.evaluated))
    spoken = passes.switched_model(evidence, switch)
    remedy: Remedy | str = f"call `{model}.train()` after each evaluation, before training goes on"
    if found.has_fixed_parts:
        remedy = f"{remedy}{_FIX_AGAIN}"
    elif spoken and frames and depth == len(evidence.stack(found.switched).frames) - 1:
        same_frame = evidence.stack(found.trained).frames[depth : depth + 1]
        statement = passes.statement_apart(evidence, frames[depth], next(iter(same_frame), None))
        remedy = RestoreTrainMode(spoken, statement, evidence.place(frames[depth]))
    return Finding(
        verdict.code,
        verdict.severity,
        f"`{model}` trains in eval mode: it is not switched back after an evaluation",
        evidence.site(found.switched, "eval mode begins here, and stays", "switched"),
        some(
            evidence.site(found.evaluated, "the evaluation runs here", "used", span=evaluation),
            evidence.site(found.trained, "this training pass is still in eval mode", "needed", span=training),
        ),
        gather(model, spoken, passes.called_model(evidence, training), map(readable, found.layers)),
        remedy,
        tuple(_effects(found.layers)),
    )


def _effects(layers: dict[str, str]) -> Iterator[str]:
    for kind, singular, plural in (
        ("statistics", "no longer updates its running statistics", "no longer update their running statistics"),
        ("dropout", "no longer applies dropout", "no longer apply dropout"),
        ("noise", "no longer draws random numbers", "no longer draw random numbers"),
    ):
        if names := [readable(name) for name, how in layers.items() if how == kind]:
            yield f"{listed(names)} {verb(names, singular, plural)}"


def _detect_evaluation(evidence: Evidence) -> Iterator[Suspicion[TrainModePass]]:
    found_passes = evidence.record.train_mode_passes
    for found in sorted(found_passes, key=lambda found: (not found.moves_statistics, found.scored is None)):
        is_repeated = passes.repeats_on_one_input(evidence, found.stack)
        is_training_batch = found.trained is not None and any(
            passes.has_same_arguments(evidence, found.stack, trained)
            for trained in (found.trained, *found.also_trained)
        )
        excuses = excuses_that_hold(
            (_NOT_TRAINED, found.trained is None),
            (_IGNORES_MODE, not _follows_mode(evidence, found)),
            (_FEEDS_TRAINING, found.feeds_training),
            (_NOT_SCORED, found.scored is None and found.predicted is None),
            (_MONTE_CARLO, is_repeated and not found.moves_statistics),
            (_TRAINING_BATCH, is_training_batch),
            (_NO_LABELS, found.scored is None),
            (_CHOSEN_MODE, found.follows_train_call and found.iteration > 1),
        )
        yield Suspicion(found, passes.model_call(evidence, found.stack), iteration=found.iteration, excuses=excuses)


def _follows_mode(evidence: Evidence, found: TrainModePass) -> bool:
    """Whether eval() would change this call: it is a layer's, or its function reads a module's `training` flag."""
    stack = evidence.stack(found.stack)
    node = evidence.source.node_at(stack.span)
    if stack.library or node is None:
        return True
    return mentions_attribute(evidence.source.scope_of(node), "training")


def _describe_evaluation(evidence: Evidence, verdict: Verdict[TrainModePass]) -> Finding:
    found, call = verdict.details, verdict.suspicion.span
    layer = readable(found.layer)
    spoken = passes.called_model(evidence, call)
    model = layer.partition(".")[0]
    title = f"an evaluation runs in train mode, so `{layer}` applies dropout to it"
    note = "the result is noisy, and usually worse than the model really is"
    if found.moves_statistics:
        title = f"an evaluation runs in train mode, so its data moves the running statistics of `{layer}`"
        note = "torch.no_grad() does not change the mode: each batch is also normalised by its own statistics"
    remedy: Remedy | str = f"call `{model}.eval()` before the evaluation and `{model}.train()` after it"
    if found.has_fixed_parts:
        remedy = f"{remedy}{_FIX_AGAIN}"
    elif spoken and call is not None and found.trained is not None:
        depth = passes.depth_of_model_call(evidence, found.stack)
        same_frame = evidence.stack(found.trained).frames[depth : depth + 1]
        remedy = EvaluateInEvalMode(spoken, passes.statement_apart(evidence, call, next(iter(same_frame), None)))
    scored = None
    if evidence.place(found.scored) != evidence.place(call):
        scored = evidence.site(found.scored, "the output is scored here, and never backpropagated", "used")
    return Finding(
        verdict.code,
        verdict.severity,
        title,
        evidence.site(found.stack, f"`{spoken or model}` is in train mode here", "used", span=call),
        some(scored),
        gather(spoken, layer, evidence.source.names_in(call), call.function.strip("<>") if call else ""),
        remedy,
        (note,),
    )


def _detect_dropout(evidence: Evidence) -> Iterator[Suspicion[ActiveDropout]]:
    for found in evidence.record.active_dropouts:
        stack = evidence.stack(found.stack)
        flag = _flag_given(evidence, found)
        excuses = excuses_that_hold(
            (_LIBRARY_DROPOUT, stack.library and not found.is_unregistered_layer),
            (_MONTE_CARLO, passes.repeats_on_one_input(evidence, found.stack)),
            (_OWN_FLAG, flag is not None and not is_true(flag)),
            (_ALWAYS_ON, flag is not None),
        )
        yield Suspicion(found, stack.span, iteration=found.iteration, excuses=excuses)


def _flag_given(evidence: Evidence, found: ActiveDropout) -> ast.expr | None:
    """What the script says about when the dropout applies; None if it leaves that to the default."""
    call = evidence.source.node_at(evidence.span(found.stack))
    if not isinstance(call, ast.Call):
        return None
    conditions = [
        outer.test for outer in evidence.source.within_function(call) if isinstance(outer, (ast.If, ast.IfExp))
    ]
    for condition in conditions:
        if "training" in text(condition):
            return condition
    if found.op == _ATTENTION:
        return next((node.test for node in ast.walk(call) if isinstance(node, ast.IfExp)), None)
    if found.is_unregistered_layer:
        return None
    return keyword(call, "training") or keyword(call, "train") or next(iter(call.args[2:3]), None)


def _describe_dropout(evidence: Evidence, verdict: Verdict[ActiveDropout]) -> Finding:
    found, module = verdict.details, readable(verdict.details.module)
    function = evidence.source.function_at(evidence.span(found.stack))
    is_method = function is not None and [argument.arg for argument in function.args.args[:1]] == ["self"]
    flag = "self.training" if is_method else ""
    what, label = f"`F.{found.op}`", "its `training` argument is True unless you pass it"
    remedy: Remedy | str = PassTrainingFlag(flag)
    if found.is_unregistered_layer:
        what, label = "a dropout layer", "eval() does not reach this layer, which is not a submodule"
        remedy = "create the layer in `__init__`, and keep it as an attribute or in an nn.ModuleList"
    elif found.op == _ATTENTION:
        what, label = f"the dropout of `F.{found.op}`", "it applies `dropout_p` in every mode"
        remedy = PassTrainingFlag(flag, "dropout_p")
    elif _flag_given(evidence, found) is not None:
        label = "this applies dropout in every mode"
    return Finding(
        verdict.code,
        verdict.severity,
        f"{what} stays on while `{module}` is in eval mode",
        evidence.site(found.stack, label, "used"),
        some(evidence.site(found.switched, "eval mode begins here", "switched")),
        gather(module, evidence.names_at(found.stack)),
        remedy,
        ("predictions in eval mode are then noisy, and usually worse than the model really is",),
    )


def _applies(evidence: Evidence) -> bool:
    return evidence.record.has_mode_dependent_layers


RULES = (
    Rule(
        "module-mode",
        "trains-in-eval-mode",
        "training that goes on in eval mode",
        TOPIC,
        _detect_training,
        _describe_training,
        applies=_applies,
    ),
    Rule(
        "module-mode",
        "evaluates-in-train-mode",
        "an evaluation in train mode",
        TOPIC,
        _detect_evaluation,
        _describe_evaluation,
        blinded_by=("trails",),
        applies=_applies,
    ),
    Rule(
        "module-mode",
        "dropout-stays-on",
        "dropout that stays on in eval mode",
        TOPIC,
        _detect_dropout,
        _describe_dropout,
        applies=_applies,
    ),
)
