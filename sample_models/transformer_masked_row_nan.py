"""In the fourth batch one sequence is all padding, so the softmax in the first of twelve layers sees rows of
nothing but -inf. The NaN that is produced there reaches every weight.

Finding: nonfinite
"""

import torch
from torch import nn

torch.manual_seed(0)


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 32), nn.GELU(), nn.Linear(32, width))

    def forward(self, x, padding):
        query, key, value = self.qkv(self.norm(x)).chunk(3, dim=-1)
        scores = query @ key.mT / key.size(-1) ** 0.5
        attention = scores.masked_fill(padding[:, None], float("-inf")).softmax(dim=-1)  # the cause
        x = x + attention @ value
        return x + self.mlp(x)


embedding, head = nn.Embedding(20, 16), nn.Linear(16, 2)
layers = nn.ModuleList(Layer(16) for _ in range(12))
optimizer = torch.optim.SGD([*embedding.parameters(), *layers.parameters(), *head.parameters()], lr=0.01)

for step, lengths in enumerate([(6, 4), (5, 6), (3, 6), (6, 0), (4, 5), (6, 2)]):
    tokens = torch.randint(20, (2, 6))
    padding = torch.arange(6) >= torch.tensor(lengths)[:, None]
    x = embedding(tokens)
    for layer in layers:
        x = layer(x, padding)
    loss = nn.functional.cross_entropy(head(x[:, 0]), tokens[:, 0] % 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
