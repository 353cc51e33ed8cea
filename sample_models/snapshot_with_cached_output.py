"""The model keeps its last hidden activations for inspection, graph included. deepcopy refuses to copy them.

Finding: needs-detach
"""

import copy

import torch
from torch import nn

torch.manual_seed(0)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 3)
        self.decoder = nn.Linear(3, 8)
        self.last_code = None

    def forward(self, x):
        code = self.encoder(x).tanh()
        self.last_code = code  # the cause
        return self.decoder(code)


model = Autoencoder()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
snapshots = []

for step in range(1, 13):
    x = torch.randn(32, 8)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), x)
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
    if step % 4 == 0:
        snapshots.append(copy.deepcopy(model))
