"""An LSTM reads one long signal in windows. Its state is carried to the next window with its history,
so the second backward pass walks into the first window's freed graph.

Finding: stale-graph
"""

import torch
from torch import nn

torch.manual_seed(0)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 16, batch_first=True)
        self.head = nn.Linear(16, 1)

    def forward(self, x, hidden):
        features, hidden = self.lstm(x, hidden)
        return self.head(features), hidden


signal = torch.linspace(0, 30, 161).sin().view(1, -1, 1)
model = Forecaster()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

hidden = None
for start in range(0, 160, 20):
    batch, target = signal[:, start : start + 20], signal[:, start + 1 : start + 21]
    optimizer.zero_grad()
    output, hidden = model(batch, hidden)  # the cause
    loss = nn.functional.mse_loss(output, target)
    loss.backward()
    optimizer.step()
    print(f"window {start // 20}: loss {loss.item():.4f}")
