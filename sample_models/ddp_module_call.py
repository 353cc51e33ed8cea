"""The model is called through `.module`, so DistributedDataParallel never averages its gradients.

Finding: unsynced-gradients
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


def train(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(12):
        x = torch.randn(16, 4)
        prediction = model.module(x)  # the cause
        loss = nn.functional.mse_loss(prediction, x.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"rank {rank}: bias {model.module.bias.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, args=(Path(folder, "store").as_uri(),), nprocs=2)
