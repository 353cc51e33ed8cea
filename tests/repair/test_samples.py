"""Following the help of each faulty sample removes the fault, and leaves every parameter learning."""

import re
from pathlib import Path

import pytest

from gradscope.record.status import parameter_statuses
from gradscope.repair.context import RepairContext
from gradscope.repair.patches import patches_for
from gradscope.repair.workspace import Workspace

from .bench import trace

SAMPLES = [
    path
    for path in sorted((Path(__file__).parents[2] / "sample_models").glob("*.py"))
    if not re.search(r"^(Finding: (none|unsynced-gradients)|Command: check)", path.read_text(), re.MULTILINE)
]
# For help that no patch carries out: words of the help, the code that it is about, and what a reader makes of it.
BY_HAND = {
    "average_copied_backwards": ("write to the average", "weight.copy_(", "average.copy_("),
    "lora_both_zero": ("at random", "torch.zeros(width, rank)", "torch.randn(width, rank)"),
    "heat_equation_slice": (
        "slice",
        "(rate,) = torch.autograd.grad(temperature, time, create_graph=True)",
        "rate = torch.autograd.grad(temperature, points, create_graph=True)[0][:, 1]",
    ),
    "missing_derivative": (
        "another operation",
        "torch.special.gammainc(log_shape.exp(), waiting_times)",
        "1 - (-waiting_times / log_shape.exp()).exp()",
    ),
    "pairwise_out_of_memory": ("smaller batch", "spread(test_set)", "spread(test_set[:1000])"),
    "thresholded_dice_loss": ("sigmoid", "(logits.sigmoid() > 0.5).float()", "logits.sigmoid()"),
    "transformer_masked_row_nan": ("finite", 'float("-inf")', "-1e9"),
    "unreduced_loss": (".mean()", "loss.backward()", "loss = loss.mean()\n    loss.backward()"),
}


def with_help_followed(sample, before):
    finding = before.alarms[0]
    if sample.stem in BY_HAND:
        words, old, new = BY_HAND[sample.stem]
        assert words in finding.help
        assert sample.read_text().count(old) == 1
        return {str(sample): sample.read_text().replace(old, new).encode()}
    context = RepairContext(finding, before.report.records[finding.record])
    overlays = [overlay for _, overlay in patches_for(context, before, Workspace())]
    assert overlays, f"no patch carries out this help, so add the sample to BY_HAND: {finding.help}"
    return overlays[0]  # with no search: the first candidate is the one that the help describes


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_help_removes_the_fault(sample):
    after = trace(sample, with_help_followed(sample, trace(sample, {})))

    assert after.report.exit_status == 0, after.stderr
    assert [finding.title for finding in after.alarms] == []
    statuses = parameter_statuses(after.report.records[0])
    trained = [status.facts for status in statuses if status.trained]
    assert trained
    assert [facts.name for facts in trained if not (facts.had_nonzero_grad and facts.moved)] == []
    weights = [status for status in statuses if status.facts.declared and status.facts.trainable]
    assert [status.facts.name for status in weights if status.got_gradient and not status.trained] == []
