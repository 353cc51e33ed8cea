"""Both matrices of a low-rank adapter start at zero, so each keeps the other's gradient at zero.

Finding: zero-gradient
"""

import torch
from torch import nn


class Adapted(nn.Module):
    def __init__(self, width, rank):
        super().__init__()
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.down = nn.Parameter(torch.zeros(width, rank))  # the cause
        self.up = nn.Parameter(torch.zeros(rank, width))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


torch.manual_seed(0)
model = Adapted(width=8, rank=2)
optimizer = torch.optim.Adam([model.down, model.up], lr=0.01)

for step in range(20):
    x = torch.randn(32, 8)
    loss = nn.functional.mse_loss(model(x), x.flip(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 5 == 4:
        print(f"step {step}: loss {loss.item():.4f}")
