"""Predictions of shape [B, 1] meet targets of shape [B], so each prediction is compared with every target.

Finding: loss-broadcast
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(12):
    features = torch.randn(32, 8)
    prices = features[:, 0] - features[:, 1]
    predictions = model(features)
    errors = predictions - prices  # the cause
    loss = errors.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
