"""Patches for clips that have no effect."""

import pytest

from .bench import repair

SCRIPT = """
net = nn.Linear(2, 1)
weights = {weights}
opt = torch.optim.SGD(weights, 0.1)
scaler = torch.amp.GradScaler("cpu")
for _ in range(4):
    opt.zero_grad()
    loss = net(torch.ones(2)).square().sum()
    {lines}
"""
CLIP = "nn.utils.clip_grad_norm_(weights, 0.1)"
SCALED = ["scaler.scale(loss).backward()", "scaler.step(opt)", "scaler.update()"]


def patched(tmp_path, lines, weights="list(net.parameters())"):
    outcome = repair(tmp_path, SCRIPT.format(weights=weights, lines="\n    ".join(lines)))
    return [line[1:] for line in outcome.changes if line.startswith("+")], outcome


@pytest.mark.parametrize("lines", [[CLIP, "loss.backward()", "opt.step()"], ["loss.backward()", "opt.step()", CLIP]])
def test_a_clip_is_moved(tmp_path, lines):
    added, outcome = patched(tmp_path, lines)
    assert len(added) == 1, outcome.messages
    assert sorted(outcome.changes) == [f"+{added[0]}", f"-{added[0]}"]


def test_a_clip_that_is_moved_under_a_scaler_gets_unscaled_gradients(tmp_path):
    added, outcome = patched(tmp_path, [*SCALED, CLIP])
    assert added == ["scaler.unscale_(opt)", CLIP], outcome.messages


def test_gradients_are_unscaled_before_their_norm_is_taken(tmp_path):
    by_hand = ["norm = net.weight.grad.norm()", "for p in weights:", "    p.grad.mul_(min(1, 0.1 / norm))"]
    outcome = patched(tmp_path, [SCALED[0], *by_hand, *SCALED[1:]])[1]
    assert outcome.changes == ["+scaler.unscale_(opt)"], outcome.messages


def test_an_iterator_becomes_a_list(tmp_path):
    added, outcome = patched(tmp_path, ["loss.backward()", CLIP, "opt.step()"], weights="iter(net.parameters())")
    assert added == ["weights = list(iter(net.parameters()))"], outcome.messages


def test_a_clamp_is_made_in_place(tmp_path):
    added, outcome = patched(tmp_path, ["loss.backward()", "net.weight.grad.clamp(-0.1, 0.1)", "opt.step()"])
    assert added == ["net.weight.grad.clamp_(-0.1, 0.1)"], outcome.messages
