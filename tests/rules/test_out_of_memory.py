"""A failed allocation. `HUGE` elements are more than any address space holds, so nothing is ever filled."""

import pytest
from programs import PRELUDE, assert_explained, programs, run

from gradscope.torch_errors import failed_device, requested_bytes

_HELPERS = """\
HUGE = 2**55
def batch(is_refused):
    if is_refused:
        raise torch.OutOfMemoryError("out of memory. Tried to allocate 16.00 KiB.")  # asks
    return torch.randn(1000, 4)
"""
HUGE = PRELUDE + _HELPERS

_failures = """
=== in an operation | out-of-memory | | check the shapes
out = mlp()(x)
wide = out[0].expand(HUGE) * 2  # the cause
=== where no tensor requires grad | out-of-memory
data = torch.zeros(HUGE)  # the cause
=== in NumPy | out-of-memory
data = np.zeros(HUGE)  # the cause
=== in a backward formula | out-of-memory
weight = torch.ones(1, requires_grad=True)
first = weight.expand(HUGE)[0]  # the cause
first.backward()
=== in an optimizer's step | out-of-memory
class Greedy(torch.optim.SGD):
    def step(self):
        self.state["table"] = torch.zeros(HUGE)  # the cause
model = mlp()
model(x).sum().backward()
Greedy(model.parameters()).step()
=== after a few passes of an evaluation that keeps its graphs | out-of-memory | outputs | torch.no_grad()
model, outputs = mlp(), []
for step in range(4):
    out = model(batch(is_refused=step == 3))
    outputs.append(out.mean())  # the cause
=== a request that dwarfs a leak | out-of-memory
model, outputs = mlp(), []
for size in (1000, 1000, 1000, HUGE):
    out = model(torch.randn(size, 4))  # the cause
    outputs.append(out.mean())
"""


@pytest.mark.parametrize(("body", "expected"), programs(_failures))
def test_a_failed_allocation_is_explained(body, expected):
    assert assert_explained(run(body, prelude=HUGE), *expected).fatal


def test_the_lines_that_save_the_most_are_shown():
    result = run(
        """
        weight = torch.ones(1000, 100, requires_grad=True)
        small = weight[:100].exp()
        large = weight.tanh()  # saves the most
        (large.sum() + small.sum()).expand(HUGE).exp()  # the cause
        """,
        prelude=HUGE,
    )
    finding = assert_explained(result, "out-of-memory")
    assert result.line(finding.sites[0]).endswith("saves the most")
    assert "391 KiB" in finding.sites[0].label
    assert "float32 [1000, 100] for `tanh`" in finding.sites[0].label
    assert "39.1 KiB" in finding.sites[1].label


def test_a_leak_that_led_there_is_the_cause():
    result = run(
        """
        model, total = mlp(), 0
        optimizer = sgd(model)
        for step in range(20):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
            held_out = model(batch(is_refused=step == 12)).mean()
            total += held_out  # the cause
        """,
        prelude=HUGE,
    )
    failure, leak = result.alarms
    assert (failure.code, leak.code) == ("out-of-memory", "graph-growth")
    assert result.line(failure.cause).endswith("the cause")
    assert "`total` keeps" in failure.title
    assert result.line(failure.sites[0]).endswith("asks")


def test_a_small_leak_is_not_blamed():
    result = run(
        """
        model, losses = mlp(), []
        optimizer = sgd(model)
        for step in range(20):
            optimizer.zero_grad()
            loss = model(torch.randn(1000, 4)).mean()
            batch(is_refused=step == 12)
            loss.backward()
            optimizer.step()
            losses.append(loss)
        """,
        prelude=HUGE,
    )
    assert result.line(result.alarms[0].cause).endswith("asks")


def test_a_search_for_the_batch_size_gets_only_a_note():
    body = "try:\n    mlp()(torch.zeros(HUGE, 4))\nexcept RuntimeError:\n    mlp()(x).sum().backward()"
    assert [(one.code, one.severity) for one in run(body, prelude=HUGE).report.findings] == [("out-of-memory", "note")]


def test_explaining_it_allocates_nothing():
    body = """
        out = mlp()(x)
        with torch.profiler.profile(profile_memory=True) as profile:
            try:
                out[0].expand(HUGE).exp()
            except RuntimeError:
                pass
        print(sum(event.name() == "[memory]" for event in profile.profiler.kineto_results.events()))
        """
    result = run(body, prelude=HUGE)
    assert result.record.failures[0].shortage.saved
    assert result.output == run(body, prelude=HUGE, traced=False).output


@pytest.mark.parametrize(
    ("message", "size", "device"),
    [
        ("CUDA out of memory. Tried to allocate 20.00 MiB. GPU 1 has a total capacity of 7.79 GiB", 20 << 20, "cuda:1"),
        ("MPS backend out of memory (MPS allocated: 1 GB). Tried to allocate 256 bytes on private pool.", 256, ""),
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 4096 bytes.", 4096, "cpu"),
        ("CUDA error: out of memory", None, ""),
    ],
)
def test_the_messages_of_other_allocators_are_read(message, size, device):
    assert (requested_bytes(message), failed_device(message)) == (size, device)
    result = run(f"raise torch.OutOfMemoryError({message!r})  # the cause")
    assert_explained(result, "out-of-memory")
