"""A recurrent cell unrolled over 4,000 steps, twice. The graph is far deeper than Python's recursion limit.

Finding: none
"""

import torch
from torch import nn

torch.manual_seed(0)
signal = torch.linspace(0, 100, 4001).sin().view(-1, 1, 1)
cell = nn.RNNCell(1, 8)
head = nn.Linear(8, 1)
optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()], lr=0.1)

for step in range(2):
    hidden = torch.zeros(1, 8)
    for value in signal[:-1]:
        hidden = cell(value, hidden)
    loss = nn.functional.mse_loss(head(hidden), signal[-1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
