"""Samples that leak into each other, and programs that combine them on purpose."""

import pytest
from experiments.checking import assert_row, checked
from programs import PRELUDE, assert_explained, programs

SETUP = (
    PRELUDE
    + """\
from torch.utils.data import DataLoader, TensorDataset
B, T, D = 6, 10, 8
sequences, labels = torch.randn(B, T, D), torch.randint(3, (B,))
head, project = nn.Linear(D, 3), nn.Linear(D, D)
def learn(features):
    F.cross_entropy(head(features), labels).backward()
"""
)

MIXED = """
=== batch_first is missing | batch_first
states, _ = nn.GRU(D, D)(sequences)  # cause
learn(states[:, -1])
=== batch_first is too much | batch_first
states, _ = nn.LSTM(D, D, batch_first=True)(sequences.transpose(0, 1))  # cause
learn(states[-1])
=== as many positions as samples | batch_first
h = torch.randn(B, B, D)
h, _ = nn.MultiheadAttention(D, 2)(h, h, h)  # cause
learn(h.mean(1))
=== a target for each position | batch_first
(batch, tags), = DataLoader(TensorDataset(sequences, torch.randint(3, (B, T))), batch_size=B)
states, _ = nn.GRU(D, D)(batch)  # cause
F.cross_entropy(head(states).mT, tags).backward()
=== rows drawn by an index | axis of time
index = torch.randperm(B)
rows, wanted = sequences[:, 0][index], labels[index]
states, _ = nn.LSTM(D, D)(rows)  # cause
F.cross_entropy(head(states), wanted).backward()
=== a language model | batch_first
tokens = torch.randint(20, (B, T + 1))
states, _ = nn.GRU(D, 20)(nn.Embedding(20, D)(tokens[:, :-1]))  # cause
F.cross_entropy(states.flatten(0, 1), tokens[:, 1:].flatten()).backward()
=== a view for a transpose | permute
h = project(sequences).view(T, B, D)  # cause
learn(nn.GRU(D, D)(h)[0][-1])
=== the final states of two directions | permute
_, final = nn.GRU(D, D // 2, batch_first=True, bidirectional=True)(sequences)
features = final.view(B, -1)  # cause
learn(features)
=== a view that only moves samples | permute
h = project(sequences).transpose(0, 1).contiguous()
h = h.view(B, T, D)  # cause
learn(h[:, -1])
=== heads that were stacked along the batch | transpose(0, 1)
heads = torch.cat(project(sequences).split(D // 2, dim=2)).tanh()
merged = heads.view(B, 2, T, -1).permute(0, 2, 1, 3).reshape(B, T, D)  # cause
learn((sequences + merged).mean(1))
=== repeat for repeat_interleave | repeat_interleave(10, dim=0)
condition = project(torch.randn(B, D)).repeat(T, 1)  # cause
h = (sequences.flatten(0, 1) + condition).relu()
learn(h.view(B, T, D).mean(1))
=== softmax over the batch | `dim`
log_probabilities = head(sequences[:, 0]).log_softmax(0)  # cause
F.nll_loss(log_probabilities, labels).backward()
=== attention pooling over the batch, behind batch norm | `dim`
h = nn.BatchNorm1d(T)(project(sequences))
weights = h[..., :1].softmax(0)  # cause
learn((weights * h).sum(1))
"""

CORRECT = """
=== batch norm | passed | BatchNorm
images = torch.randn(B, 3, 4, 4)
learn(nn.Sequential(nn.Conv2d(3, D, 4), nn.BatchNorm2d(D), nn.ReLU(inplace=True), nn.Flatten())(images))
=== time first, with a target for each position | passed | 6 samples
states, _ = nn.LSTM(D, 3)(torch.randn(T, B, D))
F.cross_entropy(states.flatten(0, 1), torch.randint(3, (T * B,))).backward()
=== as many heads as samples | passed
h = nn.Linear(D, B * D)(sequences).view(B * T, B, D).mean(1)
F.cross_entropy(head(h), torch.randint(3, (B * T,))).backward()
=== heads that are split as they were stacked | passed
heads = torch.cat(project(sequences).split(D // 2, dim=2)).tanh()
learn(heads.view(2, B, T, -1).permute(1, 2, 0, 3).reshape(B, T, D).mean(1))
=== repeat, with time first | passed
h = sequences.transpose(0, 1).flatten(0, 1) + project(torch.randn(B, D)).repeat(T, 1)
learn(h.relu().view(T, B, D).mean(0))
=== a table as long as the batch, repeated for each sample | passed
h = project(torch.randn(B, B, D)).flatten(0, 1) + project(torch.randn(B, D)).repeat(B, 1)
learn(nn.Linear(B * D, D)(h.relu().view(B, -1)))
=== packed sequences | passed
packed = nn.utils.rnn.pack_padded_sequence(project(sequences), [3, 9, 10, 4, 5, 2], True, enforce_sorted=False)
learn(nn.GRU(D, D)(packed)[1][0])
=== one sequence | inconclusive | single sequence
states, _ = nn.LSTM(D, 3)(sequences[0][:, None])
F.cross_entropy(states[:, 0], torch.randint(3, (T,))).backward()
=== contrastive | inconclusive | contrastive
first, second = project(sequences[:, 0]), project(sequences[:, 1])
F.cross_entropy(first @ second.T, torch.arange(B)).backward()
=== contrastive, with a softmax down the columns | inconclusive | contrastive
first, second = project(sequences[:, 0]), project(sequences[:, 1])
F.nll_loss((first @ second.T / 0.5).log_softmax(0).T, torch.arange(B)).backward()
=== graph attention | inconclusive | graphs
h = project(sequences[:, 0])
pairs = torch.cat([h.repeat(1, B).view(B * B, D), h.repeat(B, 1)], 1).view(B, B, 2 * D)
learn(nn.Linear(2 * D, 1)(pairs).squeeze(-1).softmax(1) @ h)
=== a ranking | inconclusive | ranking
scores = head(sequences[:, 0])[:, 0].log_softmax(0)
F.kl_div(scores, torch.rand(B).softmax(0), reduction="sum").backward()
=== a statistic by hand | inconclusive | statistics
h = project(sequences[:, 0])
learn(h - h.mean(0))
=== a part in NumPy | passed
class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, h: torch.from_numpy(h.detach().numpy() * 2))
    backward = staticmethod(lambda ctx, grad: 2 * grad)
learn(Double.apply(project(sequences[:, 0])))
=== no batch | not applicable
head(torch.randn(D)).square().sum().backward()
"""


@pytest.mark.parametrize(("body", "expected"), programs(MIXED))
def test_mixed(body, expected):
    assert_explained(checked(body, SETUP), "batch-mixing", advice=expected[0])


@pytest.mark.parametrize(("body", "expected"), programs(CORRECT))
def test_not_mixed_by_mistake(body, expected):
    assert_row(checked(body, SETUP), "sample mixing", *expected)
