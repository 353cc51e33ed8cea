"""A physics-informed network is differentiated with respect to a column sliced from its input. The network
read the whole input, not the slice, so no path leads from the slice to the output.

Finding: unused-input
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(12):
    points = torch.rand(64, 2, requires_grad=True)
    temperature = model(points).sum()

    time = points[:, 1]  # the cause
    (rate,) = torch.autograd.grad(temperature, time, create_graph=True)
    (gradient,) = torch.autograd.grad(temperature, points, create_graph=True)
    (curvature,) = torch.autograd.grad(gradient[:, 0].sum(), points, create_graph=True)

    start = torch.stack([torch.rand(64), torch.zeros(64)], dim=1)
    initial_error = model(start)[:, 0] - (torch.pi * start[:, 0]).sin()
    loss = (rate - curvature[:, 0]).square().mean() + initial_error.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
