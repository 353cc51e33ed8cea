"""Each kind of error is provoked, so that a change in torch's wording shows here."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradscope.capture.torchapi import gloo
from gradscope.torch_errors import FailureKind, classify, detail


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient


PROGRAMS = [
    ("OUT_OF_MEMORY", "torch.empty(2**55)", ""),
    ("GRAPH_FREED", "y = x.exp().sum(); y.backward(); y.backward()", ""),
    ("SAVED_TENSOR_MODIFIED", "x.exp().add_(1).add_(1).sum().backward()", "2"),
    ("NAN_IN_BACKWARD", "with torch.autograd.detect_anomaly(): (-x).sqrt().sum().backward()", ""),
    ("INFERENCE_TENSOR", "x * torch.inference_mode()(torch.ones)(2)", ""),
    ("INFERENCE_TENSOR", "torch.inference_mode()(torch.ones)(2).add_(1)", ""),
    ("INFERENCE_TENSOR", "torch.inference_mode()(torch.ones)(2).requires_grad_()", ""),
    ("OUT_ARGUMENT", "torch.exp(x, out=torch.ones(2))", ""),
    ("LEAF_WRITTEN", "x += 1", ""),
    ("LEAF_WRITTEN", "x[0] = 1", ""),
    ("RESIZED", "(x * 2).resize_(4)", ""),
    ("NO_GRAD_VIEW_WRITTEN", "torch.no_grad()((x * 2).view)(2).mul_(x)", ""),
    ("FUNCTION_VIEW_WRITTEN", "Identity.apply(x * 2).add_(1)", ""),
    ("MULTIPLE_VIEWS_WRITTEN", "(x * 2).chunk(2)[0].add_(1)", "Split"),
    ("MULTIPLE_VIEWS_WRITTEN", "y = x * 2; a, b = y.unbind(); y.add_(1); a * 2", "Unbind"),
    ("REENTRANT_WITH_INPUTS", "torch.autograd.grad(checkpoint(torch.sum, x, use_reentrant=True), x)", ""),
    (
        "RECOMPUTED_DIFFERENTLY",
        "n = [1, 2]; checkpoint(lambda x: x[: n.pop()].exp().sum(), x, use_reentrant=False).backward()",
        "",
    ),
    ("DOES_NOT_REQUIRE_GRAD", "x.detach().sum().backward()", ""),
    ("DOES_NOT_REQUIRE_GRAD", "torch.autograd.grad(x.sum(), x.detach())", ""),
    ("DOES_NOT_REQUIRE_GRAD", "x.detach().register_hook(print)", ""),
    ("DOES_NOT_REQUIRE_GRAD", "x.detach().retain_grad()", ""),
    (
        "ONCE_DIFFERENTIABLE",
        "torch.autograd.grad(Identity.apply(x).exp().sum(), x, create_graph=True)[0].sum().backward()",
        "",
    ),
    (
        "NO_SECOND_DERIVATIVE",
        "bag = nn.functional.embedding_bag(torch.zeros(1, 1).long(), x[None]).square().sum()\n"
        "torch.autograd.grad(bag, x, create_graph=True)[0].sum().backward()",
        "_embedding_bag",
    ),
    ("NO_DERIVATIVE", "torch.igamma(x, x).sum().backward()", ""),
    ("GRADIENT_SHAPE", "old = x.exp(); x.data = torch.ones(3); x.exp().sum().backward()", ""),
    ("HOOK_RESULT", "x.register_hook(lambda g: g.sum()); x.sum().backward()", "<lambda>"),
    ("NONE_USED", "x.grad.norm()", ""),
    ("ABOUT_AUTOGRAD", "(x * 2).requires_grad = False", ""),
    ("OTHER", "x + torch.ones(3)", ""),
]
DISTRIBUTED = {
    "DDP_UNFINISHED": "for _ in range(2): model(lambda net: net[0](x)).sum().backward()",
    "DDP_READY_TWICE": "model(lambda net: net[0](checkpoint(net[0], x, use_reentrant=True))).sum().backward()",
}


def message_of(program, **names):
    with pytest.raises((RuntimeError, AttributeError)) as caught:
        exec(program, {**globals(), "checkpoint": checkpoint, "x": torch.ones(2, requires_grad=True), **names})
    return str(caught.value)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "program", "picked"), PROGRAMS)
def test_kind(kind, program, picked):
    message = message_of(program)
    assert (classify(message).name, detail(message)) == (kind, picked)


class Runner(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    def forward(self, function):
        return function(self.net)


@pytest.mark.parametrize("kind", DISTRIBUTED)
def test_distributed_kind(kind):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(Runner())
        gloo.protect_existing_groups()  # plain torch can deadlock too as a group ends
        gloo.protect_wrapper(model)
        assert classify(message_of(DISTRIBUTED[kind], model=model)).name == kind
    finally:
        torch.distributed.destroy_process_group()


def test_every_kind_is_provoked():
    assert {kind for kind, _, _ in PROGRAMS} | set(DISTRIBUTED) == set(FailureKind.__members__)
