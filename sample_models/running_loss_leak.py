"""The held-out loss is added to a running total as a tensor. No backward pass ever frees those graphs, so the
total keeps each step's activations and memory climbs in a straight line.

Finding: graph-growth
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def batch_loss(size):
    x = torch.randn(size, 16)
    return nn.functional.mse_loss(model(x), x[:, :1] - x[:, 1:2])


held_out_total = 0.0
for step in range(1, 41):
    optimizer.zero_grad()
    batch_loss(32).backward()
    optimizer.step()

    held_out_total += batch_loss(256)  # the cause
    if step % 10 == 0:
        print(f"step {step}: mean held-out loss {held_out_total.item() / step:.4f}")
