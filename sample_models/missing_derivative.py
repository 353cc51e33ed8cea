"""A gamma distribution's shape is fitted through its CDF. Torch has no derivative of the incomplete gamma
function with respect to that argument, and says so only in backward.

Finding: autograd-error
"""

import torch
from torch import nn

torch.manual_seed(0)
waiting_times = torch.distributions.Gamma(3.0, 1.0).sample((200,)).sort().values
quantiles = (torch.arange(200) + 0.5) / 200

log_shape = nn.Parameter(torch.zeros(()))
optimizer = torch.optim.Adam([log_shape], lr=0.1)

for step in range(12):
    cdf = torch.special.gammainc(log_shape.exp(), waiting_times)  # the cause
    loss = nn.functional.mse_loss(cdf, quantiles)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
