"""The facts about torch that gradscope relies on."""

import importlib
import threading
import weakref

import pytest
import torch
import torch.fx.traceback
from torch.overrides import TorchFunctionMode

from gradscope.capture.torchapi import internals, readback
from gradscope.capture.torchapi.guard import suspended


@pytest.fixture
def leaf():
    return torch.ones(2, 3, requires_grad=True)


class Counting(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


def test_anomaly_mode_keeps_the_stamp_and_the_parent(leaf, monkeypatch):
    class Stamp(list):
        pass

    monkeypatch.setattr(torch.fx.traceback, "format_stack", Stamp)
    with torch.autograd.set_detect_anomaly(True):
        out = leaf.sin().sum()
        (slope,) = torch.autograd.grad(out, leaf, create_graph=True)
    assert internals.PARENT_KEY in slope.grad_fn.metadata
    stamp = weakref.ref(out.grad_fn.metadata[internals.STAMP_KEY])
    del out, slope
    assert stamp() is None


def test_one_seam_sees_every_backward(leaf, monkeypatch):
    calls, original = [], getattr(torch.autograd, internals.ENGINE_SEAM)

    def seam(*args, **kwargs):
        calls.append(kwargs["accumulate_grad"])
        return original(*args, **kwargs)

    monkeypatch.setattr(torch.autograd, internals.ENGINE_SEAM, seam)
    leaf.sum().backward()
    torch.autograd.grad(leaf.sum(), leaf)
    assert calls == [True, False]


def test_the_names_that_are_patched_exist():
    assert hasattr(importlib.import_module(internals.EVAL_FRAME_MODULE), internals.EVAL_FRAME_SWITCH)
    assert hasattr(importlib.import_module(internals.OUTPUT_GRAPH_MODULE).OutputGraph, internals.BACKEND_CALL)
    assert hasattr(internals.autograd_bindings, internals.SAVED_HOOKS_PUSH)
    assert hasattr(torch.distributed.distributed_c10d, internals.GROUP_REGISTRATION)
    assert hasattr(threading.Thread, internals.THREAD_START)
    assert internals.MODULE_DISPATCH.co_name in internals.MODULE_CALL.co_names
    assert internals.MODULE_CALL is torch.nn.Module.__call__.__code__


def test_modes_see_the_grad_switch_and_can_be_bypassed(leaf):
    with Counting() as mode:
        with torch.no_grad():
            pass
        with suspended():
            leaf.sum()
        assert internals.function_modes() == [mode]
        internals.set_function_modes([])
        leaf.sum()
        internals.set_function_modes([mode])
    assert set(mode.names) == {internals.GRAD_MODE_SWITCH}
    with torch.device("cpu"):
        assert internals.is_device_mode(internals.function_modes()[0])


def test_saved_tensors_are_read_until_they_are_freed(leaf):
    out = leaf.exp()
    ((slot, saved),) = internals.saved_tensors(out.grad_fn, hooks_used=False)
    assert (slot, internals.storage_of(saved)) == ("result", internals.storage_of(out))
    assert internals.refused_slots(out.grad_fn, hooks_used=False) == []
    out.sum().backward()
    assert internals.saved_tensors(out.grad_fn, hooks_used=False) == []
    assert internals.refused_slots(out.grad_fn, hooks_used=False) == ["result"]


def test_hooked_slots_are_not_read(leaf):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda _: pytest.fail("unpacked")):
        out = leaf.sin()
    assert internals.saved_tensors(out.grad_fn, hooks_used=True) == []
    assert internals.refused_slots(out.grad_fn, hooks_used=True) == []


def test_nodes(leaf):
    before = internals.nodes_made_in_thread()
    out = leaf.pow(3)
    assert internals.nodes_made_in_thread() == before + 1
    assert internals.output_shapes(out.grad_fn) == [(2, 3)]
    assert internals.saved_number(out.grad_fn, "exponent") == 3
    assert type(out.grad_fn.next_functions[0][0]) is internals.AccumulateGrad
    seen = []
    out.register_hook(lambda _: seen.append(internals.running_node().name()))
    out.sum().backward()
    assert seen == ["PowBackward0"]


def test_custom_functions(leaf):
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, tensor: tensor.clone())

    assert internals.custom_function(Same.apply(leaf).grad_fn) is Same
    assert internals.custom_function(leaf.sum().grad_fn) is None


def test_views_versions_and_memory(leaf):
    base = leaf * 2
    view = base[0]
    base.data.add_(1)
    assert internals.version_of(view) == 0
    base.add_(1)
    assert internals.version_of(view) == 1
    assert internals.base_of(view) is base
    assert internals.grad_fn_of(view) is base.grad_fn
    assert internals.storage_size(view) == 24
    assert internals.revive(weakref.ref(base)()) is base


def test_a_fused_step_leaves_the_version_alone_or_torch_catches_it(leaf):
    loss = leaf.square().sum()
    loss.backward(retain_graph=True)
    torch.optim.Adam([leaf], fused=True).step()
    assert bool(internals.refused_slots(loss.grad_fn.next_functions[0][0], False)) == bool(internals.version_of(leaf))


def test_values_are_read_only_where_there_are_some(leaf):
    assert readback.norms([torch.ones(4), torch.ones(9, dtype=torch.float64), torch.zeros(1)]) == [2, 3, 0]
    assert not readback.readable(leaf).requires_grad
    assert readback.readable(torch.ones(2).to_sparse()).tolist() == [1, 1]
    assert readback.readable(torch.ones(2, device="meta")) is None
    seen = []
    torch.func.vmap(lambda row: seen.append((internals.is_transformed(), readback.readable(row))) or row)(leaf)
    assert seen == [(True, None)]
    assert not (internals.is_transformed() or internals.is_compiling() or internals.is_jit_tracing())


def test_members():
    assert {"weight", "running_mean"} <= set(internals.members(torch.nn.BatchNorm1d(2)))
