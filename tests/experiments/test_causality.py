"""Models that see what they must predict, and their causal look-alikes."""

import pytest
import torch
from experiments.checking import assert_row, checked
from programs import PRELUDE, assert_explained, programs

SETUP = (
    PRELUDE
    + """\
B, T, D, V = 4, 12, 16, 30
tokens = torch.randint(1, V, (B, T + 1))
inputs, targets = tokens[:, :-1], tokens[:, 1:]
embed, head, project = nn.Embedding(V, D), nn.Linear(D, V), nn.Linear(D, D)
causal = torch.ones(T, T, dtype=torch.bool).tril()
def attend(h, **options):
    return F.scaled_dot_product_attention(project(h), h, h, **options)
def learn(h, wanted=targets):
    F.cross_entropy(head(h).flatten(0, 1), wanted.flatten()).backward()
"""
)

LEAKS = """
=== mask off by one | the next position
h = embed(inputs)
scores = (project(h) @ h.mT).masked_fill(~torch.ones(T, T).tril(1).bool(), -1e9) / 16
weights = scores.softmax(-1)  # cause
learn(h + weights @ h)
=== mask applied after the softmax | before the softmax
h = embed(inputs)
weights = (project(h) @ h.mT / 16).softmax(-1)  # cause
learn(h + (weights * causal) @ h)
=== softmax along the queries | dim=-1
h = embed(inputs)
weights = (project(h) @ h.mT / 16).masked_fill(~causal, -torch.inf).softmax(-2)  # cause
learn(h + weights @ h)
=== float mask of ones | blocks nothing
layer = nn.TransformerEncoderLayer(D, 2, 16, batch_first=True)
learn(layer(embed(inputs), src_mask=causal.float()))  # cause
=== only the second layer leaks | is_causal
h = embed(inputs)
h = h + attend(h, is_causal=True)
h = h + F.scaled_dot_product_attention(h, h, h)  # cause
learn(h + attend(h, is_causal=True))
=== behind a projection that starts at zero | is_causal
nn.init.zeros_(project.weight)
h = embed(inputs)
mixed = F.scaled_dot_product_attention(h, h, h)  # cause
learn(h + project(mixed))
=== through a detach | is_causal
h = embed(inputs)
learn(h + F.scaled_dot_product_attention(h, h, h).detach())  # cause
=== in a reentrant checkpoint, under autocast | is_causal
def block(h):
    return F.scaled_dot_product_attention(project(h), h, h)  # cause
with torch.autocast("cpu"):
    h = checkpoint(block, embed(inputs), use_reentrant=True)
learn(h.float())
=== compiled | is_causal
@torch.compile(backend="eager")
def block(h):
    return F.scaled_dot_product_attention(h, h, h)  # cause
learn(block(embed(inputs)))
=== convolution padded on both sides | on the left only
conv = nn.Conv1d(D, D, 3, padding=1)
learn(conv(embed(inputs).mT).mT)  # cause
=== padded on the right | on the left only
conv = nn.Conv1d(D, D, 3)
padded = F.pad(embed(inputs).mT, (0, 2))
learn(conv(padded).mT)  # cause
=== pooling in blocks | on the left only
h = embed(inputs)
learn(h + F.avg_pool1d(h.mT, 2).repeat_interleave(2, -1).mT)  # cause
=== group norm | statistic
learn(nn.GroupNorm(2, D)(embed(inputs).mT).mT)  # cause
=== mean over time | statistic
h = embed(inputs)
context = h.mean(1)  # cause
learn(h * project(context).sigmoid()[:, None])
=== heads split by a view | transpose
h = embed(inputs)
heads = h.view(B, 2, T, D // 2)  # cause
learn(F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2))
=== bidirectional, time first | bidirectional
rnn = nn.GRU(D, D // 2, bidirectional=True)
states, _ = rnn(embed(inputs.T))  # cause
learn(states, targets.T)
=== loss written by hand | is_causal
h = embed(inputs)
h = F.scaled_dot_product_attention(h, h, h)  # cause
(-head(h).log_softmax(-1).gather(-1, targets[..., None]).mean()).backward()
=== one channel of a signal | on the left only
series, conv = torch.randn(B, T + 1, 3), nn.Conv1d(3, 1, 3, padding="same")
forecast = conv(series[:, :-1].mT).squeeze(1)  # cause
((forecast - series[:, 1:, 0]) ** 2).mean().backward()
=== sliding windows in order | is_causal
windows = torch.randint(V, (T + B,)).unfold(0, T + 1, 1)
h = embed(windows[:, :-1])
learn(F.scaled_dot_product_attention(h, h, h), windows[:, 1:])  # cause
=== only the answer is scored | is_causal
h = embed(inputs)
learn(F.scaled_dot_product_attention(h, h, h)[:, 6:], targets[:, 6:])  # cause
=== the second loss of one forward pass | is_causal
h = embed(inputs)
mixed = F.scaled_dot_product_attention(h, h, h)  # cause
h.square().mean().backward(retain_graph=True)
learn(mixed)
=== logits shifted the wrong way | logits[:, :-1]
logits = head(attend(embed(inputs), is_causal=True))
F.cross_entropy(logits[:, 1:].flatten(0, 1), inputs[:, 1:].flatten()).backward()  # cause
=== never shifted | logits[:, :-1]
states, _ = nn.LSTM(D, D, batch_first=True)(embed(inputs))
F.cross_entropy(head(states).mT, inputs).backward()  # cause
"""

CORRECT = """
=== dropout | passed
learn(F.dropout(attend(embed(inputs), is_causal=True, dropout_p=0.3), 0.3))
=== a generator of the program's own | passed
generator = torch.Generator().manual_seed(1)
h = embed(inputs)
learn(h * torch.bernoulli(torch.full_like(h, 0.5), generator=generator))
=== convolution by FFT | passed
h, kernel = embed(inputs).mT, nn.Parameter(torch.randn(D, T))
learn(torch.fft.irfft(torch.fft.rfft(h, 2 * T) * torch.fft.rfft(kernel, 2 * T))[..., :T].mT)
=== a prefix that is not scored | passed
allowed, wanted = causal.clone(), targets.clone()
allowed[:, :8], wanted[:, :7] = True, -100
learn(attend(embed(inputs), attn_mask=allowed), wanted)
=== a prefix whose losses are multiplied by zero | passed
allowed = causal | (torch.arange(T) < 8)
losses = F.cross_entropy(head(attend(embed(inputs), attn_mask=allowed)).mT, targets, reduction="none")
(losses * (torch.arange(T) >= 7)).mean().backward()
=== a prefix that is sliced off | passed
learn(attend(embed(inputs), attn_mask=causal | (torch.arange(T) < 8))[:, 7:], targets[:, 7:])
=== causal, on sliding windows in order | passed
windows = torch.randint(V, (T + B,)).unfold(0, T + 1, 1)
learn(attend(embed(windows[:, :-1]), is_causal=True), windows[:, 1:])
=== a trajectory as one batch | inconclusive | BatchNorm
states, model = torch.randn(30, 4), nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
F.mse_loss(model(states[:-1]), states[1:]).backward()
=== a table that was resized | passed
print(embed.weight.sum())
embed.weight.data = torch.randn(2 * V, D)
head = nn.Linear(D, 2 * V)
learn(embed(inputs + V), targets + V)
=== left padding | passed
tokens[:2, :7] = 0
allowed = causal & (inputs != 0)[:, None]
learn(attend(embed(inputs), attn_mask=torch.zeros(B, T, T).masked_fill(~allowed, -1e9)))
=== states written into a buffer | passed
cell, h, states = nn.GRUCell(D, D), None, torch.zeros(B, T, D)
embedded = embed(inputs)
for t in range(T):
    h = cell(embedded[:, t], h)
    states[:, t].copy_(h)
learn(states)
=== routed to experts | passed
h = F.dropout(embed(inputs), 0.5).flatten(0, 1)
choice = project(h)[:, :2].argmax(-1)
order = choice.argsort()
parts = h[order].split(choice.bincount(minlength=2).tolist())
learn(torch.cat([parts[0].tanh(), parts[1].relu()])[order.argsort()].view(B, T, D))
=== an autoencoder of sequences | inconclusive
h = embed(inputs)
_, code = nn.GRU(D, D, batch_first=True)(h)
learn(nn.GRU(D, D, batch_first=True)(h, code)[0])
=== a copy task | inconclusive
memory = attend(embed(inputs))
learn(attend(embed(inputs), is_causal=True) + memory)
=== the model shifts its own input | passed
states, _ = nn.GRU(D, D, batch_first=True)(F.pad(embed(inputs), (0, 0, 1, -1)))
learn(states, inputs)
=== masked tokens | not applicable
hidden = torch.rand(B, T) < 0.4
learn(attend(embed(inputs.masked_fill(hidden, 0))), inputs.masked_fill(~hidden, -100))
=== a causal codec | not applicable
signal = torch.randn(B, T, D)
F.mse_loss(nn.GRU(D, D, batch_first=True)(signal)[0], signal).backward()
=== a part in TorchScript | inconclusive
traced = torch.jit.trace(nn.Linear(D, D), torch.randn(B, T, D))
h = embed(inputs)
learn(h + traced(h.flip(1)))
"""


@pytest.mark.parametrize(("body", "expected"), programs(LEAKS))
def test_leak(body, expected):
    assert_explained(checked(body, SETUP), "future-leak", advice=expected[0])


@pytest.mark.parametrize(("body", "expected"), programs(CORRECT))
def test_no_leak(body, expected):
    if "torch.jit" in body and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    assert_row(checked(body, SETUP), "causality", *expected)
