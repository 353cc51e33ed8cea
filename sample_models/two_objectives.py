"""Two heads share one encoder, and each head's loss gets its own backward call. The first call frees the
encoder's graph before the second reaches it.

Finding: double-backward
"""

import torch
from torch import nn

torch.manual_seed(0)
encoder = nn.Sequential(nn.Linear(8, 16), nn.Tanh())
classifier = nn.Linear(16, 2)
decoder = nn.Linear(16, 8)
optimizer = torch.optim.Adam([*encoder.parameters(), *classifier.parameters(), *decoder.parameters()], lr=0.01)

for step in range(12):
    x = torch.randn(32, 8)
    labels = (x[:, 0] > 0).long()

    features = encoder(x)
    label_loss = nn.functional.cross_entropy(classifier(features), labels)
    reconstruction_loss = nn.functional.mse_loss(decoder(features), x)

    optimizer.zero_grad()
    label_loss.backward()  # the cause
    reconstruction_loss.backward()
    optimizer.step()
    print(f"step {step}: labels {label_loss.item():.4f}, reconstruction {reconstruction_loss.item():.4f}")
