"""A write through `.data` harms a saved tensor only where the two overlap."""

import itertools

import pytest
import torch
from programs import assert_explained, assert_quiet, run

from gradscope.capture.torchapi.regions import are_apart, region_of

PROGRAM = """
weight, table = nn.Parameter(torch.ones(())), torch.randn(4, 4)
for step in range(2):
    loss = (weight * table[{saved}]).sum()
    {write}  # cause
    loss.backward()
"""


@pytest.mark.parametrize(
    ("saved", "write"),
    [
        (":2", "table.data[2] = 1"),
        (":, :2", "table.data[..., 2] = 1"),
        (":, 2:", "table.data[:, :2].mul_(2)"),
        ("0", "table[1].data.mul_(2)"),
    ],
)
def test_a_write_to_other_elements_is_harmless(saved, write):
    assert_quiet(run(PROGRAM.format(saved=saved, write=write)))


@pytest.mark.parametrize(
    ("saved", "write"),
    [
        (":2", "table.data[1] = 1"),
        (":, :2", "table.data[3] = 1"),
        (":, :2", "table.data[[0, 1]] = 1"),
        (":, 2:", "table.data[:, :3].mul_(2)"),
        (":2", "table.data.mul_(2)"),
    ],
)
def test_a_write_to_saved_elements_is_an_error(saved, write):
    assert_explained(run(PROGRAM.format(saved=saved, write=write)), "modified-inplace")


def test_regions_are_apart_only_if_they_share_no_element():
    numbers = torch.arange(24).view(2, 3, 4)
    parts = [0, slice(None), slice(1, None), slice(None, None, 2)]
    views = [
        base[index] for base in (numbers, numbers.permute(2, 0, 1)) for index in itertools.product(parts, repeat=3)
    ]
    described = [(region_of(view), set(view.flatten().tolist())) for view in views]
    apart = [(one, other) for one, other in itertools.combinations(described, 2) if are_apart(one[0], other[0])]
    assert apart
    assert all(one[1].isdisjoint(other[1]) for one, other in apart)
