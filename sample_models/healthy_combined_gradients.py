"""Two objectives share one forward pass. Their gradients are taken separately and scaled to the same length
before they are added. Only the first call retains the graph.

Finding: none
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
parameters = list(model.parameters())
optimizer = torch.optim.SGD(parameters, lr=0.05)


def unit_length(gradients):
    length = torch.cat([gradient.flatten() for gradient in gradients]).norm()
    return [gradient / (length + 1e-8) for gradient in gradients]


for step in range(12):
    x = torch.randn(64, 4)
    output = model(x)
    small_loss = nn.functional.mse_loss(output[:, 0], x[:, 0])
    large_loss = 100 * nn.functional.mse_loss(output[:, 1], x[:, 1])

    small = unit_length(torch.autograd.grad(small_loss, parameters, retain_graph=True))
    large = unit_length(torch.autograd.grad(large_loss, parameters))
    for parameter, first, second in zip(parameters, small, large, strict=True):
        parameter.grad = first + second
    optimizer.step()
    print(f"step {step}: losses {small_loss.item():.4f} and {large_loss.item():.2f}")
