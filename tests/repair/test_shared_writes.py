"""A write in place that other code relies on must still reach its tensor after the patch."""

import textwrap

import pytest

from .bench import repair


def program(setup: str, *lines: str) -> str:
    body = "".join(f"    {line}\n" for line in (*lines, "opt.zero_grad()", "loss.backward()", "opt.step()"))
    head = "net = nn.Linear(2, 2)\nopt = torch.optim.SGD(net.parameters(), 0.1)\nstate = torch.ones(2)\n"
    return f"{head}{textwrap.dedent(setup)}\nfor x in torch.randn(4, 2):\n{body}"


def added(outcome) -> list[str]:
    return [line[1:] for line in outcome.changes if line[0] == "+"]


WRITES = [
    "state *= 0.5",
    "state.mul_(0.5)",
    "state[0] = state[1] / 2",
    "torch.mul(state, 0.5, out=state)",
    "state = state.mul_(0.5)",
    "state = nn.functional.hardtanh(state, 0, 0.5, inplace=True)",
    "state = limit(state)",
]


@pytest.mark.parametrize("write", WRITES)
def test_caller_still_sees_a_write_to_its_argument(tmp_path, write):
    setup = f"""
        limit = nn.Hardtanh(0, 0.5, inplace=True)
        def step(x, state):
            y = net(x) * state
            {write}
            return y + state
    """
    outcome = repair(tmp_path, program(setup, "loss = step(x, state).sum()"))
    assert added(outcome) == ["y = net(x) * state.clone()"], outcome.messages
    assert not any("rejected" in line for line in outcome.messages)


@pytest.mark.parametrize(
    "holder",
    [
        "other = state",
        "other = state[:1]",
        "other = {'state': state}",
        "other = []\nother.append(state)",
        "net.kept = state",
        "other = state = torch.ones(2)",
        "first = state\nother = [first]",
        "other = [torch.ones(2)]\nstate = other[0]",
    ],
)
def test_second_holder_still_sees_the_write(tmp_path, holder):
    lines = "loss = (net(x) * state).sum()", "state *= 0.5"
    outcome = repair(tmp_path, program(f"other = None\n{holder}", *lines) + "last = other\n")
    assert added(outcome) == ["loss = (net(x) * state.clone()).sum()"], outcome.messages


@pytest.mark.parametrize(
    ("use", "objection"),
    [("loss = loss + box.value.sum()", "the loss of iteration 2"), ("print(box.value)", "the program would print")],
)
def test_holder_that_the_source_hides_is_found_by_running(tmp_path, use, objection):
    setup = """
        class Box:
            def keep(self, value):
                self.value = value
        box = Box()
        box.keep(state)
    """
    outcome = repair(tmp_path, program(setup, "loss = (net(x) * state).sum()", use, "state *= 0.5"))
    assert any(f"other code relies on the write: {objection}" in line for line in outcome.messages), outcome.messages
    assert added(outcome) == ["loss = (net(x) * state.clone()).sum()"]


def test_attribute_that_was_handed_in_keeps_its_write(tmp_path):
    setup = """
        class Trace:
            def __init__(self, memory):
                self.memory = memory
            def __call__(self, y):
                y = y * self.memory
                self.memory *= 0.5
                return y
        trace = Trace(state)
    """
    outcome = repair(tmp_path, program(setup, "loss = trace(net(x)).sum()"))
    assert added(outcome) == ["y = y * self.memory.clone()"], outcome.messages


@pytest.mark.parametrize(
    "lines",
    [
        ("loss = (net(x) * state).sum()", "state *= 0.5"),
        ("own = box.current()", "loss = (net(x) * own).sum()", "own *= 0.5", "print(own)"),
        ("loss = (net(x) * box.value).sum()", "box.value *= 0.5"),
    ],
)
def test_copy_comes_first_where_an_object_may_hold_the_tensor(tmp_path, lines):
    setup = """
        class Box:
            def __init__(self, value):
                self.value = value
            def current(self):
                return self.value
        box = Box(state)
    """
    outcome = repair(tmp_path, program(setup, *lines))
    assert [".clone()).sum()" in line for line in added(outcome)] == [True], outcome.messages
    assert not any("rejected" in line for line in outcome.messages)


def test_module_that_is_also_called_for_its_write_keeps_the_flag(tmp_path):
    outcome = repair(tmp_path, program("act = nn.ReLU(True)", "act(state)", "loss = act(net(x).tanh()).sum()"))
    assert added(outcome) == ["loss = act(net(x).tanh().clone()).sum()"], outcome.messages


def test_saved_tensor_is_cloned_under_another_name(tmp_path):
    setup = """
        def scale(y, factor):
            return y * factor
        def decay(values):
            values *= 0.5
    """
    outcome = repair(tmp_path, program(setup, "loss = scale(net(x), state).sum()", "decay(state)"))
    assert added(outcome) == ["return y * factor.clone()"], outcome.messages


SHIFT = """
    class Shift(nn.Module):
        def forward(self, y):
            y += 1
            return y
"""


@pytest.mark.parametrize(
    "lines",
    [
        ("loss = nn.Sequential(net, nn.Sigmoid(), Shift())(x).sum() + x.sum()",),
        ("y = net(x)", "kept = y", "y = y.exp()", "y += 1", "loss = (y + kept).sum()"),
    ],
)
def test_tensor_that_nobody_else_reads_is_rebound(tmp_path, lines):
    outcome = repair(tmp_path, program(SHIFT, *lines))
    assert added(outcome) == ["y = y + 1"], outcome.messages


def test_argument_is_not_rebound_where_no_run_can_prove_it(tmp_path):
    lines = (
        "x = x * __import__('random').SystemRandom().random()",
        "loss = nn.Sequential(net, nn.Tanh(), Shift())(x).sum()",
    )
    outcome = repair(tmp_path, program(SHIFT, *lines))
    assert any("other code may rely on the write" in line for line in outcome.messages), outcome.messages
    assert "y = y + 1" not in added(outcome)


def test_refused_write_for_the_sake_of_its_base_gets_no_patch(tmp_path):
    setup = """
        def double(part):
            part *= 2
            return part.sum()
    """
    outcome = repair(tmp_path, program(setup, "y = net(x)", "a, b = y.chunk(2)", "loss = double(a) + y.sum()"))
    assert outcome.changes == [], outcome.messages
