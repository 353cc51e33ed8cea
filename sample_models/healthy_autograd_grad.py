"""Gradients come from torch.autograd.grad and are handed to the optimizer. backward() is never called.

Finding: none
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
parameters = list(model.parameters())
optimizer = torch.optim.Adam(parameters, lr=0.03)

for step in range(12):
    x = torch.randn(64, 4)
    loss = nn.functional.mse_loss(model(x), x[:, :1].sin())
    gradients = torch.autograd.grad(loss, parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
