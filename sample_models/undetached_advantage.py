"""The advantage keeps its graph, so the actor's loss also pulls on the critic.

Finding: missing-detach
"""

import torch
from torch import nn
from torch.distributions import Categorical

torch.manual_seed(0)
actor = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4))
critic = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=0.02)

for step in range(12):
    payouts = torch.randn(32, 4)
    policy = Categorical(logits=actor(payouts))
    lever = policy.sample()
    advantage = payouts.gather(1, lever[:, None]).squeeze(1) - critic(payouts).squeeze(1)
    actor_loss = -(policy.log_prob(lever) * advantage).mean()  # the cause
    critic_loss = advantage.square().mean()

    optimizer.zero_grad()
    (actor_loss + critic_loss).backward()
    optimizer.step()
    print(f"step {step}: critic loss {critic_loss.item():.4f}")
