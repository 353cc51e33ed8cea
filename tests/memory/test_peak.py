"""How much is alive at the peak, which line made it, and why it is alive."""

import pytest
from programs import programs

from memory.bench import allocator_peak, measure

MIB = 2**20
_TRAINING = """
from torch.utils.checkpoint import checkpoint
model = nn.Sequential(*(block() for _ in range(4)))
optimizer = torch.optim.Adam(model.parameters())
def run_blocks(h, use_reentrant):
    for layer in model:
        h = checkpoint(layer, h, use_reentrant=use_reentrant)
    return h
def in_bfloat16(h):
    with torch.autocast("cpu", torch.bfloat16):
        return model(h).float()
compiled = {compiled}
for step in range(2):
    x = torch.randn(512, 32, requires_grad=True)
    optimizer.zero_grad()
    {forward}.square().mean().backward()
    optimizer.step()
"""
_FORWARDS = {
    "plain": "model(x)",
    "checkpoints": "run_blocks(x, False)",
    "reentrant checkpoints": "run_blocks(x, True)",
    "autocast": "in_bfloat16(x)",
    "compiled": "compiled(x)",
    "a gradient penalty": "torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]",
}
_others = """
=== convolutions, whose workspace is no tensor | backward
model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3))
model(torch.randn(8, 3, 32, 32)).mean().backward()
=== an optimizer's temporaries | step
model = nn.Linear(512, 512)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(2):
    model(torch.randn(2, 512)).mean().backward()
    optimizer.step()
=== data that is prepared | setup
data = torch.randn(2000, 32)
data = (data - data.mean(0)) / data.std(0)
nn.Linear(32, 1)(data[:4]).sum().backward()
=== no backward call | forward
with torch.no_grad():
    block()(torch.randn(512, 32))
"""


def training(name):
    compiled = 'torch.compile(model, backend="aot_eager")' if name == "compiled" else "None"
    return _TRAINING.format(forward=_FORWARDS[name], compiled=compiled)


@pytest.mark.parametrize("name", _FORWARDS)
def test_the_peak_of_training_is_the_allocators(tmp_path, name):
    answer = measure(tmp_path, training(name)).answer
    assert answer["peak_bytes"] == pytest.approx(allocator_peak(tmp_path, training(name)), rel=0.02)
    assert list(answer["kinds"]) == ["parameters", "gradients", "optimizer", "activations", "other"]
    assert sum(answer["kinds"].values()) == answer["peak_bytes"]
    weights = 4 * 4 * (2 * 32 * 128 + 128 + 32)
    assert answer["kinds"]["parameters"] == weights
    assert answer["kinds"]["optimizer"] == pytest.approx(2 * weights, rel=0.02)
    assert answer["kinds"]["activations"] > answer["peak_bytes"] / 2
    sizes = [line["bytes"] for line in answer["lines"]]
    assert sizes == sorted(sizes, reverse=True)
    assert sum(sizes) == pytest.approx(answer["peak_bytes"], rel=0.02)


@pytest.mark.parametrize(("body", "expected"), programs(_others))
def test_the_peak_is_found_in_any_phase(tmp_path, body, expected):
    answer = measure(tmp_path, body).answer
    assert answer["peak_bytes"] == pytest.approx(allocator_peak(tmp_path, body), rel=0.02)
    assert [answer["phase"]] == expected


def test_each_storage_is_counted_once_at_the_line_that_made_it(tmp_path):
    measured = measure(
        tmp_path,
        """
        weight = nn.Parameter(torch.ones(512, 512))  # weight
        table = torch.zeros(2, 512, 512)  # table
        first, second = table
        def forward():
            hidden = weight.tanh()  # hidden
            return (hidden * hidden.T).sum() + torch.zeros(8, 512, 512)[0, 0, 0]  # spike
        forward().backward()
        """,
    )
    described = {
        name: [(part["bytes"], part["reason"], part["shape"], part["dtype"]) for part in measured.line(name)["parts"]]
        for name in ("weight", "table", "hidden")
    }
    assert described == {
        "weight": [(MIB, "parameters", (512, 512), "float32")],
        "table": [(2 * MIB, "held by `table`", (2, 512, 512), "float32")],
        "hidden": [(MIB, "saved for the backward of `tanh`, and held by `hidden`", (512, 512), "float32")],
    }
    assert measured.answer["lines"][0] == measured.line("spike")
    assert measured.answer["phase"] == "forward"


def test_the_picture_reaches_the_peak_and_is_not_filled_by_the_step(tmp_path):
    profile = measure(tmp_path, training("plain")).breakdown.profile
    assert max(sum(level.sizes) for level in profile.levels) == profile.peak
    phases = [level.phase for level in profile.levels]
    assert 0 < phases.count("step") < phases.count("backward")


def test_numbered_blocks_share_a_row(tmp_path):
    modules = measure(tmp_path, training("plain")).answer["modules"]
    # What GELU makes is saved by nothing, so it has no row.
    assert {module["name"] for module in modules} == {"model.*.0", "model.*.2", "model.*.3"}


def test_what_a_checkpoint_recomputes_is_named(tmp_path):
    lines = measure(tmp_path, training("checkpoints")).answer["lines"]
    reasons = {part["reason"] for line in lines for part in line["parts"]}
    assert {"recomputed by a checkpoint for backward", "kept as the input of a checkpoint"} <= reasons


def test_a_finished_recomputation_holds_no_variable(tmp_path):
    body = """
        from torch.utils.checkpoint import checkpoint
        def attend(h):
            weights = (h @ h.T).softmax(-1)  # weights
            return weights @ h
        checkpoint(attend, nn.Parameter(torch.ones(512, 8)), use_reentrant=False).sum().backward()
        """
    reasons = {part["reason"] for part in measure(tmp_path, body).line("weights")["parts"]}
    assert reasons == {"recomputed by a checkpoint for backward", "a gradient on its way through backward"}


def test_a_graph_that_is_never_backpropagated_is_marked(tmp_path):
    body = """
        weight = nn.Parameter(torch.ones(512, 512))
        score = weight.tanh().sum()  # evaluation
        weight.exp().sum().backward()
        """
    part = measure(tmp_path, body).line("evaluation")["parts"][0]
    assert part["reason"] == "saved for the backward of `tanh`, which did not run"


def test_numpys_memory_is_stated_and_not_counted(tmp_path):
    body = """
        import numpy
        data = torch.from_numpy(numpy.ones((8192, 32), "float32"))
        block()(data[:4]).sum().backward()
        """
    answer = measure(tmp_path, body).answer
    assert answer["peak_bytes"] < MIB / 4
    assert "not counted: 1 MiB of tensors that use NumPy's or a file's memory" in answer["notes"]


def test_a_script_can_use_the_profiler_itself(tmp_path):
    body = """
        with torch.profiler.profile() as profile:
            weight = nn.Parameter(torch.ones(512, 512))
            weight.tanh().sum().backward()
        assert any(event.name == "aten::tanh" for event in profile.events())
        """
    answer = measure(tmp_path, body).answer
    assert answer["peak_bytes"] >= 2 * MIB
    assert any("only tensors are counted" in note for note in answer["notes"])


def test_a_trial_that_runs_out_of_memory_is_explained_at_that_moment(tmp_path):
    measured = measure(
        tmp_path,
        """
        torch.zeros(8, 512, 512)  # an earlier peak, which is higher
        weight = nn.Parameter(torch.ones(512, 512))
        hidden = weight.tanh()  # hidden
        hidden.sum().expand(2**55).exp()  # asks
        """,
    )
    answer = measured.answer
    assert (answer["out_of_memory"], answer["requested_bytes"]) == (True, 2**57)
    assert answer["peak_bytes"] == pytest.approx(2 * MIB, abs=100)
    assert measured.line("hidden")["bytes"] == MIB
    assert measured.source.splitlines()[measured.breakdown.span.line - 1].endswith("# asks")
