"""Faults in the shapes that real projects give them: the help and the patch are right for the program as it is."""

import pytest
from programs import assert_quiet, programs, run

from .bench import repair

SETUP = """\
import torch.nn.functional as F
x = torch.randn(8, 4)
def mlp(outputs=1):
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, outputs))
def sgd(module):
    return torch.optim.SGD(module.parameters(), 0.1)
"""
# The header gives a part of the help. The lines that begin with + are what the patch must add.
PROGRAMS = """
=== a rollout that a function fills and nobody empties | empty `net.saved` after each update
net = mlp()
net.saved, opt = [], sgd(net)
def act():
    net.saved.append(net(x).sum())
def finish():
    opt.zero_grad()
    torch.stack([term * 2 for term, _ in zip(net.saved, range(3))]).sum().backward()
    opt.step()
def main():
    for episode in range(4):
        for _ in range(3):
            act()
        finish()
main()
+net.saved.clear()
=== a shared value under its caller's name | use `log_prob.detach()`
net, alpha = mlp(), nn.Linear(1, 1, bias=False)
opt, alpha_opt = sgd(net), sgd(alpha)
def policy():
    squashed = net(x).tanh()
    return x, squashed
for _ in range(3):
    action, log_prob = policy()
    opt.zero_grad(); log_prob.mean().backward(); opt.step()
    alpha_loss = (alpha.weight.exp() * (log_prob + 1)).mean()
    alpha_opt.zero_grad(); alpha_loss.backward(); alpha_opt.step()
+alpha_loss = (alpha.weight.exp() * (log_prob.detach() + 1)).mean()
=== a gradient penalty before the generator's loss | create_graph=True
critic, maker = mlp(), mlp(4)
critic_opt, maker_opt = sgd(critic), sgd(maker)
for _ in range(4):
    mixed = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(critic(mixed).sum(), mixed, retain_graph=True)
    loss = critic(x).mean() + (gradient.norm(dim=1) - 1).pow(2).mean()
    critic_opt.zero_grad(); loss.backward(); critic_opt.step()
    maker_opt.zero_grad(); critic(maker(x)).mean().backward(); maker_opt.step()
+(gradient,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
=== a scaled Parameter is not a constant | wrap it in nn.Parameter as the last step
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.gain = nn.Parameter(torch.ones(1)) * 0.1
net = Net()
opt = sgd(net)
for _ in range(4):
    opt.zero_grad(); (net(x) * net.gain).pow(2).mean().backward(); opt.step()
+self.gain = nn.Parameter(torch.ones(1) * 0.1)
=== a running mean that is updated in place | under torch.no_grad()
import copy
net = mlp()
net.register_buffer("mean", torch.zeros(1))
net.mean.add_(net(x).mean(0) * 0.1)
copy.deepcopy(net)
+with torch.no_grad():
+net.mean.add_(net(x).mean(0) * 0.1)
=== an action in a replay buffer is data | remove the .detach()
actor, critic, memory = mlp(4), mlp().requires_grad_(False), []
bonus = mlp()
opt = sgd(nn.ModuleList([actor, bonus]))
def train(memory):
    loss = -critic(actor(x + memory[-1]).detach()).mean() + bonus(x).mean()
    opt.zero_grad(); loss.backward(); opt.step()
for _ in range(4):
    action = actor(x).sum().item()
    memory.append(action)
    train(memory)
+loss = -critic(actor(x + memory[-1])).mean() + bonus(x).mean()
=== a rollout into preallocated rows | run this under `with torch.no_grad():`
net = mlp(2)
opt = sgd(net)
def both(state):
    out = net(state)
    return out[:, 0], out[:, 1]
scores, values = torch.zeros(3, 8), torch.zeros(3, 8)
for step in range(3):
    score, value = both(x)
    scores[step], values[step] = score, value
old_scores = scores.mean(0)
old_values = values.mean(0)
for epoch in range(3):
    score, value = both(x)
    opt.zero_grad(); ((score - old_scores).exp() + (value - old_values).pow(2)).mean().backward(); opt.step()
+with torch.no_grad():
+score, value = both(x)
=== the critic's step pasted for the actor | step `actor_opt` here instead of `critic_opt`
actor, critic = mlp(4), mlp()
actor_opt, critic_opt = sgd(actor), sgd(critic)
for _ in range(4):
    critic_opt.zero_grad()
    critic(x).pow(2).mean().backward()
    critic_opt.step()
    actor_opt.zero_grad()
    critic(actor(x)).mean().backward()
    critic_opt.step()  # for the actor
+actor_opt.step()  # for the actor
=== the generator's step pasted for the discriminator | step `critic_opt` here instead of `maker_opt`
maker, critic = mlp(4), mlp()
maker_opt, critic_opt = sgd(maker), sgd(critic)
for _ in range(4):
    critic_opt.zero_grad()
    critic(x).pow(2).mean().backward()
    maker_opt.step()  # for the critic
    maker_opt.zero_grad()
    critic(maker(x)).mean().backward()
    maker_opt.step()
+critic_opt.step()  # for the critic
=== no step at all | call opt.step() after the backward call
net = mlp()
opt = sgd(net)
for _ in range(4):
    opt.zero_grad()
    net(x).pow(2).mean().backward()
+opt.step()
=== backward without parentheses | `loss.backward()`
net = mlp()
opt = sgd(net)
for _ in range(4):
    opt.zero_grad()
    loss = net(x).pow(2).mean()
    loss.backward
    opt.step()
+loss.backward()
=== a new head in each run of a sweep | make `opt` after the model has its final parameters
for seed in range(2):
    net = mlp()
    opt = sgd(net)
    net[2] = nn.Linear(4, 2)
    for _ in range(4):
        opt.zero_grad(); net(x).pow(2).mean().backward(); opt.step()
+net[2] = nn.Linear(4, 2)
=== the logarithm of a softmax | use log_softmax
w = torch.tensor([[0.0, 200.0]], requires_grad=True)
torch.log(F.softmax(w * 1, dim=1)).sum().backward()
+F.log_softmax(w * 1, dim=1).sum().backward()
=== the logarithm of a sigmoid | use logsigmoid
w = torch.tensor([-200.0], requires_grad=True)
w.sigmoid().log().sum().backward()
+torch.nn.functional.logsigmoid(w).sum().backward()
=== a draw with torch.normal beside a KL term | Normal(mean, std).rsample()
encoder, decoder = mlp(4), mlp(4)
opt = sgd(nn.ModuleList([encoder, decoder]))
for _ in range(4):
    mean = encoder(x)
    z = torch.normal(mean, std=0.1)
    opt.zero_grad(); (F.mse_loss(decoder(z), x) + mean.pow(2).mean()).backward(); opt.step()
+z = torch.distributions.Normal(mean, 0.1).rsample()
=== probabilities for nll_loss that an accuracy only ranks | log_softmax
net, labels = mlp(3), torch.arange(8) % 3
opt = sgd(net)
for _ in range(4):
    output = F.softmax(net(x), dim=1)
    _, predicted = output.max(1)
    best = output.topk(2)[1]
    opt.zero_grad(); F.nll_loss(output, labels).backward(); opt.step()
+output = F.log_softmax(net(x), dim=1)
=== probabilities for nll_loss whose maximum is used | .log()
net, labels = mlp(3), torch.arange(8) % 3
opt = sgd(net)
for _ in range(4):
    output = F.softmax(net(x), dim=1)
    confidence, predicted = output.max(1)
    is_sure = confidence > 0.9
    opt.zero_grad(); F.nll_loss(output, labels).backward(); opt.step()
+opt.zero_grad(); F.nll_loss(output.clamp(min=1e-12).log(), labels).backward(); opt.step()
"""


@pytest.mark.parametrize(("body", "expected"), programs(PROGRAMS))
def test_help_and_patch(tmp_path, body, expected):
    added = [line for line in body.splitlines() if line.startswith("+")]
    outcome = repair(tmp_path, SETUP + "".join(f"{line}\n" for line in body.splitlines() if line not in added))
    assert expected[0] in outcome.messages[0]
    assert [change for change in outcome.changes if change.startswith("+")] == added, outcome.messages


def test_fast_weights_of_a_deep_model_are_no_leak():
    assert_quiet(
        run("""
            net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(10)))
            gradients = torch.autograd.grad(net(x).sum(), net.parameters())
            fast = [weight - 0.1 * gradient for weight, gradient in zip(net.parameters(), gradients)]
        """)
    )
