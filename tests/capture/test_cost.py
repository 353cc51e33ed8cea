"""The work that tracing adds, counted in Python calls and in searches. A timed test would depend on the machine."""

import sys
from collections import Counter

import pytest
import torch
from programs import run
from torch import nn
from torch.nn import functional

from gradscope.capture.options import TraceOptions
from gradscope.capture.stacks.variables import Variables
from gradscope.capture.tracer import Tracer
from gradscope.process.tracebacks import is_own

OPERATIONS = {  # with the most calls of gradscope's own functions for each
    "two tensors": (lambda state, weight, constant: state * weight, 5),
    "a number": (lambda state, weight, constant: state + 1, 5),
    "a keyword": (lambda state, weight, constant: state.softmax(dim=-1), 5),
    "None": (lambda state, weight, constant: functional.linear(state, weight, None), 7),
    "a tuple": (lambda state, weight, constant: state.permute((1, 0)), 5),
    "a function of torch.nn.functional": (lambda state, weight, constant: functional.relu(state), 7),
    "a tensor without grad": (lambda state, weight, constant: state + constant, 7),
}


def own_calls_in_a_late_step(operation, length, sample=False):
    weight, constant = nn.Parameter(torch.eye(2)), torch.zeros(2, 2)
    optimizer = torch.optim.SGD([weight], lr=1e-3)
    calls = Counter()

    def count(frame, event, _):
        # Before Python 3.12, `running_debugger` is a built-in function.
        if event == "call" and is_own(frame.f_code) and frame.f_code.co_name != "running_debugger":
            calls[frame.f_code.co_name] += 1

    last = 27 if sample else 11
    tracer = Tracer(TraceOptions(sample=sample))
    tracer.attach()
    try:
        for iteration in range(1, last + 1):
            sys.setprofile(count if iteration == last else None)
            optimizer.zero_grad()
            state = weight
            for _ in range(length):
                state = operation(state, weight, constant)
            state.square().mean().backward()
            optimizer.step()
    finally:
        sys.setprofile(None)
        tracer.detach()
    return calls


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_takes_the_short_path(name):
    operation, most_calls = OPERATIONS[name]
    added = own_calls_in_a_late_step(operation, 20) - own_calls_in_a_late_step(operation, 10)
    assert "_observe" not in added
    assert 0 < added.total() <= 10 * most_calls, added


def test_a_step_has_a_budget_of_calls():
    calls = own_calls_in_a_late_step(OPERATIONS["two tensors"][0], 1)
    assert calls.total() <= 225, calls


def test_a_quiet_step_has_a_budget_of_calls_whatever_its_length():
    short, long = (own_calls_in_a_late_step(OPERATIONS["two tensors"][0], length, sample=True) for length in (1, 20))
    assert short == long
    assert 0 < short.total() <= 58, short


def test_many_optimizers_do_not_each_start_a_search(monkeypatch):
    searches = []
    search = Variables.reachable
    monkeypatch.setattr(Variables, "reachable", lambda *args, **kwargs: searches.append(1) or search(*args, **kwargs))
    record = run("""
        codes = [nn.Parameter(torch.zeros(4)) for _ in range(150)]
        optimizers = [torch.optim.SGD([code], lr=0.1) for code in codes]
        for code, optimizer in zip(codes, optimizers):
            optimizer.zero_grad(); (code + x).square().sum().backward(); optimizer.step()
    """).record
    assert len(record.optimizers) == 150
    assert record.optimizers[0].name == "optimizer"
    assert len(searches) < 100


def test_the_later_of_many_optimizers_are_measured_from_their_second_step():
    record = run("""
        codes = [nn.Parameter(torch.zeros(4)) for _ in range(70)]
        optimizers = [torch.optim.SGD([code], lr=0.1) for code in codes]
        for epoch in range(2):
            for code, optimizer in zip(codes, optimizers):
                optimizer.zero_grad(); (code + 1).square().sum().backward(); optimizer.step()
                optimizer.param_groups[0]["lr"] = 0.0
    """).record
    assert [effect.step for effect in record.step_effects if effect.optimizer == 0] == [1, 2]
    (effect,) = [effect for effect in record.step_effects if effect.optimizer == 69]
    (changes,) = effect.changes.values()
    assert (effect.step, changes.by_step, changes.since_start) == (2, 0, 4)
    assert all(parameter.moved for parameter in record.parameters if parameter.optimizers)


@pytest.mark.parametrize(("code", "blocked"), [("codes[step]", []), ("codes[0]", ["RoundBackward0"])])
def test_a_zero_gradient_has_every_node_watched_only_if_its_leaf_is_used_again(code, blocked):
    record = run(f"""
        weight, codes = nn.Parameter(torch.ones(2)), [nn.Parameter(torch.ones(2)) for _ in range(8)]
        for step in range(8):
            loss = weight.sum() + ({code}.round().sum() if step > 3 else 0)
            loss.backward()
    """).record
    assert [blockage.op for blockage in record.blockages] == blocked


@pytest.mark.parametrize(("change", "iterations"), [("pass", [1, 8]), ("scale = 1e-6", [1, 8, 32])])
def test_a_large_graph_is_measured_less_often_while_its_gradients_keep_their_size(change, iterations):
    record = run(f"""
        weight, scale = nn.Parameter(torch.ones(2)), 1.0
        for step in range(40):
            state = weight
            for _ in range(210):
                state = state + 1
            weight.grad = None
            (state.sum() * scale).backward()
            if step == 20:
                {change}
    """).record
    assert [flow.backward.iteration for flow in record.flows] == iterations
