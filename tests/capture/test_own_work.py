"""gradscope's own use of torch: hidden by one guard, read through one gate, and no danger when it fails."""

import ast
import gc
import os
from pathlib import Path
from types import FunctionType

import pytest
import torch
from programs import run

import gradscope.capture
from gradscope.capture.collectors.series import Series
from gradscope.capture.hooks.compiler import _own_code
from gradscope.capture.torchapi import readback

TRAINING = """
model = mlp(); optimizer = sgd(model)
for step in range(3):
    optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()
"""


def test_nothing_under_the_guard_is_recorded():
    plain = run(TRAINING).record
    guarded = run(
        f"""from gradscope.capture.torchapi.guard import suspended{TRAINING}
    with suspended():
        other = mlp()
        for _ in range(3): torch.autograd.grad(model(x).sum(), list(model.parameters()))
        other(torch.autograd.Variable(x)).sum().backward(); sgd(other).step()
"""
    ).record
    for table in ("calls", "parameters", "optimizers", "cuts", "timeline"):
        assert len(getattr(guarded, table)) == len(getattr(plain, table)), table
    assert (guarded.nodes, guarded.iterations) == (plain.nodes, plain.iterations)


def test_only_the_gate_reads_values():
    readers = set()
    for path in Path(gradscope.capture.__file__).parent.rglob("*.py"):
        attributes = {node.attr for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Attribute)}
        if attributes & {"item", "tolist", "numpy", "cpu"}:
            readers.add(path.name)
    assert readers == {"readback.py", "transfers.py"}


def test_off_the_cpu_one_transfer_serves_each_dtype():
    transfers = []

    class Remote(torch.Tensor):
        is_cpu = False

        def tolist(self):
            transfers.append(self.dtype)
            return super().tolist()

    tensors = [torch.tensor(value).as_subclass(Remote) for value in (1.5, [2.0, 3.0], 4, 5.5, [6, 7])]
    assert readback.read(tensors) == [1.5, [2.0, 3.0], 4, 5.5, [6, 7]]
    assert transfers == [torch.float32, torch.int64]


def test_a_sum_that_overflows_is_not_taken_for_inf():
    large = torch.full((4,), 60_000.0, dtype=torch.float16)
    assert readback.are_finite([large, large * 2, None]) == [True, False, True]


@pytest.mark.parametrize("debug", ["", "1"])
def test_an_error_in_one_collector_costs_only_its_facts(monkeypatch, capfd, debug):
    monkeypatch.setenv("GRADSCOPE_DEBUG", debug)
    monkeypatch.setattr(Series, "before_backward", lambda *_: 1 / 0)
    result = run(TRAINING, faults=1)
    assert not result.alarms
    assert all(parameter.moved for parameter in result.record.parameters)
    assert ("Traceback" in capfd.readouterr().err) == bool(debug)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="one interpreter for each name would be slow")
def test_a_missing_private_name_costs_only_what_depends_on_it(project):
    project.write(
        "remove.py",
        """
        import ast, functools, os, sys, traceback
        import torch, torch._dynamo
        import gradscope

        source = open(os.path.join(os.path.dirname(gradscope.__file__), "capture/torchapi/internals.py")).read()
        calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
        prefixes = {"_private": "", "_mode_stack_function": "_C."}
        paths = [
            prefixes[call.func.id] + call.args[0].value.removesuffix(".__code__")
            for call in calls
            if getattr(call.func, "id", "") in prefixes and isinstance(call.args[0], ast.Constant)
        ]

        def train_without(path):
            *owners, name = path.split(".")
            owner = functools.reduce(getattr, owners, torch)
            owner = owner if name in vars(owner) else None  # inherited from a class written in C
            if owner is None:
                return
            original = vars(owner)[name]
            delattr(owner, name)
            from gradscope.capture.torchapi import internals
            setattr(owner, name, original)  # torch itself would go on under another name
            with gradscope.watch() as run:
                model = torch.nn.Linear(2, 1)
                optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
                for _ in range(6):
                    optimizer.zero_grad()
                    model(torch.ones(2)).square().sum().backward()
                    optimizer.step()
            assert run.nodes and not [finding for finding in run.findings if finding.severity != "note"], run
            assert name in str(run) and "gradscope itself failed" not in str(run), run

        gradscope.watch
        for path in paths:
            if not os.fork():
                try:
                    train_without(path)
                except BaseException:
                    print(path, traceback.format_exc(), flush=True)
                os._exit(0)
            os.wait()
        print(len(paths) > 15)
        """,
    )
    result = project.python("remove.py")
    assert result.stdout == "True\n", result.stdout + result.stderr


def test_dynamo_is_told_to_skip_every_function_of_capture():
    skipped, folder = set(map(id, _own_code())), str(Path(gradscope.capture.__file__).parent)
    codes = [found.__code__ for found in gc.get_objects() if type(found) is FunctionType]
    own = [code for code in codes if code.co_filename.startswith(folder) and code.co_name != "<lambda>"]
    assert [code for code in own if id(code) not in skipped] == []
