"""Programs that are large in one respect, each at two sizes: the cost must not grow faster than the job.

Each ratio is CPU time under `gradscope.watch()` to CPU time without it, in one process: the median of a few pairs of
runs, since the machine's speed drifts. The report is not counted.
"""

import statistics
import sys
import time

import torch
from torch import nn

import gradscope

MOST_RATIO = 3.0
PAIRS = 3


def optimizers(count):
    """Each sample has a latent code with an optimizer of its own."""
    decoder = nn.Linear(8, 2)
    shared = torch.optim.SGD(decoder.parameters(), lr=0.01)
    codes = [nn.Parameter(torch.zeros(8)) for _ in range(count)]
    own = [torch.optim.SGD([code], lr=0.1) for code in codes]
    for code, optimizer in zip(codes, own, strict=True):
        optimizer.zero_grad()
        shared.zero_grad()
        decoder(torch.randn(8) + code).square().sum().backward()
        optimizer.step()
        shared.step()


def parameters(count):
    """Twenty steps of a model with very many small tensors."""
    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(count // 2))
    optimizer = torch.optim.Adam(layers.parameters(), lr=1e-5)
    for _ in range(20):
        value = torch.randn(8, 16)
        for layer in layers:
            value = value + layer(value).tanh()
        optimizer.zero_grad()
        value.square().mean().backward()
        optimizer.step()


def backward_calls(count):
    """Gradients accumulate over very many samples before one step."""
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    for _ in range(count):
        model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()


def generation(tokens):
    """A small language model samples one token after another under no_grad."""
    embedding, cell, head = nn.Embedding(64, 32), nn.GRUCell(32, 32), nn.Linear(32, 64)
    token, state, text = torch.zeros(1, dtype=torch.long), None, []
    with torch.no_grad():
        for _ in range(tokens):
            state = cell(embedding(token), state)
            token = (head(state) / 0.8).softmax(-1).multinomial(1)[0]
            text.append(token.item())


SIZES = {
    optimizers: (200, 2_000),
    parameters: (500, 5_000),
    backward_calls: (10_000, 100_000),
    generation: (5_000, 50_000),
}


def seconds_for(program, size):
    started = time.process_time()
    program(size)
    return time.process_time() - started


def ratio_for(program, size):
    plain = seconds_for(program, size)
    with gradscope.watch():
        return seconds_for(program, size) / plain


def main(names):
    torch.set_num_threads(1)
    ratios = []
    for program, sizes in SIZES.items():
        if names and program.__name__ not in names:
            continue
        program(10)  # imports and first calls
        for size in sizes:
            pairs = [ratio_for(program, size) for _ in range(PAIRS)]
            ratios.append(statistics.median(pairs))
            print(f"{program.__name__} {size:,}: {ratios[-1]:.2f}x ({min(pairs):.2f} to {max(pairs):.2f})", flush=True)
    return int(max(ratios) > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
