"""A model that is trained to predict the next step, and can see it."""

from __future__ import annotations

from collections.abc import Iterator

from gradscope import ops
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.outcomes import experiments_of, in_module, was_checked
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict, excuses_that_hold
from gradscope.findings import Check, Finding
from gradscope.record.experiments import CausalityTest, Passage
from gradscope.record.places import StackId

TOPIC = "causality"
_SECOND_INPUT = Excuse("note", "the model is causal in another copy of the sequence, as an encoder-decoder is")
_ENCODER = Excuse("note", "the sequence reaches the prediction as a code, as in an autoencoder")
_BATCH = Excuse("note", "the steps are the samples of a batch, which share only the statistics of BatchNorm")
_SHIFT = "score the prediction at position t against the input at t + 1: `logits[:, :-1]` against `tokens[:, 1:]`"


def _detect_leaks(evidence: Evidence) -> Iterator[Suspicion[CausalityTest]]:
    tests = [test for test in experiments_of(evidence).causality if test.shift]
    places = set()
    for test in tests:
        if test.leak is None or evidence.span(test.leak.stack) in places:
            continue
        places.add(evidence.span(test.leak.stack))
        siblings = [other for other in tests if (other.loss, other.iteration) == (test.loss, test.iteration)]
        is_code = test.is_summary and (test.has_latent or test.leak.op in ops.RECURRENT)
        has_causal_copy = any(other.leak is None and _is_other_input(test, other) for other in siblings)
        is_batch = test.leak.op == "batch_norm" and test.time_axis == 0
        excuses = excuses_that_hold((_SECOND_INPUT, has_causal_copy), (_ENCODER, is_code), (_BATCH, is_batch))
        yield Suspicion(test, evidence.span(test.leak.stack), iteration=test.iteration, excuses=excuses)


def _is_other_input(test: CausalityTest, other: CausalityTest) -> bool:
    """One input can also be tested along two axes."""
    return other.input != test.input or other.time_axis == test.time_axis


def _remedy(test: CausalityTest, leak: Passage) -> str:
    if test.misaligned:
        return f"{_SHIFT}, and flatten both in the same order"
    if test.is_summary or leak.op.endswith("_norm"):
        return (
            "this takes a statistic over the whole sequence: take it over the features of each position, as"
            " `nn.LayerNorm(features)` does, or over earlier positions only, with `cumsum`"
        )
    if leak.op in ops.RESHAPES:
        return (
            f"`{leak.op}` keeps the order in memory, so it moves values between positions: swap axes with"
            " `transpose` or `permute`, and use it only to split or merge neighboring axes"
        )
    if leak.op in ops.RECURRENT:
        return "a bidirectional layer reads the sequence from its end too: pass bidirectional=False"
    if leak.op.startswith("conv") or "pool" in leak.op or leak.prepared is not None:
        return (
            "pad on the left only, by `(kernel_size - 1) * dilation`, and keep the first outputs:"
            " `F.pad(x, (padding, 0))` before a convolution with padding=0"
        )
    if leak.op not in (*ops.ATTENTION, *ops.SOFTMAXES, *ops.MATRIX_PRODUCTS):
        return "compute each position from that position and earlier ones only"
    if not test.reaches_far:
        return "the mask admits the next position: allow only `tril(diagonal=0)`, which is to block `triu(diagonal=1)`"
    if leak.op == "scaled_dot_product_attention":
        return "pass is_causal=True, or an `attn_mask` that is True, or 0, only on and below the diagonal"
    if leak.op in ops.ATTENTION:
        return (
            "give every layer a mask that is -inf, or True, above the diagonal, such as"
            " `nn.Transformer.generate_square_subsequent_mask(length)`; a mask of 0.0 and 1.0 blocks nothing"
        )
    return "set the scores above the diagonal to -inf before the softmax, and take the softmax along the keys, dim=-1"


def _describe_leak(evidence: Evidence, verdict: Verdict[CausalityTest]) -> Finding:
    test, leak = verdict.details, verdict.details.leak
    assert leak is not None
    noun = "token" if test.is_tokens else "input"
    label = f"later positions enter here{in_module(evidence, leak.stack)}"
    if test.misaligned:
        label = "predictions and targets are not lined up here"
    notes = [
        "the targets are the inputs shifted by one, so the model must be causal; without the future it will do worse"
        " than its loss shows",
        f"changing positions {test.position} to {test.length - 1} changed an earlier prediction by"
        f" {100 * test.share:.3g}% of the largest change",
    ]
    if evidence.stack(leak.stack).library and not test.misaligned:
        notes.append(f"the operation is `{leak.op}`")
    return Finding(
        verdict.code,
        verdict.severity,
        f"predictions before position {test.position} depend on the {noun}s from there on, which are their targets",
        evidence.site(leak.stack, label, "used"),
        some(
            evidence.site(leak.prepared, "the length of the sequence changes here", "made"),
            None if test.misaligned else evidence.site(test.loss, f"scored against the next {noun} here", "used"),
        ),
        names_of(evidence, leak.stack),
        _remedy(test, leak),
        tuple(notes),
    )


def names_of(evidence: Evidence, stack: StackId) -> tuple[str, ...]:
    return gather(evidence.stack(stack).module, evidence.names_at(stack))


def _detect_unshifted(evidence: Evidence) -> Iterator[Suspicion[CausalityTest]]:
    """A model that reads the past and not the future was built to predict. Signals are also encoded that way."""
    tests = {
        evidence.span(test.loss): test
        for test in reversed(experiments_of(evidence).causality)
        if test.is_tokens and test.reads_past and test.reads_own
    }
    for span, test in tests.items():
        yield Suspicion(test, span, iteration=test.iteration)


def _describe_unshifted(evidence: Evidence, verdict: Verdict[CausalityTest]) -> Finding:
    test = verdict.details
    return Finding(
        verdict.code,
        verdict.severity,
        "the targets are not shifted: each position is trained to copy the token that it was given",
        evidence.site(test.loss, "the targets equal the input tokens", "used"),
        some(evidence.site(test.input, f"the same tokens enter here{in_module(evidence, test.input)}", "used")),
        gather(evidence.names_at(test.loss)),
        _SHIFT,
        ("the model measures as causal, so it was built to predict the next token",),
    )


def summarize(evidence: Evidence) -> Check:
    experiments = experiments_of(evidence)
    leaks = list(_detect_leaks(evidence))
    for suspicion in leaks:
        if not suspicion.excuses:
            return Check(TOPIC, "failed", f"later positions enter at {evidence.place(suspicion.span)}")
    for suspicion in _detect_unshifted(evidence):
        return Check(TOPIC, "failed", f"the targets at {evidence.place(suspicion.span)} are not shifted")
    for suspicion in leaks:
        detail = f"later positions enter at {evidence.place(suspicion.span)}, but {suspicion.excuses[0].reason}"
        return Check(TOPIC, "inconclusive", detail)
    for test in experiments.causality:
        if test.shift or (test.reads_past and not test.reads_own):  # the model may shift its input by itself
            detail = f"no scored prediction depends on later inputs, in sequences of {test.length:,}"
            return Check(TOPIC, "passed", detail)
    if experiments.causality or experiments.reconstructions:
        return Check(TOPIC, "not applicable", "the model reconstructs its input, and does not predict the next step")
    if experiments.losses_with_targets:
        return Check(TOPIC, "not applicable", "the targets are not the inputs shifted by one position")
    return Check(TOPIC, "not applicable", "no loss was found to compare predictions with targets")


RULES = (
    Rule(
        "future-leak",
        "later-positions",
        "a prediction that depends on its target",
        TOPIC,
        _detect_leaks,
        _describe_leak,
        applies=was_checked,
    ),
    Rule(
        "future-leak",
        "unshifted-targets",
        "targets that equal the inputs of a causal model",
        TOPIC,
        _detect_unshifted,
        _describe_unshifted,
        applies=was_checked,
    ),
)
