"""On CUDA, backward runs on threads of torch's own."""

import pytest
import torch
from programs import PRELUDE, assert_explained, assert_quiet, run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
ON_GPU = PRELUDE + "x, y, model = x.cuda(), y.cuda(), mlp().cuda()\nopt = sgd(model)\n"


def test_training_is_quiet_and_unchanged():
    body = """
        for _ in range(6):
            loss = checkpoint(model, x, use_reentrant=False).square().add(1).sqrt().sum()
            opt.zero_grad(); loss.backward(); opt.step()
        print(model[0].weight.tolist())
    """
    result = run(body, prelude=ON_GPU)
    assert_quiet(result)
    assert result.output == run(body, traced=False, prelude=ON_GPU).output


def test_the_failing_node_is_found():
    assert_explained(run("h = model(x).exp()\nh += 1  # cause\nh.sum().backward()", prelude=ON_GPU), "modified-inplace")


def test_a_late_nan_is_placed():
    body = """
        for step in range(8):
            root = (model(x).square() * (step != 5)).sqrt()  # cause
            opt.zero_grad(); root.sum().backward(); opt.step()
    """
    assert_explained(run(body, prelude=ON_GPU), "nonfinite")
