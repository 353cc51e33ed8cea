"""The discriminator is trained on a fake batch that is still attached to the generator. Its backward pass
frees the generator's graph, which the generator's own loss needs next.

Finding: double-backward
"""

import torch
from torch import nn

torch.manual_seed(0)
generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
discriminator = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1))
g_optimizer = torch.optim.Adam(generator.parameters(), lr=0.002)
d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=0.002)
bce = nn.BCEWithLogitsLoss()
ones, zeros = torch.ones(32, 1), torch.zeros(32, 1)

for step in range(12):
    real = 0.5 * torch.randn(32, 2) + 2
    fake = generator(torch.randn(32, 4))

    d_optimizer.zero_grad()
    fake_score = discriminator(fake)  # the cause
    d_loss = bce(discriminator(real), ones) + bce(fake_score, zeros)
    d_loss.backward()
    d_optimizer.step()

    g_optimizer.zero_grad()
    g_loss = bce(discriminator(fake), ones)
    g_loss.backward()
    g_optimizer.step()
    print(f"step {step}: discriminator {d_loss.item():.4f}, generator {g_loss.item():.4f}")
