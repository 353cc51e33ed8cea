"""Backwards that are wrong, that are right, and that differ on purpose."""

import pytest
from experiments.checking import assert_row, checked
from programs import PRELUDE, assert_explained, programs

SETUP = (
    PRELUDE
    + """\
a, b = torch.randn(16, 16, requires_grad=True), torch.randn(16, 16, requires_grad=True)
def function(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, first, second=None):
            ctx.save_for_backward(first, second)
            return forward(first) if second is None else forward(first, second)
        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *(saved for saved in ctx.saved_tensors if saved is not None))  # cause
    return Custom.apply
def learn(output):
    output.float().sin().sum().backward()
"""
)

WRONG = """
=== a factor | `first` is 0.5 times
learn(function(lambda u: u * u, lambda g, u: g * u)(a))
=== a sign | `second` has the wrong sign
learn(function(lambda u, v: u.exp() - v, lambda g, u, v: (g * u.exp(), g))(a, b))
=== swapped | `first` is returned in the place of `second`
learn(function(lambda u, v: u * v, lambda g, u, v: (g * u, g * v))(a, b))
=== transposed | `second` is transposed
learn(function(lambda u, v: u @ v, lambda g, u, v: (g @ v.T, g.T @ u))(a, b))
=== a surrogate without the incoming gradient | ignores the incoming gradient
learn(function(lambda u: (u > 0).float(), lambda g, u: u.sigmoid())(a))
=== the derivative taken at the gradient | not linear
learn(function(torch.tanh, lambda g, u: g * (1 - g.tanh() ** 2))(a))
=== a missing term | a term is missing
learn(function(lambda u: u.softmax(-1), lambda g, u: g * u.softmax(-1))(a))
=== a missing slope | a term is missing
learn(function(lambda u: F.leaky_relu(u, 0.1), lambda g, u: g * (u > 0))(a))
=== a weight that still is one | a term is missing
learn(function(lambda u, v: u.tanh() * v, lambda g, u, v: (g * (1 - u.tanh() ** 2), (g * u.tanh()).sum(0)))(
    a, nn.Parameter(torch.ones(16))))
=== a loss that forgets its mean | 256 times
learn(function(lambda u: u.square().mean(), lambda g, u: 2 * g * u)(a))
=== in bfloat16 | 0.5 times
learn(function(lambda u: u * u, lambda g, u: g * u)(a.bfloat16()))
=== rounding to bfloat16 inside | wrong sign
learn(function(lambda u: u.bfloat16().tanh().float(), lambda g, u: g * (u.tanh() ** 2 - 1))(a))
=== the second derivative | differentiated again
output = function(torch.sin, lambda g, u: g * u.detach().cos())(a)
learn(torch.autograd.grad(output.square().sum(), a, create_graph=True)[0])
"""

NOT_WRONG = """
=== inputs on the kink | passed
learn(function(torch.abs, lambda g, u: g * (2 * (u >= 0) - 1))(a.relu()))
=== near the edge of the domain | passed
learn(function(torch.log, lambda g, u: g / u)(a.mul(9).softmax(-1)))
=== a symmetric matrix | passed
learn(function(lambda u: torch.linalg.eigvalsh(u).square().sum(), lambda g, u: 2 * g * u)(a + a.T))
=== complex | passed
learn(function(torch.exp, lambda g, u: g * u.exp().conj())(torch.complex(a, b)).abs())
=== a written input, and an output that is not differentiated | passed
class Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u):
        mean = u.mean()
        ctx.mark_dirty(u)
        return u.sub_(mean), mean
    @staticmethod
    def backward(ctx, grad, _):
        return grad - grad.mean()
learn(Centre.apply(a * 1)[0])
=== a mask from NumPy | passed
class Drop(torch.autograd.Function):
    @staticmethod
    def forward(u, rate):
        return u * torch.from_numpy(np.random.rand(*u.shape) > rate)
    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.kept = output != 0
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.kept, None
learn(Drop.apply(a, 0.5))
=== reversal | not applicable | identity
learn(function(lambda u: u.view_as(u), lambda g, u: -0.3 * g)(a))
=== a spike | not applicable | surrogate
learn(function(lambda u: (u > 0.5).float(), lambda g, u: g / (1 + u * u))(a))
=== a scaled sign | not applicable | surrogate
learn(function(lambda u: u.sign() * u.abs().mean(1, True), lambda g, u: g * (u.abs() < 1))(a))
=== a learned step | not applicable | surrogate
backward = lambda g, u, s: (g, (g * ((u / s).round() - u / s)).sum())
learn(function(lambda u, s: (u / s).round() * s, backward)(a, torch.tensor(0.01, requires_grad=True)))
=== straight through a clamp | not applicable | straight through
learn(function(lambda u: u.clamp(-1, 1), lambda g, u: g)(a))
=== clipping | not applicable | clips
learn(function(torch.exp, lambda g, u: (g * u.exp()).clamp(-1, 1))(a))
=== an approximation | inconclusive | approximation
learn(function(F.gelu, lambda g, u: 1.003 * torch.ops.aten.gelu_backward(g, u))(a))
=== a stop on purpose | inconclusive | None
learn(function(lambda u, v: u * v, lambda g, u, v: (g * v, None))(a, b))
=== noise that cannot be repeated | inconclusive | another result
generator = np.random.default_rng()
learn(function(lambda u: u * generator.random(), lambda g, u: g)(a))
=== one of torch's own | not applicable | no gradient passed
learn(checkpoint(torch.tanh, a, use_reentrant=True))
"""


@pytest.mark.parametrize(("body", "expected"), programs(WRONG))
def test_wrong(body, expected):
    assert expected[0] in assert_explained(checked(body, SETUP), "custom-function", "Custom").title


@pytest.mark.parametrize(("body", "expected"), programs(NOT_WRONG))
def test_not_wrong(body, expected):
    assert_row(checked(body, SETUP), "custom backward", *expected)


def test_a_right_second_derivative_passes():
    body = """
        output = function(torch.sin, lambda g, u: g * u.cos())(a)
        learn(torch.autograd.grad(output.sum(), a, create_graph=True)[0])
    """
    assert_row(checked(body, SETUP), "second derivatives", "passed")


def test_a_deep_model_costs_no_more_tests_than_a_shallow_one():
    body = """
        apply, h = function(torch.tanh, lambda g, u: g * (1 - u.tanh() ** 2)), a
        for _ in range(50):
            h = apply(h)
        learn(h)
    """
    assert len(checked(body, SETUP).record.experiments.functions) == 1
