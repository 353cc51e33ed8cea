"""Patches that restore a gradient's path, give an optimizer the right tensors, or keep an argument in its domain."""

import pytest
import torch
from programs import programs

from .bench import repair

SETUP = """\
import copy
import torch.nn.functional as F
x = torch.randn(8, 4)
def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
def train(opt, objective):
    for step in range(8):
        opt.zero_grad()
        objective(step).backward()
        opt.step()
"""
# A program's lines that begin with + or - are what the patch must add or remove. With none, there is no patch.
PROGRAMS = """
=== optimizer moves down with its scheduler
net = mlp()
opt = torch.optim.SGD(net.parameters(), 0.1)
schedule = torch.optim.lr_scheduler.StepLR(opt, 5)
net[2] = nn.Linear(4, 2)
net[0].requires_grad_(True)
train(opt, lambda _: net(x).pow(2).mean())
+net[2] = nn.Linear(4, 2)
=== optimizer that has stepped stays where it is
net = mlp()
opt = torch.optim.Adam(net.parameters(), 0.1)
train(opt, lambda _: net(x).pow(2).mean())
net[2] = nn.Linear(4, 2)
train(opt, lambda _: net(x).pow(2).mean())
=== optimizer of the original
base = mlp()
student = copy.deepcopy(base)
opt = torch.optim.SGD(base.parameters(), 0.1)
train(opt, lambda _: student(x).pow(2).mean())
+opt = torch.optim.SGD(student.parameters(), 0.1)
=== arithmetic after nn.Parameter
net = nn.Linear(4, 1)
net.gain = nn.Parameter(torch.ones(1) + 1, requires_grad=True).double()
train(torch.optim.SGD(net.parameters(), 0.1), lambda _: (net(x) * net.gain).pow(2).mean())
+net.gain = nn.Parameter((torch.ones(1) + 1).double(), requires_grad=True)
=== gradients assigned to a state_dict
net = nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), 0.1)
for _ in range(6):
    for name, weight in net.state_dict().items():
        weight.grad = torch.ones_like(weight)
    opt.step()
net(x).sum().backward()
+for name, weight in net.named_parameters():
=== detach in front of a head
net = mlp()
train(torch.optim.SGD(net.parameters(), 0.1), lambda _: net[2](net[:2](x).detach().requires_grad_()).sum())
+train(torch.optim.SGD(net.parameters(), 0.1), lambda _: net[2](net[:2](x)).sum())
=== detach that a branch needs for NumPy
net = mlp()
def objective(step):
    hidden = net[:2](x).detach()
    if step == 500:
        print(hidden.cpu().numpy())
    return net[2](hidden).sum()
train(torch.optim.SGD(net.parameters(), 0.1), objective)
=== no_grad around the encoder and what follows from it
net = mlp()
def objective(step):
    with torch.no_grad():
        noise = torch.randn(8, 4)
        hidden = net[:2](x)
        noisy = hidden + noise
    return net[2](noisy).sum()
train(torch.optim.SGD(net.parameters(), 0.1), objective)
+hidden = net[:2](x)
+noisy = hidden + noise
=== no_grad as a decorator
net = mlp()
@torch.no_grad()
def encode():
    return net[:2](x)
train(torch.optim.SGD(net.parameters(), 0.1), lambda _: net[2](encode()).sum())
-@torch.no_grad()
=== rounding within a product
net = mlp()
def objective(step):
    code = 0.25 * torch.round(net[:2](x) * 4)
    return net[2](code).sum()
train(torch.optim.SGD(net.parameters(), 0.1), objective)
+smooth = net[:2](x) * 4
+code = 0.25 * (smooth + (torch.round(smooth) - smooth).detach())
=== nn.Parameter around a computed weight
maker, head = nn.Linear(4, 4), nn.Linear(8, 1)
def objective(step):
    weight = nn.Parameter(maker(x))
    return head(F.linear(x, weight)).sum()
train(torch.optim.SGD([*maker.parameters(), *head.parameters()], 0.01), objective)
+weight = maker(x)
=== step through .data
rate = torch.tensor(0.1, requires_grad=True)
fast = torch.ones(4, requires_grad=True)
fast.data = fast.data - rate * x[0]
torch.autograd.grad(fast.pow(2).sum(), rate)
+fast = fast - rate * x[0]
=== cache filled in evaluation
class Net(nn.Linear):
    table = None
    def rows(self):
        if self.table is None:
            self.table = self(x)
        return self.table
net = Net(4, 1)
opt = torch.optim.SGD(net.parameters(), 0.1)
for step in range(6):
    opt.zero_grad()
    net.rows().sum().backward()
    opt.step()
    net.table = None
    if step == 3:
        with torch.no_grad():
            net.rows()
+value = self(x)
+if not torch.is_grad_enabled():
+return value
+self.table = value
=== constant zero for an empty batch
net = mlp()
def objective(step):
    scores = net(x)
    if step == 3:
        return torch.tensor(0.0)
    return scores.pow(2).mean()
train(torch.optim.SGD(net.parameters(), 0.1), objective)
+return scores.sum() * 0.0
=== epsilon outside the root
net = mlp()
EPS = 1e-6
train(torch.optim.SGD(net.parameters(), 0.1), lambda _: ((net(x) - net(x).T).square().sqrt() + EPS).mean())
+train(torch.optim.SGD(net.parameters(), 0.1), lambda _: ((net(x) - net(x).T).square() + EPS).sqrt().mean())
=== a margin is no epsilon
net = mlp()
def objective(step):
    spread = (net(x) - net(x).T).square() ** 0.5 + 0.5
    return spread.mean()
train(torch.optim.SGD(net.parameters(), 0.1), objective)
+spread = (net(x) - net(x).T).square().clamp(min=1e-8) ** 0.5 + 0.5
=== seed with one dimension
w = torch.ones(1, requires_grad=True)
one = torch.ones(1)
w.sum().backward(-one)
+one = torch.ones(())
=== once_differentiable over a saved input
class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return v**3
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad
w = torch.ones(1, requires_grad=True)
(slope,) = torch.autograd.grad((Cube.apply(w) * w).sum(), w, create_graph=True)
slope.sum().backward()
-@torch.autograd.function.once_differentiable
=== once_differentiable over an intermediate, whose second derivative would be wrong
class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.square = v * v
        return v**3
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return 3 * ctx.square * grad
w = torch.ones(1, requires_grad=True)
(slope,) = torch.autograd.grad((Cube.apply(w) * w).sum(), w, create_graph=True)
slope.sum().backward()
"""


@pytest.mark.parametrize(("body", "_"), programs(PROGRAMS))
def test_patch(tmp_path, body, _):
    lines = body.splitlines()
    expected = [line for line in lines if line.startswith(("+", "-"))]
    outcome = repair(tmp_path, SETUP + "".join(f"{line}\n" for line in lines if line not in expected))
    signs = {line[0] for line in expected} or {"+", "-"}
    assert [change for change in outcome.changes if change[0] in signs] == expected, outcome.messages


def test_a_clamp_onto_the_edge_of_the_domain_is_narrowed(tmp_path):
    edge = torch.ones((), requires_grad=True)
    if not torch.autograd.grad(edge.clamp(-1, 1), edge)[0]:
        pytest.skip("since torch 2.14, clamp passes no gradient at its bounds")
    program = "w = torch.ones(1, requires_grad=True)\ncosine = (w * 1).clamp(-1, 1)\ncosine.acos().sum().backward()\n"
    outcome = repair(tmp_path, SETUP + program)
    assert outcome.changes[1:] == ["+cosine = (w * 1).clamp(-1 + 1e-6, 1 - 1e-6)"], outcome.messages
