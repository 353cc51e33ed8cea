"""The gradients are never cleared, so each step applies the sum of all the gradients so far.

Finding: grad-lifecycle
"""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(128, 4)
y = x @ torch.tensor([[1.0], [-2.0], [0.5], [3.0]])

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for epoch in range(4):
    for inputs, targets in zip(x.split(32), y.split(32), strict=True):
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()  # the cause
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.4f}")
