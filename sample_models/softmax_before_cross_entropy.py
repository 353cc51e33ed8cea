"""A classifier ends in a softmax, and cross entropy applies another.

Finding: double-activation
"""

import torch
from torch import nn

torch.manual_seed(0)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(8, 16)
        self.output = nn.Linear(16, 4)

    def forward(self, features):
        return self.output(self.hidden(features).relu()).softmax(dim=1)  # the cause


model = Classifier()
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(12):
    features = torch.randn(32, 8)
    scores = model(features)
    loss = criterion(scores, features[:, :4].argmax(dim=1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
