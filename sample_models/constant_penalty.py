"""The weight penalty is summed through .item(). It shows in the printed loss, but sends no gradient back.

Finding: graph-cut
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for step in range(12):
    x = torch.randn(32, 10)
    fit = nn.functional.mse_loss(model(x), x[:, :1])
    penalty = 0.0
    for parameter in model.parameters():
        penalty += parameter.abs().sum().item()  # the cause
    loss = fit + 0.01 * penalty

    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
