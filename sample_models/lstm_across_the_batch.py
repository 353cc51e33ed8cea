"""An LSTM that is given [batch, length, features] without batch_first=True, and so runs across the batch.

Finding: batch-mixing
Command: check
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 16)
        self.head = nn.Linear(16, 2)

    def forward(self, signals):
        states, _ = self.lstm(signals)  # the cause
        return self.head(states[:, -1])


torch.manual_seed(0)
signals = torch.randn(80, 20, 3)
labels = (signals[:, :, 0].sum(1) > 0).long()
model = Classifier()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for batch, batch_labels in DataLoader(TensorDataset(signals, labels), batch_size=8, shuffle=True):
    loss = F.cross_entropy(model(batch), batch_labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.3f}")
