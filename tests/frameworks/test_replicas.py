"""Gradients that DistributedDataParallel does not average. One pair of ranks runs all the programs, with gloo."""

import json
import os
import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
from msgspec.structs import replace
from programs import PRELUDE, Run, assert_explained, assert_quiet, programs

from gradscope.capture.torchapi.internals import are_collectives_visible
from gradscope.diagnose import diagnose
from gradscope.record import store
from gradscope.record.gaps import Gap
from gradscope.repair.context import RepairContext
from gradscope.repair.rules import candidates

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface, and forks")

TESTS = Path(__file__).parents[1]
RANKS = """
import json, os, sys
import msgspec, torch, torch._dynamo
import torch.distributed as dist
from programs import run

def main(rank):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    dist.init_process_group = dist.destroy_process_group = lambda *args, **kwargs: None
    for number, source in enumerate(json.load(open("programs.json"))):
        result = run(source, prelude="")
        assert result.error is None, (source, result.error)
        open(f"record-{number}-{rank}.json", "wb").write(msgspec.json.encode(result.record))

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""
SETUP = """\
import contextlib
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
rank = dist.get_rank(); torch.manual_seed(rank); x = torch.randn(6, 4)
"""

FAULTS_ON_RANKS = """
=== the bare model is called | unsynced-gradients | model | call `wrapped`
model = mlp(); wrapped = DDP(model); opt = sgd(wrapped)
for _ in range(4):
    out = model(x)  # cause
    opt.zero_grad(); out.square().mean().backward(); opt.step()
=== another method is called | unsynced-gradients | net | call `net`
class Net(nn.Linear):
    def loss(self, x):
        return self(x).square().mean()
net = DDP(Net(4, 1)); opt = sgd(net)
for _ in range(4):
    loss = net.module.loss(x)  # cause
    opt.zero_grad(); loss.backward(); opt.step()
=== unfrozen after wrapping | unsynced-gradients | wrapped | new DistributedDataParallel
model = mlp(); model[0].requires_grad_(False); wrapped = DDP(model); opt = sgd(model)
for step in range(7):
    if step == 4:
        model[0].requires_grad_(True)  # cause
    opt.zero_grad(); wrapped(x).square().mean().backward(); opt.step()
=== added after wrapping | unsynced-gradients | wrapped | add them first
model = mlp(4); wrapped = DDP(model)
model.append(nn.Linear(4, 1))  # cause
opt = sgd(model)
for _ in range(4):
    opt.zero_grad(); wrapped(x).square().mean().backward(); opt.step()
=== a clamped temperature outside the wrapper | unsynced-gradients | heat | wrap their module
model = DDP(mlp())
heat = nn.Parameter(torch.ones(()))  # cause
opt = torch.optim.SGD([*model.parameters(), heat], 0.1)
for _ in range(4):
    opt.zero_grad(); (heat * model(x)).square().mean().backward(); opt.step(); heat.data.clamp_(0, 5)
=== no_sync on every micro-batch | unsynced-gradients | no_sync | last micro-batch
model = DDP(mlp()); opt = sgd(model)
for _ in range(4):
    for part in x.chunk(2):
        with model.no_sync():  # cause
            model(part).square().mean().backward()
    opt.step(); opt.zero_grad()
=== no_sync on an epoch's short last step | unsynced-gradients | no_sync | last micro-batch
model = DDP(mlp()); opt = sgd(model)
for epoch in range(2):
    for index in range(5):
        with contextlib.nullcontext() if index % 2 else model.no_sync():  # cause
            model(x).square().mean().backward()
        if index % 2 or index == 4:
            opt.step(); opt.zero_grad()
"""

CORRECT_ON_RANKS = """
=== accumulation, and a frozen part
model = mlp(); model[0].requires_grad_(False); model = DDP(model); opt = sgd(model)
for _ in range(4):
    with model.no_sync():
        model(x[:3]).square().mean().backward()
    model(x[3:]).square().mean().backward(); opt.step(); opt.zero_grad()
=== local SGD
model = DDP(mlp()); opt = sgd(model)
for step in range(9):
    with model.no_sync():
        opt.zero_grad(); model(x).square().mean().backward(); opt.step()
    if step % 3 == 2:
        for p in model.parameters():
            dist.all_reduce(p.data); p.data /= 2
=== torch's own periodic averaging
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
model = DDP(mlp()); opt = sgd(model); averager = PeriodicModelAverager(5)
for step in range(9):
    with model.no_sync():
        opt.zero_grad(); model(x).square().mean().backward(); opt.step()
    averager.average_parameters(model.parameters())
=== gradients outside the wrapper that are averaged by hand
model, heat = DDP(mlp()), nn.Parameter(torch.ones(())); opt = torch.optim.SGD([*model.parameters(), heat], 0.1)
for _ in range(4):
    opt.zero_grad(); (heat * model(x)).square().mean().backward(); dist.all_reduce(heat.grad); opt.step()
=== parameters that the wrapper ignores
model = mlp(); DDP._set_params_and_buffers_to_ignore_for_model(model, ["2.weight", "2.bias"])
model = DDP(model); opt = sgd(model)
for _ in range(4):
    opt.zero_grad(); model(x).square().mean().backward(); opt.step()
=== a head that is split across the ranks
import warnings, torch.distributed.nn.functional as spread
body, head = DDP(mlp(4)), nn.Linear(4, 3); opt = sgd(body, head)
for _ in range(4):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        total = spread.all_reduce(head(body(x)).exp().sum(1))
    opt.zero_grad(); total.log().mean().backward(); opt.step()
"""

PAGE = re.findall(r"```python\n(.*?)```", (files("gradscope") / "explanations/unsynced-gradients.md").read_text(), re.S)
SAMPLE = (TESTS.parent / "sample_models/ddp_module_call.py").read_text() + "train(dist.get_rank(), '')\n"
TABLES = [*programs(FAULTS_ON_RANKS), *programs(CORRECT_ON_RANKS)]
SAMPLE_AS_ADVISED = SAMPLE.replace("model.module(x)", "model(x)")
SOURCES = [SAMPLE, SAMPLE_AS_ADVISED, *PAGE, *(PRELUDE + SETUP + case.values[0] for case in TABLES)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "programs.json").write_text(json.dumps(SOURCES))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)])}
    subprocess.run([sys.executable, "-c", RANKS], cwd=folder, env=environment, check=True, timeout=300)
    found = {}
    for number, source in enumerate(SOURCES):
        records = [store.load(folder / f"record-{number}-{rank}.json") for rank in range(2)]
        found[source] = Run(source, "", None, diagnose(records, 0))
        assert not found[source].report.internal_errors
    return found


@pytest.mark.parametrize(("body", "expected"), programs(FAULTS_ON_RANKS))
def test_fault(runs, body, expected):
    assert assert_explained(runs[PRELUDE + SETUP + body], *expected).ranks == (0, 1)


@pytest.mark.parametrize(("body", "expected"), programs(CORRECT_ON_RANKS))
def test_look_alike(runs, body, expected):
    result = runs[PRELUDE + SETUP + body]
    assert_quiet(result)
    if are_collectives_visible():  # else a note says what could not be told
        assert [finding.title for finding in result.report.findings] == []


def test_quiet_iterations_may_hide_the_averaging_of_local_sgd(runs):
    case = next(case for case in programs(FAULTS_ON_RANKS) if case.id == "no_sync on every micro-batch")
    records = runs[PRELUDE + SETUP + case.values[0]].report.records
    report = diagnose([replace(record, gaps=[Gap("quiet-iterations")]) for record in records], 0)
    assert [(finding.severity, finding.code) for finding in report.findings] == [("note", "unsynced-gradients")]


def test_the_page(runs):
    assert [[finding.code for finding in runs[source].alarms] for source in PAGE] == [["unsynced-gradients"], []]


def test_the_sample_and_its_patch(runs):
    finding = assert_explained(runs[SAMPLE], "unsynced-gradients")
    context = RepairContext(finding, runs[SAMPLE].report.records[finding.record])
    assert [candidate.summary for candidate in candidates(context)] == ["call `model` itself"]


def test_the_help_of_the_sample_removes_its_fault(runs):
    assert "call `model`" in runs[SAMPLE].alarms[0].help
    assert_quiet(runs[SAMPLE_AS_ADVISED])
    for record in runs[SAMPLE_AS_ADVISED].report.records:
        assert [parameter.moved for parameter in record.parameters] == [True, True]
