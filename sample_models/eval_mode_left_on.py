"""Validation switches the model to eval mode, and every later epoch trains in it.

Finding: module-mode
"""

import torch
from torch import nn

torch.manual_seed(0)


def batch():
    features = torch.randn(32, 8)
    return features, features[:, :4].argmax(dim=1)


def validate(model):
    model.eval()  # the cause
    features, labels = batch()
    with torch.no_grad():
        return (model(features).argmax(dim=1) == labels).float().mean().item()


model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for epoch in range(3):
    for _ in range(4):
        features, labels = batch()
        loss = nn.functional.cross_entropy(model(features), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: accuracy {validate(model):.2f}")
