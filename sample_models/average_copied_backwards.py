"""The moving average is written into the trained model instead of into its copy, which undoes every step.

Finding: update-lost
"""

import copy

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
averaged = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(20):
    x = torch.randn(32, 4)
    loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        for average, weight in zip(averaged.parameters(), model.parameters(), strict=True):
            weight.copy_(0.99 * average + 0.01 * weight)  # the cause
    if step % 5 == 4:
        print(f"step {step}: loss {loss.item():.4f}")
