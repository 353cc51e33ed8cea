"""Gradient descent written out by hand: the weights move under no_grad, and there is no optimizer.

Finding: none
"""

import torch

torch.manual_seed(0)

x = torch.linspace(-1, 1, 64)
powers = torch.stack([x, x**2, x**3], dim=1)
y = (2 * x).sin()

weights = torch.randn(3, requires_grad=True)
bias = torch.zeros((), requires_grad=True)

for step in range(12):
    loss = (powers @ weights + bias - y).square().mean()
    loss.backward()
    with torch.no_grad():
        for parameter in (weights, bias):
            parameter -= 0.3 * parameter.grad
            parameter.grad.zero_()
    print(f"step {step}: loss {loss.item():.4f}")
