"""workloads.py NAME [anomaly]: for each number on stdin, runs that many training steps and prints the seconds."""

import sys
import time

import torch
from torch import nn


def tiny_operations():
    gain = nn.Parameter(torch.randn(16))

    def loss():
        value = gain
        for _ in range(200):
            value = torch.tanh(value * gain + 1)
        return value.sum()

    return loss, torch.optim.SGD([gain], lr=1e-4)


def recurrent():
    cell, sequence = nn.LSTMCell(32, 32), torch.randn(40, 8, 32)

    def loss():
        state = None
        for frame in sequence:
            state = cell(frame, state)
        return state[0].square().mean()

    return loss, torch.optim.Adam(cell.parameters())


def convolutional():
    layers = [part for _ in range(8) for part in (nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())]
    net, images = nn.Sequential(*layers), torch.randn(16, 32, 32, 32)
    return lambda: net(images).square().mean(), torch.optim.SGD(net.parameters(), lr=1e-3, momentum=0.9)


def distilgpt2():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(model.config.vocab_size, (2, 64))
    return lambda: model(tokens, labels=tokens).loss, torch.optim.AdamW(model.parameters(), lr=1e-5)


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.autograd.set_detect_anomaly("anomaly" in sys.argv[2:])
    loss, optimizer = globals()[sys.argv[1]]()
    for request in sys.stdin:
        started = time.perf_counter()
        for _ in range(int(request)):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    main()
