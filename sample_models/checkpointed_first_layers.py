"""A reentrant checkpoint joins the graph only through inputs that require grad. The raw batch does not,
so the checkpointed layers get no gradient while the head trains on.

Finding: checkpoint
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)

body = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
head = nn.Linear(32, 1)
optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], lr=0.02)

for step in range(12):
    x = torch.randn(32, 8)
    features = checkpoint(body, x, use_reentrant=True)  # the cause
    loss = nn.functional.mse_loss(head(features), x[:, :1].abs())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
