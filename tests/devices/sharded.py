"""Programs under each kind of FSDP. `python -m devices.sharded FOLDER` saves the record of each on two ranks."""

import os
import sys
import warnings
from pathlib import Path

import torch
import torch._dynamo  # each forked rank would import it again
import torch.distributed as dist
import torch.distributed.fsdp
from programs import PRELUDE, run

from gradscope.record import store

FSDP1 = "model = dist.fsdp.FullyShardedDataParallel(model, device_id=torch.device('cpu'), use_orig_params={})"
WRAPPERS = {
    "FSDP1": FSDP1.format(False),
    "FSDP1 with original parameters": FSDP1.format(True),
    "FSDP2": "[dist.fsdp.fully_shard(part, mesh=dist.init_device_mesh('cpu', (2,))) for part in (model[1], model)]",
}
PROGRAM = """
import torch.distributed as dist
model = nn.Sequential(nn.Embedding(40, 4), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
tokens = torch.arange(6) + dist.get_rank()  # only the first shard of the embedding gets a gradient
{wrap}
{before}
opt = torch.optim.SGD(model.parameters(), lr={rate})
for step in range(10):
    {clear}
    {first}
    loss = {loss}
    loss.backward()
    opt.step()
"""
HEALTHY = {"before": "", "rate": 0.01, "clear": "opt.zero_grad()", "first": "", "loss": "model(tokens).square().sum()"}
VARIANTS = {
    "healthy": ({}, None),
    "accumulation and evaluation": ({"first": "model(tokens).sum().backward(); torch.no_grad()(model)(tokens)"}, None),
    "no zero_grad": ({"clear": ""}, "grad-lifecycle"),
    "rate of zero": ({"rate": 0}, "update-lost"),
    "clip before backward": ({"first": "nn.utils.clip_grad_norm_(model.parameters(), 1)"}, "grad-clipping"),
    "late NaN": ({"loss": "(model(tokens).square() * (step != 9)).sqrt().sum()"}, "nonfinite"),
}
CASES = {
    f"{wrapper}: {variant}": (PROGRAM.format(**HEALTHY | changes, wrap=wrap), code)
    for wrapper, wrap in WRAPPERS.items()
    for variant, (changes, code) in VARIANTS.items()
}
CASES["FSDP2: optimizer of the gathered parameters"] = (
    PROGRAM.format(**HEALTHY | {"before": "torch.no_grad()(model)(tokens)"}, wrap=WRAPPERS["FSDP2"]),
    "not-optimized",
)


def record_path(folder, case, rank):
    return Path(folder, f"{list(CASES).index(case)}-{rank}.json")


def count_collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


def run_all(rank, folder):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for case, (body, _) in CASES.items():
        start = count_collectives()
        run(body, traced=False, prelude=PRELUDE)
        middle = count_collectives()
        result = run(body, prelude=PRELUDE)
        assert result.error is None, (case, result.error)
        assert count_collectives() - middle == middle - start > 0, f"{case}: tracing changed the collectives"
        store.save(result.record, record_path(folder, case, rank))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(run_all, (sys.argv[1],), nprocs=2, start_method="fork")
