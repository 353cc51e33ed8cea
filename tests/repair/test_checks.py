"""The popular wrong fixes do not pass a trial."""

import textwrap

import pytest

from gradscope.repair.checks import check_findings, check_numbers, check_parameters
from gradscope.repair.edits import UnchangedUntil

from .bench import PREAMBLE, repair, trace

PROGRAM = PREAMBLE + textwrap.dedent("""
    cell, head = nn.GRUCell(2, 4), nn.Linear(4, 1)
    opt = torch.optim.SGD([*cell.parameters(), *head.parameters()], 0.1)
    h = torch.zeros(3, 4)
    for window in torch.randn(4, 2, 3, 2):
        for x in window:
            h = cell(x, h)
        opt.zero_grad()
        head(h).pow(2).mean().backward()
        opt.step()
""")


@pytest.fixture
def runs(tmp_path):
    def with_change(old: str, new: str):
        path = tmp_path / "train.py"
        path.write_text(PROGRAM)
        before = trace(path, {})
        return before.alarms[0], before, trace(path, {str(path): PROGRAM.replace(old, new).encode()})

    return with_change


def test_retain_graph_leaves_the_finding(runs):
    assert not check_findings(*runs("backward()", "backward(retain_graph=True)")).passed


def test_detaching_the_output_starves_the_cell(runs):
    check = check_parameters(*runs("cell(x, h)", "cell(x, h).detach()"))
    assert not check.passed
    assert "`cell.weight_ih`" in check.text


def test_detaching_at_every_step_changes_the_first_gradient(runs):
    finding, before, after = runs("cell(x, h)", "cell(x, h.detach())")
    assert check_findings(finding, before, after).passed
    assert check_parameters(finding, before, after).passed
    assert "the gradient of `cell` in iteration 1" in check_numbers(finding, UnchangedUntil(1, 1), before, after).text


def test_losses_that_differ_by_themselves_are_not_held_against_a_patch(tmp_path):
    outcome = repair(
        tmp_path,
        """
        import random
        w = torch.ones(2, requires_grad=True)
        y = (w * random.SystemRandom().random()).exp()
        y *= 2
        y.sum().backward()
    """,
    )
    assert outcome.changes == ["-y *= 2", "+y = y * 2"], outcome.messages
