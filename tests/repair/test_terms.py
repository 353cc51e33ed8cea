"""Patches that make a term of the loss train what it was meant to."""

import pytest
from programs import programs

from .bench import repair

SETUP = """\
from torch.distributions import Categorical, Normal, kl_divergence
x = torch.randn(8, 4)
first, second = nn.Linear(4, 4), nn.Linear(4, 1)
opt1, opt2 = torch.optim.SGD(first.parameters(), 0.1), torch.optim.SGD(second.parameters(), 0.1)
def update(loss, *optimizers):
    for opt in optimizers:
        opt.zero_grad()
    loss.backward()
    for opt in optimizers:
        opt.step()
for step in range(4):
"""
# A program's lines that begin with + are what the patch must add. With none, there is no patch.
PROGRAMS = """
=== only the generator's detach goes
    fake = first(x)
    update(second(fake.detach()).square().mean(), opt2)
    fooled = second(fake.detach()).mean()
    update(fooled + fake.abs().mean(), opt1)
+fooled = second(fake).mean()
=== a shared copy stays detached
    fake = first(x)
    kept = fake.detach()
    update(second(kept).square().mean(), opt2)
    fooled = second(kept).mean()
    update(fooled + fake.abs().mean(), opt1)
+fooled = second(fake).mean()
=== rsample beside a KL term
    q = Normal(first(x), 1.0)
    z = q.sample()
    update(second(z).square().mean() + kl_divergence(q, Normal(0.0, 1.0)).mean(), opt1, opt2)
+z = q.rsample()
=== the weight is detached in the product only
    policy, value = Categorical(logits=first(x)), second(x)[:, 0]
    action = policy.sample()
    gain = policy.log_prob(action) * (action - value)
    update((action - value).square().mean() - gain.mean(), opt1, opt2)
+gain = policy.log_prob(action) * (action - value).detach()
=== both products of a clipped objective
    policy, value = Categorical(logits=first(x)), second(x)[:, 0]
    action = policy.sample()
    ratio, advantage = (policy.log_prob(action) + 1).exp(), action - value
    plain = ratio * advantage
    clipped = advantage * ratio.clamp(0.8, 1.2)
    update(advantage.square().mean() - torch.min(plain, clipped).mean(), opt1, opt2)
+plain = ratio * advantage.detach()
+clipped = advantage.detach() * ratio.clamp(0.8, 1.2)
=== a critic with no loss of its own is not cut off
    policy, value = Categorical(logits=first(x)), second(x)[:, 0]
    action = policy.sample()
    update(-(policy.log_prob(action) * (action - value)).mean(), opt1, opt2)
"""


@pytest.mark.parametrize(("body", "_"), programs(PROGRAMS))
def test_patch(tmp_path, body, _):
    lines = body.splitlines()
    expected = [line for line in lines if line.startswith("+")]
    outcome = repair(tmp_path, SETUP + "".join(f"{line}\n" for line in lines if line not in expected))
    assert [change for change in outcome.changes if change.startswith("+")] == expected, outcome.messages
