"""A hypernetwork writes the weights that it generates into another network. zero_() clears the old values
but not their history, so each step's graph hangs on the freed graph of the step before.

Finding: stale-graph
"""

import torch
from torch import nn

torch.manual_seed(0)
hypernetwork = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 8))
regressor = nn.Linear(8, 1, bias=False).requires_grad_(False)
optimizer = torch.optim.Adam(hypernetwork.parameters(), lr=0.01)


def install(layer, generated):
    layer.weight.zero_().add_(generated)  # the cause


for step in range(12):
    task = torch.rand(1, 1)
    x = torch.randn(32, 8)
    y = task * x.sum(dim=1, keepdim=True)

    optimizer.zero_grad()
    install(regressor, hypernetwork(task))
    loss = nn.functional.mse_loss(regressor(x), y)
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
