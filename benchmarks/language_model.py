"""language_model.py DEPTH MASK_DIAGONAL: trains a small GPT, and prints what that cost as JSON.

Every experiment of `gradscope check` applies: it predicts the next token, has a custom Function and two loss terms.
"""

import json
import resource
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 10
BATCH, LENGTH, WIDTH, HEADS, VOCABULARY = 8, 128, 192, 4, 512


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return grad * gate * (1 + x * (1 - gate))


class Block(nn.Module):
    def __init__(self, diagonal):
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.register_buffer("allowed", torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(diagonal))

    def forward(self, h):
        q, k, v = self.qkv(self.before_attention(h)).view(BATCH, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / q.shape[-1] ** 0.5
        weights = scores.masked_fill(~self.allowed, -torch.inf).softmax(-1)
        h = h + self.project((weights @ v).transpose(1, 2).flatten(2))
        return h + self.down(Swish.apply(self.up(self.before_mlp(h))))


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main():
    depth, diagonal = map(int, sys.argv[1:])
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.zeros(1)])  # its first use imports much of torch
    bytes_before = peak_bytes()
    blocks = (Block(diagonal) for _ in range(depth))
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    seconds = []
    for _ in range(STEPS):
        started = time.process_time()
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1))
        logits = model(tokens[:, :-1])
        next_token = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        z_loss = logits.logsumexp(-1).square().mean()
        optimizer.zero_grad()
        (next_token + 1e-4 * z_loss).backward()
        optimizer.step()
        seconds.append(time.process_time() - started)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    cost = {"seconds": seconds, "bytes": peak_bytes() - bytes_before, "parameters": parameters}
    print(json.dumps(cost))


if __name__ == "__main__":
    main()
