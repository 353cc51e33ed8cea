"""What gradscope cannot see on an accelerator is said, and causes no finding."""

import pytest
import torch
from programs import assert_quiet, run
from torch.profiler import profile

from gradscope.capture.torchapi import scans
from gradscope.record.facts import Operand

LOOP = """
model = mlp().to({device!r})
opt = sgd(model)
for step in range(4):
    loss = model(torch.randn(3 + step, 4).to({device!r})).square().add(1).sqrt().sum()
    opt.zero_grad()
    {backward}
    opt.step()
    {end}
"""


def limits(result):
    return " ".join(gap.message for gap in result.record.gaps)


def test_graph_replays_are_admitted():
    result = run("""
        try:
            torch.cuda.CUDAGraph.replay(None)
        except (TypeError, AttributeError):
            pass
    """)
    assert "CUDA graph replays are not seen" in limits(result)


def test_the_warm_up_of_graphed_callables_is_not_judged():
    result = run("""
        model = mlp()
        graphs = {"__name__": "torch.cuda.graphs", "torch": torch}
        warm_up = "def make_graphed_callables(y, inputs): torch.autograd.grad(y, inputs, torch.full_like(y, torch.nan))"
        exec(compile(warm_up, torch.cuda.graphs.__file__, "exec"), graphs)
        graphs["make_graphed_callables"](model(x), list(model.parameters()))
    """)
    assert (result.error, result.report.findings) == (None, ())


def test_lazy_tensors_run_one_graph_for_each_step():
    backend = pytest.importorskip("torch._lazy.ts_backend")
    backend.init()
    start = "import torch._lazy.metrics as metrics\nmetrics.reset()"
    count = "print(sum(metrics.counter_value(name) or 0 for name in ('CachedCompile', 'UncachedCompile')))"
    body = start + LOOP.format(device="lazy", backward="loss.backward()", end="torch._lazy.mark_step()") + count
    result = run(body)
    assert_quiet(result)
    assert result.output == "4\n"
    assert "lazy tensors" in limits(result)


def test_compiled_autograd_is_left_alone():
    backward = "with torch._dynamo.compiled_autograd._enable(torch.compile(backend='eager')): loss.backward()"
    result = run("import torch._dynamo.compiled_autograd" + LOOP.format(device="cpu", backward=backward, end=""))
    torch.compiler.reset()
    assert_quiet(result)
    assert "compiled autograd" in limits(result)


@pytest.mark.parametrize("away", ["p.data.clone()", "torch.empty(0)"])
def test_offloading_between_forward_and_backward_is_no_overwrite(away):
    backward = f"""for p in model.parameters():
        kept = p.data.clone()
        p.data = {away}
        p.data = kept
    loss.backward()"""
    assert_quiet(run(LOOP.format(device="cpu", backward=backward, end="")))


def test_a_scan_adds_at_most_64_mib():
    values = torch.zeros(3, 4096, 2048, dtype=torch.float16).transpose(1, 2)
    values[1, 2, 3], values[2, 5, 7], values[0, 0, 0] = torch.inf, torch.nan, -2
    operand = Operand("self")
    with profile(profile_memory=True) as profiler:
        scans.scan([(operand, values)])
    counts = (operand.nan, operand.positive_inf, operand.zeros, operand.lowest, operand.highest)
    assert counts == (1, 1, values.numel() - 3, -2, 0)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    assert 2**20 < changes.cumsum(0).max() <= 64 * 2**20
