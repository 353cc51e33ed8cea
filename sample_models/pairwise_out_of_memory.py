"""Every pair of points is compared at once. Broadcasting makes a tensor of points x points x features, which fits for
a training batch and is larger than any machine's memory for the whole test set.

Finding: out-of-memory
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(2, 2, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def spread(embedded):
    differences = embedded[:, None] - embedded[None]  # the cause
    return differences.square().sum(-1).mean()


for _ in range(5):
    optimizer.zero_grad()
    (spread(model(torch.randn(32, 2))) - 1).square().backward()
    optimizer.step()

# One row stands for a hundred million here, so that the request is refused before anything has been filled.
test_set = model(torch.randn(1, 2)).expand(100_000_000, 2)
print(spread(test_set))
