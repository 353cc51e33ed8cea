"""Patches are offered only where the peak falls and the gradients stay."""

import pytest
from programs import programs

from memory.bench import measure

_STACK = """
class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(6))
    def forward(self, h):
        for layer in self.blocks:
            h = layer(h)
        return h
model = Stack()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(2):
    optimizer.zero_grad()
    model(torch.randn(4, 128, 32)).square().mean().backward()
    optimizer.step()
"""
_ATTENTION = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.mlp = nn.Linear(32, 96), block()
        self.generator = torch.Generator().manual_seed(0)
    def forward(self, h):
        q, k, v = self.qkv(h).chunk(3, -1)
        h = h + (q @ k.mT / 6).softmax(-1) @ v
        return h + self.mlp({mlp_input})
"""
_LOOP = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def train(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""

_helped = f"""
=== a Sequential | (checkpoint_sequential(model, 6, torch.randn(512, 32), use_reentrant=False).mean())
model = nn.Sequential(*(block() for _ in range(6))){_LOOP}
for step in range(2):
    train(model(torch.randn(512, 32)).mean())
=== blocks that a library calls | functools.partial(checkpoint, each_block.forward
model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 128, batch_first=True), 4){_LOOP}
for step in range(2):
    train(model(torch.randn(4, 128, 32)).square().mean())
=== the steps of a solver | h = checkpoint(advance, h, use_reentrant=False)
model = block(){_LOOP}
def advance(h):
    return h + 0.1 * model(h)
for step in range(2):
    h = torch.randn(256, 32)
    for _ in range(8):
        h = advance(h)
    train(h.square().mean())
=== an evaluation that builds a graph | with torch.no_grad():
model = nn.Sequential(block(), block()){_LOOP}
for step in range(2):
    train(model(torch.randn(8, 32)).mean())
    print(model(torch.randn(1024, 32)).mean().item())
=== a tensor that outlives its use | del raw
raw = torch.randn(16384, 32)
data = raw[:1024].clone()
model = block(){_LOOP}
for step in range(2):
    train(model(data).mean())
=== losses that are kept with their graphs | .mean().detach())
model, scores = block(), []{_LOOP}
for step in range(12):
    train(model(torch.randn(8, 32)).mean())
    scores.append(model(torch.randn(256, 32)).mean())
"""


def test_checkpoints_lower_a_transformers_peak_by_a_third(tmp_path):
    measured = measure(tmp_path, _ATTENTION.format(mlp_input="h") + _STACK, patches=True)
    (patch,) = measured.answer["patches"]
    assert measured.added() == [
        "from torch.utils.checkpoint import checkpoint",
        "h = checkpoint(layer, h, use_reentrant=False)",
    ]
    assert patch["peak_bytes"] < 2 / 3 * measured.answer["peak_bytes"]
    assert patch["checks"] == ("the gradients are unchanged in 2 backward calls",)
    assert patch["step_seconds"] > 0


@pytest.mark.parametrize(("body", "expected"), programs(_helped))
def test_the_best_patch_fits_the_program(tmp_path, body, expected):
    measured = measure(tmp_path, body, patches=True)
    assert measured.answer["patches"], measured.messages
    assert any(expected[0] in line for line in measured.added()), measured.added()
    assert measured.answer["patches"][0]["peak_bytes"] < 0.7 * measured.answer["peak_bytes"]


def test_a_checkpoint_that_changes_the_gradients_is_not_offered(tmp_path):
    # A checkpoint restores only the global generator, so it recomputes with other noise.
    noisy = "h * torch.rand(h.shape, generator=self.generator)"
    measured = measure(tmp_path, _ATTENTION.format(mlp_input=noisy) + _STACK, patches=True)
    assert measured.answer["patches"] == []
    assert "gradscope: not offered: the gradients change" in measured.messages


def test_a_variable_that_code_beyond_the_trial_reads_is_not_deleted(tmp_path):
    body = f"""
raw = torch.randn(16384, 32)
data = raw[:1024].clone()
model = block(){_LOOP}
for step in range(2):
    train(model(data).mean())
    if step == 1000:
        print(raw.mean())
"""
    patches = measure(tmp_path, body, patches=True).answer["patches"]
    assert not any("del raw" in patch["diff"].partition("for step")[0] for patch in patches)


def test_where_weights_dominate_it_says_that_checkpointing_will_not_help(tmp_path):
    body = f"""
model = nn.Sequential(*(block(128) for _ in range(4))){_LOOP}
for step in range(2):
    train(model(torch.randn(2, 128)).mean())
"""
    measured = measure(tmp_path, body, patches=True)
    assert (measured.answer["patches"], measured.messages) == ([], [])
    assert measured.answer["notes"][-1].startswith("checkpointing will not help")
