"""`watch`, `draw` and `step`."""

import signal
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import gradscope


def carry_state():
    weight = torch.ones(2, requires_grad=True)
    state = torch.ones(2)
    for _ in range(2):
        state = state * weight
        state.sum().backward()


def test_findings_after_the_block_raised_are_those_of_report_json(project):
    with pytest.raises(RuntimeError, match="second time") as raised, gradscope.watch() as run:
        carry_state()
    (finding,) = run.findings
    assert (finding.code, finding.severity, run.iterations) == ("stale-graph", "error", 2)
    assert "state" in finding.names
    assert Path(finding.cause.file).name == "test_library.py"
    assert "error[stale-graph]" in str(run)
    own = str(Path(gradscope.__file__).parent)
    assert not any(frame.filename.startswith(own) for frame in traceback.extract_tb(raised.value.__traceback__))

    run.save(project.out)
    run.save(project.out)
    (entry,) = project.report()["findings"]
    assert asdict(finding).items() <= entry.items()
    assert (project.out / entry["graph"]).exists()
    assert "error[stale-graph]" in project.gradscope("report").stdout


def test_ignore():
    with pytest.raises(RuntimeError), gradscope.watch(ignore=["stale-graph"]) as run:
        carry_state()
    assert run.findings == []
    assert "1 silenced" in str(run)
    with pytest.raises(gradscope.GradscopeError, match="Did you mean stale-graph"):
        gradscope.watch(ignore=["stale"])


def test_everything_is_restored_also_when_nested():
    def state():
        owners = (torch, torch.autograd, torch.autograd.graph, torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
        names = {(owner, name): id(value) for owner in owners for name, value in vars(owner).items()}
        modes = torch.overrides.has_torch_function((torch.ones(1),))
        return names, modes, torch.is_anomaly_enabled(), list(sys.meta_path), signal.getsignal(signal.SIGTERM)

    with gradscope.watch():  # whatever tracing imports is there from now on
        pass
    before = state()
    weight = torch.ones(2, requires_grad=True)
    with gradscope.watch() as outer:
        with gradscope.watch() as inner:
            (weight * 2).sum().backward()
        (weight * 2).sum().backward()
        assert outer.findings == []
    assert state() == before
    assert 0 < inner.nodes < outer.nodes
    assert not (weight * 2).grad_fn.metadata


def test_a_block_that_has_ended_is_not_changed_by_the_trace_around_it():
    with pytest.raises(RuntimeError), gradscope.watch():
        with gradscope.watch() as inner:
            torch.ones(1, requires_grad=True).exp().backward()
        carry_state()
    assert str(inner).startswith("gradscope: No problems found in 1 iteration")


def test_step_marks_iterations():
    gradscope.step()
    weight = torch.ones(2, requires_grad=True)
    with gradscope.watch() as run:
        for calls in (1, 3, 2):
            for _ in range(calls):
                (weight * 2).sum().backward()
            gradscope.step()
    assert run.iterations == 3


def test_draw_leaves_the_graph_usable(tmp_path):
    weight = torch.ones(2, requires_grad=True)
    loss = weight.tanh().sum()
    drawing = gradscope.draw(loss)
    assert "tanh" in str(drawing).lower()
    assert "<svg" in drawing._repr_svg_()
    for name, mark in {"g.svg": b"<svg", "g.png": b"\x89PNG", "g.dot": b"digraph"}.items():
        drawing.save(tmp_path / name)
        assert mark in (tmp_path / name).read_bytes()
    loss.backward()
    assert weight.grad is not None


def test_a_graph_from_an_earlier_block_is_drawn_and_explained():
    weight = torch.ones(2, requires_grad=True)
    with gradscope.watch():
        hidden = weight.tanh()
        hidden.sum().backward()
    assert "test_library.py" in str(gradscope.draw(hidden))
    with pytest.raises(RuntimeError), gradscope.watch() as run:
        hidden.exp().sum().backward()
    assert [finding.code for finding in run.findings] == ["stale-graph"]
    assert "weight.tanh()" in str(run)


def test_a_graph_that_was_freed_before_the_block():
    hidden = torch.ones(2, requires_grad=True).tanh()
    hidden.sum().backward()
    with pytest.raises(RuntimeError), gradscope.watch() as run:
        scaled = hidden * 2
        scaled.sum().backward()
    (finding,) = run.findings
    assert (finding.code, finding.names[0]) == ("stale-graph", "hidden")
    assert "before tracing" in finding.title


def test_draw_refuses_what_it_cannot_draw(tmp_path):
    with pytest.raises(TypeError, match="not float"):
        gradscope.draw(0.5)
    with pytest.raises(gradscope.GradscopeError, match="does not require grad"):
        gradscope.draw(torch.ones(1))
    with pytest.raises(gradscope.GradscopeError, match=r"must end in \.svg"):
        gradscope.draw(torch.ones(1, requires_grad=True)).save(tmp_path / "g.jpg")


def test_the_library_does_not_import_torch(project):
    code = "import sys\nfrom gradscope import *\nwith watch() as run: step()\nprint(run.nodes, 'torch' in sys.modules)"
    assert project.python("-c", code).stdout == "0 False\n"


def leak(steps):
    weight = torch.ones(2, requires_grad=True)
    total = 0
    for step in range(steps):
        weight.grad = None
        loss = (weight * 2).sum()
        loss.backward()
        total += loss
        yield step


def test_on_finding_hears_of_a_warning_once_while_the_loop_runs_and_of_a_crash_at_the_end():
    heard, step = [], None
    with pytest.raises(RuntimeError), gradscope.watch(on_finding=lambda found: heard.append((found.code, step))):
        for step in leak(300):  # noqa: B007 - the callback reads it
            pass
        carry_state()
    (growth, when), crash = heard
    assert (growth, crash) == ("graph-growth", ("stale-graph", 299))
    assert when < 299


def test_on_finding_may_end_the_loop_also_inside_another_trace():
    def refuse(finding):
        raise ValueError(finding.code)

    with gradscope.watch(), pytest.raises(ValueError, match="graph-growth"), gradscope.watch(on_finding=refuse):
        list(leak(10**6))
    with pytest.raises(TypeError, match="on_finding must be a function"):
        gradscope.watch(on_finding=[])
