"""DDP on two ranks, with gloo on loopback."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface, and forks")

# One interpreter forks the ranks, which spares importing torch in each.
SCRIPT = """
    import os
    import torch
    import torch._dynamo
    import torch.distributed as dist
    from torch import nn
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
        net = DistributedDataParallel(net)
        optimizer = torch.optim.Adam(net.parameters())
        for _ in range(8):
            optimizer.zero_grad()
            net(torch.randn(3, 4)).square().sum().backward()
            optimizer.step()
        dist.destroy_process_group()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""


def trace(project, init="pass", call="self.block(x)"):
    script = project.write("train.py", SCRIPT.format(init=init, call=call))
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


def test_a_nan_is_explained_by_the_rank_that_produced_it(project):
    init = "self.gain = float(dist.get_rank() == 0)"
    project.write("train.py", SCRIPT.format(init=init, call="(self.block(x).square() * self.gain).sqrt()"))
    assert project.trace("train.py").returncode == 0
    finding = project.report()["findings"][0]
    assert (finding["code"], finding["ranks"], finding["basis"]) == ("nonfinite", [1], "observed")
    assert "`sqrt`" in finding["title"]
