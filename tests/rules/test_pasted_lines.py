"""A line that names the wrong one of two similar objects is blamed, and nothing else is reported."""

import pytest
from programs import assert_explained, assert_quiet, run

AGENT = """
class Agent:
    def __init__(self):
        self.actor, self.critic = mlp(4), mlp()
        self.target = copy.deepcopy(self.actor)
        self.actor_opt, self.critic_opt = sgd(self.actor), sgd(self.critic)
    def act(self):
        return self.actor(x).data.numpy()
    def train(self, memory, step):
        state = torch.tensor(memory[-1])
        loss = self.critic(state).pow(2).mean()
        self.critic_opt.zero_grad()
        loss.backward()
        self.critic_opt.step()
        if step % 2:
            loss = -self.critic(self.actor(state)).mean()
            self.actor_opt.zero_grad()
            loss.backward()
            self.actor_opt.step()
            for trained, average in zip(self.actor.parameters(), self.target.parameters()):
                average.data.copy_(0.1 * trained.data + 0.9 * average.data)
agent, memory = Agent(), []
for step in range(12):
    memory.append(agent.act())
    agent.train(memory, step)
"""


def test_the_agent_is_correct():
    assert_quiet(run(AGENT))


@pytest.mark.parametrize(
    ("right", "wrong", "code", "advice"),
    [
        ("self.critic_opt.zero_grad()", "self.actor_opt.zero_grad()", "grad-lifecycle", "critic_opt.zero_grad()"),
        ("self.actor(state)).mean()", "self.target(state)).mean()", "not-optimized", "call `agent.actor` here"),
    ],
    ids=["the other optimizer is cleared", "the target network is in the loss"],
)
def test_the_wrong_object_is_blamed(right, wrong, code, advice):
    assert_explained(run(AGENT.replace(right, f"{wrong}  # cause")), code, advice=advice)


def test_an_unused_layer_shows_the_twin_that_is_called_twice():
    result = run("""
        class Critic(nn.Module):
            def __init__(self):
                super().__init__()
                self.first = nn.Linear(4, 1)
                self.second = nn.Linear(4, 1)  # cause
            def forward(self, x):
                one = self.first(x)
                other = self.first(x.tanh())
                return one + other
        model = Critic()
        opt = sgd(model)
        for _ in range(4):
            opt.zero_grad(); model(x).sum().backward(); opt.step()
    """)
    (site,) = assert_explained(result, "unused-parameter", "second").sites
    assert "other = self.first" in result.line(site.span)


def test_a_causal_mask_without_its_diagonal_is_not_told_to_be_finite():
    result = run("""
        scores = mlp(6)(x)
        scores = scores.masked_fill(torch.ones(6, 6).tril(-1) == 0, float("-inf"))
        weights = scores.softmax(-1)  # cause
        weights.square().sum().backward()
    """)
    finding = assert_explained(result, "nonfinite", advice="keep its diagonal. Only for rows of padding")
    assert finding.notes[0].startswith("the mask is applied at")
