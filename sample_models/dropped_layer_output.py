"""A normalisation layer is called as if it worked in place. Its result is dropped, so it never learns.

Finding: unused-parameter
"""

import torch
from torch import nn

torch.manual_seed(0)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(8, 16)
        self.norm = nn.LayerNorm(16)
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        x = self.hidden(x)
        self.norm(x)  # the cause
        return self.head(x.relu())


model = Regressor()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for step in range(12):
    x = torch.randn(32, 8)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), x[:, :1].abs())
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
