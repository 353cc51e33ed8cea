"""A Dice loss is computed on thresholded predictions. A comparison has no gradient, so the loss has no graph.

Finding: graph-cut
"""

import torch
from torch import nn

torch.manual_seed(0)


def dice_loss(logits, target):
    mask = (logits.sigmoid() > 0.5).float()  # the cause
    overlap = (mask * target).sum()
    return 1 - (2 * overlap + 1) / (mask.sum() + target.sum() + 1)


model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for step in range(12):
    images = torch.randn(4, 1, 8, 8)
    optimizer.zero_grad()
    loss = dice_loss(model(images), (images > 0).float())
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
