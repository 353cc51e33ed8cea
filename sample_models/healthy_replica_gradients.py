"""A float32 model computes the gradients, and they are copied to a float64 replica that the optimizer holds.
The updated weights are then copied back.

Finding: none
"""

import copy

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
replica = copy.deepcopy(model).double()
optimizer = torch.optim.Adam(replica.parameters(), lr=0.03)

for step in range(12):
    x = torch.randn(64, 4)
    model.zero_grad()
    loss = nn.functional.mse_loss(model(x), x[:, :1].sin())
    loss.backward()

    for source, target in zip(model.parameters(), replica.parameters(), strict=True):
        target.grad = source.grad.double()
    optimizer.step()
    model.load_state_dict(replica.state_dict())
    print(f"step {step}: loss {loss.item():.4f}")
