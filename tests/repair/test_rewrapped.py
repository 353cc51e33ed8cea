"""Patches for a loss that was made into a new leaf."""

import pytest

from .bench import repair
from .test_one_iteration import added, training

pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor", "ignore:To copy construct")


@pytest.mark.parametrize(
    "lines",
    [
        ["loss = torch.tensor(loss.item(), requires_grad=True)"],
        ["loss = torch.tensor([float(loss)], requires_grad=True)"],
        ["loss = torch.tensor(loss, requires_grad=True)"],
        ["loss = loss.clone().detach().requires_grad_()"],
        ["loss = torch.autograd.Variable(loss.data, requires_grad=True)"],
        ["loss = loss.detach()", "loss.requires_grad = True"],
    ],
)
def test_lines_that_only_rewrap_the_loss_are_removed(tmp_path, lines):
    outcome = repair(tmp_path, training("loss = net(x).pow(2).mean()", *lines))
    assert outcome.changes == [f"-{line}" for line in lines], outcome.messages


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["loss = torch.tensor(y.sum().item() + y.std().item(), requires_grad=True)"], ["loss = y.sum() + y.std()"]),
        (["v = y.sum().item()", "loss = torch.tensor(v, requires_grad=True)"], ["v = y.sum()", "loss = v"]),
        (["def score(y):", "    return y.sum().detach().requires_grad_()", "loss = score(y)"], ["return y.sum()"]),
    ],
)
def test_wrapped_expression_keeps_its_history(tmp_path, lines, expected):
    outcome = repair(tmp_path, training("y = net(x)", *lines))
    assert added(outcome) == expected, outcome.messages


def test_wrapping_is_found_in_the_forward_of_a_criterion(tmp_path):
    criterion = """
    class Score(nn.Module):
        def forward(self, y):
            return torch.autograd.Variable(y.std().data, requires_grad=True)
    criterion = Score()"""
    outcome = repair(tmp_path, criterion + training("loss = criterion(net(x))"))
    assert added(outcome) == ["return y.std()"], outcome.messages


@pytest.mark.parametrize(
    "lines",
    [
        ["loss = torch.tensor((net(x).argmax(1) == 0).float().mean().item(), requires_grad=True)"],
        ["hidden = net[:2](x).detach().requires_grad_()", "loss = net[2](hidden).sum()", "print(hidden.grad)"],
    ],
    ids=["no derivative", "leaf whose gradient is read"],
)
def test_other_cuts_are_left_alone(tmp_path, lines):
    outcome = repair(tmp_path, training(*lines))
    assert outcome.changes == [], outcome.messages
