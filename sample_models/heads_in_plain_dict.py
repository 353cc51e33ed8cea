"""The task heads sit in a plain dict, so model.parameters() leaves them out. They get gradients that no
optimizer applies.

Finding: not-optimized
"""

import torch
from torch import nn

torch.manual_seed(0)


class MultiTask(nn.Module):
    def __init__(self, tasks):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(8, 16), nn.ReLU())
        self.heads = {task: nn.Linear(16, 1) for task in tasks}  # the cause

    def forward(self, x):
        features = self.trunk(x)
        return {task: head(features) for task, head in self.heads.items()}


model = MultiTask(["price", "demand"])
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for step in range(12):
    x = torch.randn(32, 8)
    targets = {"price": x[:, :1], "demand": -x[:, 1:2]}
    loss = sum(nn.functional.mse_loss(output, targets[task]) for task, output in model(x).items())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
