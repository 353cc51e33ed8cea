"""A learned temperature is clamped in place while gradients are enabled, which torch forbids for a leaf.

Finding: illegal-inplace
"""

import torch
from torch import nn

torch.manual_seed(0)


class Matcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Linear(8, 4)
        self.right = nn.Linear(8, 4)
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, a, b):
        a, b = nn.functional.normalize(self.left(a)), nn.functional.normalize(self.right(b))
        return self.log_scale.exp() * a @ b.T


model = Matcher()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(12):
    x = torch.randn(16, 8)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x, x + 0.1 * torch.randn_like(x)), torch.arange(16))
    loss.backward()
    optimizer.step()
    model.log_scale.clamp_(0, 4.6)  # the cause
    print(f"step {step}: loss {loss.item():.4f}")
