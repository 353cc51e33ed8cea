"""`gradscope trace --pdb`."""

import os
import select
import time

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX terminals and locks")

NAN_THEN_CRASH = """
import torch
def train():
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.01)
    for step in range(12):
        optimizer.zero_grad()
        loss = (weight * float(step != 10)).sqrt().sum()
        loss.backward()
        optimizer.step()
    return weight
def twice(weight):
    square = (weight * weight).sum()
    square.backward()
    square.backward()
weight = train()
print("trained")
twice(weight)
"""
LEAK = """
import torch
class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x)
def train(rank=0):
    model, total = Model(2, 1), 0
    for step in range(70):
        model.zero_grad()
        loss = model(torch.ones(2)).square().sum()
        loss.backward()
        total += loss
    print("trained", flush=True)
"""


class Session:
    """A person at a terminal."""

    def __init__(self, project, *arguments):
        self._terminal, theirs = os.openpty()
        self.process = project.start("-m", "gradscope", "trace", *arguments, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)

    def answer(self, command=None, until="(Pdb) "):
        if command is not None:
            os.write(self._terminal, command.encode() + b"\n")
        seen, give_up = b"", time.monotonic() + 200
        while until.encode() not in seen:
            assert time.monotonic() < give_up, seen
            if select.select([self._terminal], [], [], 1)[0]:
                seen += os.read(self._terminal, 4096)
        return seen.decode()


def test_it_stops_at_the_backward_call_of_a_nan_and_again_at_a_crash(project):
    project.write("train.py", NAN_THEN_CRASH)
    project.environment["TERM"] = "dumb"
    session = Session(project, "--pdb", "train.py")
    stop = session.answer()
    assert "[nonfinite]" in stop
    assert "train.py(8)train()" in stop
    assert "(10, True, False)" in session.answer(
        "p step, weight.grad.isnan().any().item(), weight.isnan().any().item()"
    )
    assert "train.py(9)train()" in session.answer("next")

    crash = session.answer("continue")
    assert "trained" in crash
    assert "error[double-backward]" in crash
    assert "train.py(14)twice()" in crash
    assert "SumBackward0" in session.answer("p square")
    session.answer("continue", until="report.html")
    assert project.wait(session.process).returncode == 1
    assert not list(project.out.glob(".gradscope-pdb*"))


def test_one_of_several_processes_stops_in_its_loop_and_goes_on_without_input(project):
    spawn = (
        "if __name__ == '__main__':\n    torch.multiprocessing.start_processes(train, nprocs=2, start_method='fork')"
    )
    project.write("train.py", LEAK + spawn)
    traced = project.trace("--pdb", "train.py", stdin="p 'holds', total.requires_grad\n")
    assert (traced.returncode, traced.stdout) == (0, "trained\ntrained\n")
    assert traced.stderr.count("gradscope: stopped") == 1
    assert "('holds', True)" in traced.stderr
    assert "there is no input for the debugger" in traced.stderr


@pytest.mark.parametrize(("hook", "output"), [("0", ""), ("hook.stop", "train 9 True\n")])
def test_pythonbreakpoint(project, hook, output):
    project.write("train.py", LEAK + "train()")
    project.write(
        "hook.py",
        """
        import sys
        def stop():
            frame = sys._getframe(1)
            print(frame.f_code.co_name, frame.f_lineno, frame.f_locals["total"].requires_grad)
        """,
    )
    project.environment["PYTHONBREAKPOINT"] = hook
    traced = project.trace("--pdb", "train.py")
    assert (traced.returncode, traced.stdout) == (0, output + "trained\n")
