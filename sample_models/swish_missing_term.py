"""A memory-saving Swish whose backward forgets that the sigmoid depends on the input too.

Finding: custom-function
Command: check
"""

import torch
import torch.nn.functional as F
from torch import nn


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid()  # the cause


torch.manual_seed(0)
hidden, head = nn.Linear(4, 16), nn.Linear(16, 1)
optimizer = torch.optim.SGD([*hidden.parameters(), *head.parameters()], lr=0.1)
for step in range(10):
    x = torch.randn(32, 4)
    loss = F.mse_loss(head(Swish.apply(hidden(x))), x.prod(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
