"""Logistic regression with the gradient worked out by hand and assigned to .grad. No backward pass runs.

Finding: none
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)

for step in range(12):
    x = torch.randn(64, 4)
    y = (x[:, :1] > x[:, 1:2]).float()
    logits = model(x)
    loss = nn.functional.binary_cross_entropy_with_logits(logits, y)

    error = (logits.detach().sigmoid() - y) / len(x)
    model.weight.grad = error.T @ x
    model.bias.grad = error.sum(dim=0)
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
