"""The table of operations, with torch as the oracle."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from gradscope import ops
from gradscope.ops import Trait

SPELLINGS = {
    "view": "x.view(4)", "reshape": "x.reshape(4)", "getitem": "x[:1]", "split": "x.split([1, 1])[0]",
    "narrow": "x.narrow(0, 0, 1)", "as_strided": "x.as_strided([2], [1])", "unflatten": "x.unflatten(0, (1, 2))",
    "unsqueeze": "x.unsqueeze(0)", "transpose": "x.transpose(0, 1)", "swapaxes": "x.swapaxes(0, 1)",
    "movedim": "x.movedim(0, 1)", "permute": "x.permute(1, 0)", "select": "x.select(0, 0)", "unbind": "x.unbind()[0]",
    "expand": "x.expand(3, 2, 2)", "unfold": "x.unfold(0, 1, 1)", "cat": "torch.cat([x, x])",
    "stack": "torch.stack([x, x])", "data": "x.data", "Variable": "torch.autograd.Variable(x)",
    "softmax": "x.softmax(0)", "log_softmax": "x.log_softmax(0)", "normal": "torch.normal(x, x)",
    "poisson": "torch.poisson(x)", "shape": "x.shape", "ndim": "x.ndim", "dtype": "x.dtype", "device": "x.device",
    "where": "x.where(keep, 0)", "masked_fill": "x.masked_fill(~keep, 0)", "masked_select": "x.masked_select(keep)",
    "index": "x[keep]", "index_put": "x.index_put((~keep,), torch.tensor(0.0))", "pow": "x.pow(0.5)",
    "div": "x.div(x)", "std": "x[0, :1].std()", "var": "x[0, :1].var()",
    "inverse": "(torch.eye(2) * 1e-39).inverse()",
    **{name: f"x.{name}(x)" for name in ("view_as", "reshape_as", "expand_as", "add", "sub", "to", "type_as")},
}  # fmt: skip


def having(trait, but=()):
    return [op.name for op in ops.TABLE if op.has(trait) and op.name not in but]


def run(name, x):
    keep = torch.tensor([[False, True], [True, True]])
    return eval(SPELLINGS.get(name, f"x.{name}()"), {"torch": torch, "x": x, "keep": keep})


def sample(dtype=torch.float32):
    return torch.tensor([[0.2, 0.4], [0.6, 0.8]], dtype=dtype, requires_grad=True)


def test_every_name_is_one_of_torch():
    nodes = {ops.node_stem(name) for name in dir(torch._C._functions)}
    for op in ops.TABLE:
        assert set(op.nodes) <= nodes, op.name
        for name in {op.name, *op.calls} - {"rename_", "has_names"}:  # newer versions have no named tensors
            homes = Tensor, torch, F, torch.autograd, torch.ops.aten
            assert any(hasattr(home, form) for home in homes for form in (name, f"{name}_", f"__{name}__")), name
    names = [name for op in ops.TABLE for name in (op.name, *op.calls)]
    assert len(names) == len(set(names))


def test_every_singular_masking_or_flat_operation_is_found_by_its_node():
    found = {ops.of_node(name).name for name in dir(torch._C._functions)}
    assert set(having(Trait.SINGULAR | Trait.MASKS | Trait.FLAT)) <= found


def test_what_shares_memory():
    dtypes = {"double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
    for name in having(ops.SHARES_MEMORY | Trait.REARRANGES, but=("cuda", "numpy")):
        x, op = sample(dtypes.get(name, torch.float32)), ops.of_call(name)
        result = run(name, x)
        assert (result.untyped_storage().data_ptr() == x.data_ptr()) == op.has(ops.SHARES_MEMORY), name
        assert result.requires_grad != op.has(Trait.DETACHES), name
        if op.has(Trait.VIEW):
            assert ops.of_node(result.grad_fn.name()).has(Trait.VIEW), name


def test_what_is_saved():
    for name in having(Trait.SAVES_RESULT | Trait.SAVES_NOTHING):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor, into=saved: into.append(tensor), lambda _: None):
            result = run(name, sample())
        wanted = [result.data_ptr()] if ops.of_call(name).has(Trait.SAVES_RESULT) else []
        assert [tensor.data_ptr() for tensor in saved] == wanted, name


def test_the_form_needs_no_values():
    for name in having(Trait.READS_FORM):
        assert not isinstance(run(name, torch.empty(2, 2, device="meta")), Tensor), name


def test_flat_operations_pass_on_zeros():
    results = [(x, run(name, x)) for name in having(Trait.FLAT) for x in [sample()]]
    results += [(x, x.div(by, rounding_mode="floor")) for by in (2, torch.ones(2)) for x in [sample()]]
    for x, result in results:
        assert ops.of_node(result.grad_fn.name()).has(Trait.FLAT)
        assert not torch.autograd.grad(result.sum(), x)[0].any()


def test_masks_hide_a_nan():
    for name in having(Trait.MASKS):
        result = run(name, sample() * torch.tensor([[math.nan, 1], [1, 1]]))
        assert result.isfinite().all(), name
        assert ops.of_node(result.grad_fn.name()).has(Trait.MASKS), name


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_finite_inputs_can_give_a_nonfinite_result():
    for name in having(Trait.NONFINITE_RESULT):
        assert not run(name, torch.tensor([[0.0, -2.0], [2.0, 1e3]])).isfinite().all(), name


def test_writes_agree_with_the_schemas():
    checked = 0
    for name in dir(Tensor):
        packet = getattr(torch.ops.aten, name, None) if not name.startswith("_") else None
        if isinstance(packet, torch._ops.OpOverloadPacket) and name != "retain_grad":
            firsts = [getattr(packet, overload)._schema.arguments[:1] for overload in packet.overloads()]
            writes = any(first.alias_info and first.alias_info.is_write for found in firsts for first in found)
            if ops.writes_in_place(name) or name.endswith("_"):
                assert writes, name
                checked += 1
    assert checked > 100
    assert all(map(ops.writes_in_place, ("__setitem__", "__imul__", "iadd")))
    assert not any(map(ops.writes_in_place, ("requires_grad_", "detach_", "__mul__", "__invert__", "add")))
