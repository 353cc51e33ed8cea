"""Results of all_gather in a loss. One rank is enough, since its own shard loses its graph too."""

import sys

import pytest
import torch.distributed as dist
from programs import assert_explained, assert_quiet, run

from gradscope.capture.torchapi.internals import are_collectives_visible

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface"),
    pytest.mark.skipif(not are_collectives_visible(), reason="it is not observable"),
]

PROGRAM = """
import torch.distributed as dist
from torch.distributed.nn.functional import all_gather
def plain(local):
    shards = [torch.empty_like(local)]
    dist.all_gather(shards, {sent})  # cause
    {after}
    return torch.cat(shards)
def flat(local):
    whole = torch.empty_like(local)
    dist.all_gather_into_tensor(whole, local.detach())  # cause
    return whole
net, scale = mlp(4), nn.Parameter(torch.ones(()))
optimizer = torch.optim.SGD([*net.parameters(), scale], 0.1)
for _ in range(3):
    local = net(x)
    contrastive = F.cross_entropy({similarity}, torch.arange(6))
    optimizer.zero_grad()
    (contrastive + F.mse_loss(local, x) + scale.square()).backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def train(similarity="scale * plain(local) @ plain(local).T", sent="local", after="pass"):
    return run(PROGRAM.format(similarity=similarity, sent=sent, after=after))


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({}, "`shards[dist.get_rank()] = local`"),
        ({"sent": "local.detach().contiguous()"}, "`shards[dist.get_rank()] = local`"),
        ({"similarity": "plain(local) @ plain(local).T"}, "`shards[dist.get_rank()] = local`"),
        ({"similarity": "local @ plain(net(x.flip(1))).T"}, "`shards[dist.get_rank()] = local`"),
        (
            {"similarity": "(views := net(x.repeat(2, 1)).chunk(2))[0] @ plain(views[1]).T"},
            "`shards[dist.get_rank()] = local`",
        ),
        ({"similarity": "scale * flat(local) @ x.T"}, "torch.distributed.nn.functional.all_gather"),
    ],
)
def test_only_gathered_copies_enter_the_term(changes, advice):
    assert_explained(train(**changes), "graph-cut", "local", advice)


@pytest.mark.parametrize(
    "changes",
    [
        {"after": "shards[dist.get_rank()] = local"},
        {"similarity": "scale * local @ plain(local).T"},
        {"similarity": "local @ plain(net(-x)).T", "sent": "local.clone()", "after": "shards[0] = local"},
        {"similarity": "(views := net(x.repeat(2, 1)).chunk(2))[0] @ plain(views[1]).T", "after": "shards[0] = local"},
        {"similarity": "local @ plain(net(-x).detach()).T"},
        {"similarity": "local @ torch.no_grad()(plain)(net(-x)).T"},
        {"similarity": "scale * all_gather(local, dist.group.WORLD)[0] @ x.T"},
    ],
)
def test_the_local_tensor_enters_the_term(changes):
    assert_quiet(train(**changes))
