"""The gradient on old data is kept by reference to compare it with the gradient on new data. The second
backward pass refills the same tensor, so the two always agree perfectly.

Finding: grad-aliasing
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(8, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
old_x = torch.randn(32, 8)

for step in range(12):
    optimizer.zero_grad(set_to_none=False)
    nn.functional.mse_loss(model(old_x), old_x[:, :1]).backward()
    old_gradient = model.weight.grad  # the cause

    x = torch.randn(32, 8)
    optimizer.zero_grad(set_to_none=False)
    nn.functional.mse_loss(model(x), x[:, 1:2]).backward()

    agreement = nn.functional.cosine_similarity(old_gradient, model.weight.grad).item()
    if agreement > 0:
        optimizer.step()
    print(f"step {step}: agreement {agreement:.4f}")
