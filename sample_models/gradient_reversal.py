"""A gradient reversal layer takes two inputs, but its backward returns a gradient for only one.

Finding: custom-function
"""

import torch
from torch import nn

torch.manual_seed(0)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad  # the cause


encoder, head, domain_head = nn.Linear(8, 16), nn.Linear(16, 1), nn.Linear(16, 2)
optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters(), *domain_head.parameters()], lr=0.01)

for step in range(12):
    domain = torch.randint(2, (32,))
    x = torch.randn(32, 8) + domain[:, None]
    features = encoder(x).relu()
    loss = nn.functional.mse_loss(head(features), x[:, :1] - x[:, 1:2])
    loss = loss + nn.functional.cross_entropy(domain_head(Reverse.apply(features, 0.3)), domain)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
