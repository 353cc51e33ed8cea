"""DDP and FSDP2 on two ranks, with gloo on loopback."""

import sys

import pytest
import torch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface, and forks")

# One interpreter forks the ranks, which spares importing torch in each.
SCRIPT = """
    import os
    import torch
    import torch._dynamo
    import torch.distributed as dist
    from torch import nn
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.checkpoint import checkpoint

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.block = nn.Linear(4, 4), nn.Linear(4, 4)
            {init}
        def forward(self, x):
            x = self.stem(x)
            for _ in range(2):
                x = {call}
            return x

    def train(rank):
        dist.init_process_group("gloo", init_method=f"file://{{os.getcwd()}}/store", rank=rank, world_size=2)
        net = Net()
        {wrap}
        optimizer = torch.optim.Adam(net.parameters())
        for _ in range(8):
            optimizer.zero_grad()
            net(torch.randn(3, 4)).square().sum().backward()
            optimizer.step()
        dist.destroy_process_group()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""


def trace(project, init="pass", call="self.block(x)", wrap="net = DistributedDataParallel(net)"):
    script = project.write("train.py", SCRIPT.format(init=init, call=call, wrap=wrap))
    status = project.trace("train.py").returncode
    findings = project.report()["findings"]
    lines = script.read_text().splitlines()
    return status, [(one["code"], lines[one["cause"]["line"] - 1].strip(), one["names"][0]) for one in findings]


def test_ddp_names_the_unused_parameter(project):
    spare = "self.spare = nn.Linear(4, 4)"
    assert trace(project, init=spare) == (1, [("unused-parameter", spare, "net.module.spare")])


def test_ddp_names_the_checkpoint_that_marks_a_parameter_twice(project):
    call = "checkpoint(self.block, x, use_reentrant=True)"
    assert trace(project, call=call) == (1, [("checkpoint", f"x = {call}", "net.module.block")])


@pytest.mark.skipif(torch.__version__ < "2.8", reason="this FSDP2 does not run on the CPU")
def test_healthy_fsdp2_is_quiet(project):
    mesh = "mesh=dist.device_mesh.init_device_mesh('cpu', (2,))"
    assert trace(project, wrap=f"fully_shard(net.block, {mesh}); fully_shard(net, {mesh})") == (0, [])
    assert project.report()["iterations"] == 8
    assert not project.report()["incomplete"]
