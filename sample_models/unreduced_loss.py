"""The loss is kept per sample so that it can be weighted, and is never reduced to one number.

Finding: backward-seed
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for step in range(12):
    x = torch.randn(32, 6)
    labels = x[:, :3].argmax(dim=1)
    confidence = torch.rand(32)

    loss = confidence * nn.functional.cross_entropy(model(x), labels, reduction="none")  # the cause
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
