"""One sample's prediction depends on the other samples of its batch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from gradscope import ops
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.outcomes import experiments_of, in_module, was_checked
from gradscope.diagnose.phrases import shape_text
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict
from gradscope.findings import Check, Finding
from gradscope.record.experiments import AxisEvidence, Passage, SampleTest

TOPIC = "sample mixing"
_BASES: dict[AxisEvidence, str] = {
    "loader": "it has the size of the DataLoader's batches",
    "index": "its rows were drawn with a shuffled index",
    "sequence": "the targets are shifted along the other axis",
    "targets": "the targets share it",
    "convolution": "it is the batch of a convolution",
}
_KNOWN_BATCHES = ("loader", "index", "sequence")


@dataclass(frozen=True)
class Mixing:
    test: SampleTest
    axis: int
    passage: Passage


def _has_another_batch(passage: Passage) -> bool:
    """Whether an RNN or an attention takes more than one sequence, so that some axis must hold samples."""
    shape = passage.input_shape
    if passage.op == "scaled_dot_product_attention":
        return len(shape) == 4 and shape[0] > 1
    if passage.op.endswith("_cell"):
        return len(shape) == 2 and shape[0] > 1
    return len(shape) == 3 and min(shape[:2]) > 1


def _excuse(mixing: Mixing) -> Excuse | None:
    passage, is_known = mixing.passage, mixing.test.evidence in _KNOWN_BATCHES
    if passage.op in ops.RESHAPES:
        return None
    if passage.op in ops.SOFTMAXES and not passage.on_pairs:
        if math.prod(passage.input_shape) > mixing.test.shape[mixing.axis]:
            return None
        return Excuse("dismissed", "it is a softmax over one score for each sample, as in a ranking or a weighting")
    if passage.op in (*ops.RECURRENT, *ops.ATTENTION):
        if is_known or _has_another_batch(passage):
            return None
        return Excuse("note", f"axis {mixing.axis} may be the time of a single sequence")
    reason = "graphs, contrastive losses and batch statistics combine samples in this way on purpose"
    is_pairwise = passage.op in ops.MATRIX_PRODUCTS or passage.output_shape.count(mixing.test.shape[mixing.axis]) > 1
    return Excuse("note" if is_known and not is_pairwise else "dismissed", reason)


def _likeliest(test: SampleTest) -> Mixing | None:
    """Where several axes may hold the samples and all of them mix, one of them is time and may well do so."""
    mixings = [Mixing(test, found.axis, found.mixing) for found in test.axes if found.mixing]
    if test.evidence in _KNOWN_BATCHES:  # the sequences are as long as the batch, which was made batch first
        return next(iter(mixings), None)

    def rank(mixing: Mixing) -> tuple[bool, ...]:
        passage = mixing.passage
        pools_axis = len(passage.output_shape) < len(passage.input_shape)
        return passage.op not in ops.RESHAPES, pools_axis, _excuse(mixing) is None, passage.op not in ops.SOFTMAXES

    return min(mixings, key=rank, default=None)


def _detect(evidence: Evidence) -> Iterator[Suspicion[Mixing]]:
    tests = experiments_of(evidence).samples
    places = set()
    for mixing in filter(None, map(_likeliest, tests)):
        span, excuse = evidence.span(mixing.passage.stack), _excuse(mixing)
        if span not in places:
            places.add(span)
            yield Suspicion(mixing, span, iteration=mixing.test.iteration, excuses=[excuse] if excuse else [])


def _account(mixing: Mixing) -> tuple[str, str]:
    """What mixes the samples, and what to do about it."""
    passage = mixing.passage
    op, shape = passage.op, shape_text(passage.input_shape)
    if passage.tiled_by:
        return _account_of_split(passage, passage.tiled_by[1])
    if op in ops.RESHAPES:
        return f"`{op}` turns {shape} into {shape_text(passage.output_shape)} without moving any value", (
            f"bring the axes into their new order with `transpose` or `permute`, and use `{op}` only to split or"
            " merge neighboring axes"
        )
    if op in ops.SOFTMAXES:
        return f"`{op}` normalizes across the batch", f"set `dim` to the axis of the classes or positions in {shape}"
    if op.endswith("_cell"):
        return "the recurrence steps through the batch", "loop over the axis of time, as in `x[:, t]` for batch first"
    if op == "scaled_dot_product_attention":
        return "attention runs across the batch", f"give it [batch, heads, length, features]; it gets {shape}"
    if op not in (*ops.RECURRENT, *ops.ATTENTION):
        return f"`{op}` combines them", "unless that is intended, apply it along another axis"
    what = "the recurrence" if op in ops.RECURRENT else "attention"
    if not _has_another_batch(passage):
        return f"{what} takes the batch, {shape}, for one sequence", (
            "give each sample an axis of time: the layer takes [length, batch, features], or with batch_first=True"
            " [batch, length, features]"
        )
    return f"{what} runs across the batch", (
        "make `batch_first` match the layer's input: True for [batch, length, features], and False, the default, for"
        " [length, batch, features]"
    )


def _account_of_split(passage: Passage, tiling: str) -> tuple[str, str]:
    copies = passage.input_shape[0] // passage.output_shape[0]
    what = f"`{tiling}` lays {copies} whole batches end to end, but `{passage.op}` takes adjacent rows for one sample"
    if tiling in ops.TILINGS:
        return what, f"use `repeat_interleave({copies}, dim=0)` in place of `{tiling}` along the batch"
    return what, f"split the first axis as [{copies}, batch, ...], and then swap the two with `transpose(0, 1)`"


def _describe(evidence: Evidence, verdict: Verdict[Mixing]) -> Finding:
    mixing = verdict.details
    test, stack = mixing.test, mixing.passage.stack
    what, remedy = _account(mixing)
    cause, other = evidence.site(stack, f"the samples are mixed here{in_module(evidence, stack)}", "used"), None
    if tiled_by := mixing.passage.tiled_by:
        other = evidence.site(tiled_by[0], "the rows of one sample are now a whole batch apart", "made")
        if tiled_by[1] in ops.TILINGS:
            cause, other = other, cause
    return Finding(
        verdict.code,
        verdict.severity,
        f"one sample's prediction depends on the other samples: {what}",
        cause,
        some(other),
        names=gather(evidence.stack(stack).module, evidence.names_at(stack)),
        remedy=remedy,
        notes=(f"axis {mixing.axis} of the input {shape_text(test.shape)} holds the samples: {_BASES[test.evidence]}",),
    )


def _are_paired(first: SampleTest, second: SampleTest) -> bool:
    """Whether the samples of two inputs make the rows and the columns of one prediction."""
    if (first.loss, first.iteration) != (second.loss, second.iteration):
        return False
    rows, columns = first.axes[0].arrives_on, second.axes[0].arrives_on
    return bool(rows and columns) and set(rows).isdisjoint(columns)


def summarize(evidence: Evidence) -> Check:
    tests = experiments_of(evidence).samples
    for suspicion in sorted(_detect(evidence), key=lambda suspicion: bool(suspicion.excuses)):
        detail = f"`{suspicion.details.passage.op.strip('_')}` at {evidence.place(suspicion.span)} mixes the samples"
        if not suspicion.excuses:
            return Check(TOPIC, "failed", detail)
        return Check(TOPIC, "inconclusive", f"{detail}, but {suspicion.excuses[0].reason}")
    if not tests:
        return Check(TOPIC, "not applicable", "no input was found to have an axis of several samples")
    if any(_are_paired(*pair) for pair in combinations(tests, 2)):
        return Check(TOPIC, "inconclusive", "the loss scores pairs of samples, as a contrastive loss does on purpose")
    aside = ", apart from the statistics of BatchNorm" if any(test.has_batch_norm for test in tests) else ""
    return Check(TOPIC, "passed", f"none across {tests[0].shape[tests[0].axes[0].axis]:,} samples{aside}")


RULES = (
    Rule(
        "batch-mixing",
        "batch-mixing",
        "a prediction that depends on other samples",
        TOPIC,
        _detect,
        _describe,
        applies=was_checked,
    ),
)
