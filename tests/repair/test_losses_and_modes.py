"""Patches that are meant to change the losses: shapes, activations, and train and eval mode."""

import pytest
from programs import programs

from .bench import repair

SETUP = """\
import torch.nn.functional as F
x, flat, labels = torch.randn(6, 4), torch.randn(6), torch.tensor([0, 1, 2, 0, 1, 2])
one, three, held = nn.Linear(4, 1), nn.Linear(4, 3), torch.randn(6, 4)
noisy = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 3))
def train(model, objective):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        optimizer.zero_grad()
        objective().backward()
        optimizer.step()
"""
# A program's lines that begin with + are what the patch must add.
PROGRAMS = """
=== squeeze the prediction
train(one, lambda: (2 * one(x) - flat).square().mean())
+train(one, lambda: ((2 * one(x)).squeeze(1) - flat).square().mean())
=== drop an unsqueeze
train(one, lambda: (one(x)[:, 0] - flat.unsqueeze(1)).square().mean())
+train(one, lambda: (one(x)[:, 0] - flat).square().mean())
=== reshape so that no later line broadcasts
def objective():
    target = flat + one(held).detach()
    return F.mse_loss(one(x), target)
train(one, objective)
+target = flat.unsqueeze(1) + one(held).detach()
=== remove a softmax statement
def objective():
    scores = three(x)
    scores = F.softmax(scores, dim=1)
    return F.cross_entropy(scores, labels)
train(three, objective)
=== replace a layer in a container
net = nn.Sequential(three, nn.Softmax(dim=1))
train(net, lambda: F.cross_entropy(net(x), labels))
+net = nn.Sequential(three, nn.Identity())
=== keep probabilities that other code reads
def objective():
    chance = one(x).sigmoid()
    print(chance > 0.5)
    return F.binary_cross_entropy_with_logits(chance, torch.ones(6, 1))
train(one, objective)
+return F.binary_cross_entropy_with_logits(chance.logit(eps=1e-6), torch.ones(6, 1))
=== log_softmax for a softmax layer
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = three
        self.out = nn.Softmax(dim=1)
    def forward(self, values):
        return self.out(self.layer(values))
net = Net()
train(net, lambda: F.nll_loss(net(x), labels))
+self.out = nn.LogSoftmax(dim=1)
=== log_softmax for raw scores
train(three, lambda: F.nll_loss(three(x), labels))
+train(three, lambda: F.nll_loss(three(x).log_softmax(-1), labels))
=== the other keyword of a distribution
train(three, lambda: -torch.distributions.Categorical(logits=three(x).softmax(1)).log_prob(labels).mean())
+train(three, lambda: -torch.distributions.Categorical(probs=three(x).softmax(1)).log_prob(labels).mean())
=== remove the second sigmoid
def objective():
    chance = one(x).sigmoid()
    return torch.sigmoid(chance).square().mean()
train(one, objective)
+return chance.square().mean()
=== switch back after a validation
def validate(model):
    model.eval()
    with torch.no_grad():
        return F.cross_entropy(model(held), labels)
for epoch in range(2):
    train(noisy, lambda: F.cross_entropy(noisy(x), labels))
    validate(noisy)
+try:
+with torch.no_grad():
+return F.cross_entropy(model(held), labels)
+finally:
+model.train()
=== evaluate in eval mode
for epoch in range(2):
    train(noisy, lambda: F.cross_entropy(noisy(x), labels))
    with torch.no_grad():
        print(F.cross_entropy(noisy(held), labels))
+noisy.eval()
+noisy.train()
=== pass the training flag
class Drop(nn.Module):
    def forward(self, values):
        return F.dropout(values, 0.3)
net = nn.Sequential(three, Drop())
train(net, lambda: F.cross_entropy(net(x), labels))
net.eval()
net(held)
+return F.dropout(values, 0.3, training=self.training)
"""


def split(body):
    lines = body.splitlines(keepends=True)
    added = [line.rstrip() for line in lines if line.startswith("+")]
    return SETUP + "".join(line for line in lines if not line.startswith("+")), added


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(("body", "expected"), programs(PROGRAMS))
def test_patch(body, expected, tmp_path):
    program, added = split(body)
    outcome = repair(tmp_path, program)
    assert outcome.changes, outcome.messages
    assert [change for change in outcome.changes if change.startswith("+")] == added
