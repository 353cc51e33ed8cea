"""A small classifier with a correct training loop and an evaluation after each epoch.

Finding: none
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)

points = torch.randn(320, 2)
labels = (points.prod(dim=1) > 0).long()
loader = DataLoader(TensorDataset(points[:256], labels[:256]), batch_size=64, shuffle=True)

model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

for epoch in range(5):
    total = 0.0
    for x, y in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        total += loss.item()

    with torch.no_grad():
        accuracy = (model(points[256:]).argmax(dim=1) == labels[256:]).float().mean()
    print(f"epoch {epoch}: loss {total / len(loader):.4f}, accuracy {accuracy:.2f}")
