"""A character model whose attention mask admits the next position, which holds the answer.

Finding: future-leak
Command: check
"""

import torch
import torch.nn.functional as F
from torch import nn

TEXT = "the quick brown fox jumps over the lazy dog. " * 20
ALPHABET = sorted(set(TEXT))
CONTEXT, WIDTH = 16, 32


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.register_buffer("blocked", torch.ones(CONTEXT, CONTEXT, dtype=torch.bool).triu(2))

    def forward(self, x):
        queries, keys, values = self.project(x).chunk(3, -1)
        scores = queries @ keys.mT / WIDTH**0.5
        scores = scores.masked_fill(self.blocked, -torch.inf)
        return scores.softmax(-1) @ values  # the cause


class CharacterModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(len(ALPHABET), WIDTH)
        self.attention = SelfAttention()
        self.head = nn.Linear(WIDTH, len(ALPHABET))

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(x + self.attention(x))


torch.manual_seed(0)
windows = torch.tensor([ALPHABET.index(character) for character in TEXT]).unfold(0, CONTEXT + 1, 1)
model = CharacterModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for step in range(10):
    batch = windows[torch.randint(len(windows), (8,))]
    loss = F.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
