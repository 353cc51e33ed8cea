"""No patch is offered that code outside the trial could contradict, and none that is needless."""

import textwrap

import pytest

from gradscope.repair.command import repair_all
from gradscope.repair.outcome import Outcome
from gradscope.repair.search import Search
from gradscope.repair.workspace import Workspace

from .bench import PREAMBLE, repair, trace

TRAINING = """
net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
opt = torch.optim.SGD(net.parameters(), 0.01)
{before}
for step, x in enumerate(torch.randn(30, 2)):
    loss = net(x).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    {inside}
{after}
"""
BUFFER = "class Buffer:\n    rows = []\n    def push(self, row):\n        self.rows.append(row)\nkept = Buffer()"


@pytest.mark.parametrize(
    ("before", "after", "method"),
    [
        ("kept = []", "print(f'{sum(kept[-5:]) / len(kept):.3f}')", "item"),
        ("import numpy as np\nkept = []", "if step > 99:\n    print(np.mean(kept))", "item"),
        ("kept = []", "if step > 99:\n    torch.save(torch.stack(kept).detach(), 'curve.pt')", "detach"),
        ("kept = []", "def show(rows):\n    return [row.cpu() for row in rows]\nstep > 99 and show(kept)", "detach"),
        ("kept = []\nlog = {'loss': kept}", "if step > 99:\n    print(log['loss'][0].item())", "detach"),
        ("net.log = []\nkept = net.log", "", "detach"),
    ],
    ids=["arithmetic", "numpy", "torch.stack", "helper", "second holder", "attribute"],
)
def test_value_becomes_a_number_only_if_every_reader_takes_one(tmp_path, before, after, method):
    outcome = repair(tmp_path, TRAINING.format(before=before, inside="kept.append(loss)", after=after))
    assert outcome.changes[1:] == [f"+kept.append(loss.{method}())"], outcome.messages


def test_value_that_the_users_class_keeps_stays_a_tensor(tmp_path):
    outcome = repair(tmp_path, TRAINING.format(before=BUFFER, inside="kept.push(loss)", after=""))
    assert ".detach()" in outcome.changes[-1], outcome.messages


def test_value_that_a_logger_keeps_is_detached_and_the_loss_is_not(tmp_path):
    logger = "rows = []\ndef log(**values):\n    rows.extend(values.values())"
    outcome = repair(tmp_path, TRAINING.format(before=logger, inside="log(loss=loss, step=step)", after=""))
    assert outcome.changes[1:] == ["+log(loss=loss.detach(), step=step)"], outcome.messages


@pytest.mark.parametrize(
    ("inside", "after"),
    [
        ("total += net(x).pow(2)", "(total / 30).backward()"),
        ("total += net(x).pow(2)", "def update(term):\n    term.mean().backward()\nupdate(total)"),
    ],
    ids=["after the loop", "in a helper"],
)
def test_graph_that_is_used_beyond_the_limit_is_left_alone(tmp_path, inside, after):
    path, messages = tmp_path / "train.py", []
    path.write_text(PREAMBLE + TRAINING.format(before="total = 0", inside=inside, after=after))
    before = trace(path, {}, 20)
    search = Search(lambda overlay, limit: trace(path, overlay, limit), Workspace(), messages.append)
    assert search.repair(before.alarms[0], before) is None
    assert "raise --max-iterations" in messages[-1]


def test_graph_that_an_untaken_branch_uses_is_left_alone(tmp_path):
    after = "if step > 99:\n    total.backward()"
    outcome = repair(tmp_path, TRAINING.format(before="total = 0", inside="total += net(x).pow(2)", after=after))
    assert outcome.changes == []
    assert "which the trial does not run" in outcome.messages[-1]


def test_each_residual_is_made_out_of_place_and_the_norm_gets_no_clone(tmp_path):
    program = """
        class Norm(nn.Module):
            def forward(self, given):
                return nn.functional.layer_norm(given, (4,))
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm, self.first, self.second = Norm(), nn.Linear(4, 4), nn.Linear(4, 4)
            def forward(self, x):
                x += self.first(self.norm(x))
                x += self.second(self.norm(x))
                return x
        stem, blocks = nn.Linear(4, 4), [Block(), Block()]
        x = stem(torch.randn(3, 4))
        for block in blocks:
            x = block(x)
        x.pow(2).sum().backward()
    """
    outcome = repair(tmp_path, program)
    assert outcome.changes[2:] == ["+x = x + self.first(self.norm(x))", "+x = x + self.second(self.norm(x))"]


def test_patch_that_a_later_one_makes_needless_is_dropped(tmp_path, capsys):
    program = """
        net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
        opt = torch.optim.SGD(net.parameters(), 0.01)
        total, best = 0, []
        def evaluate():
            outputs = []
            for x in torch.randn(15, 2):
                outputs.append(net(x))
            return torch.cat(outputs).mean()
        for x in torch.randn(12, 2):
            opt.zero_grad()
            net(x).sum().backward()
            opt.step()
            best.append(evaluate())
        import numpy as np
        print(np.mean(best))
    """
    path = tmp_path / "train.py"
    path.write_text(PREAMBLE + textwrap.dedent(program))
    after = repair_all(lambda overlay, limit: trace(path, overlay, limit), Workspace(), trace(path, {}), Outcome())
    print(after.overlay[str(path)].decode())
    assert "dropped" in capsys.readouterr().err
