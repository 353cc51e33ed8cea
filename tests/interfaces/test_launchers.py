"""`gradscope trace` takes a command as it is typed."""

import os
import signal
import sys
from pathlib import Path

import pytest

from gradscope.cli.programs import Program, checked_command, checked_program
from gradscope.errors import GradscopeError

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell")

PYTHON = Path(sys.executable)
LEAK = """
import sys
import torch
weight = torch.ones(2, requires_grad=True)
total = 0
for _ in range(100):
    weight.grad = None
    loss = (weight * 2).sum()
    loss.backward()
    total += loss
print(sys.argv[1:])
"""


@pytest.fixture
def shell(project, monkeypatch):
    """The project as the working folder, with its own commands and this Python's on the PATH."""
    for name, text in {
        "bin/fit": f"#!{PYTHON}\n",
        "bin/foreign": "#!/opt/other/bin/python\n",
        "run.sh": "#!/bin/sh\n",
        "bare.sh": "exit 7\n",
    }.items():
        project.write(name, text).chmod(0o755)
    for name in ("train.py", "train", "locked.sh", "fit/settings.yaml"):
        project.write(name, "")
    project.environment["PATH"] = os.pathsep.join(map(str, [project.folder / "bin", PYTHON.parent, os.defpath]))
    monkeypatch.setenv("PATH", project.environment["PATH"])
    monkeypatch.chdir(project.folder)
    return project


def program_of(command):
    return checked_program("trace", command.replace("PYTHON", PYTHON.name).split(), is_module=False)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train -u", Program(("train", "-u"))),
        ("PYTHON train.py -u", Program(("train.py", "-u"))),
        ("PYTHON -u -X dev -Werror train.py", Program(("train.py",), ("-u", "-X", "dev", "-Werror"))),
        ("PYTHON -m json.tool x", Program(("-m", "json.tool", "x"))),
        ("bin/foreign", Program(("bin/foreign",))),
    ],
)
def test_what_this_python_runs_itself(shell, command, expected):
    assert program_of(command) == expected


def test_a_console_script_is_found_beside_a_folder_of_its_name(shell):
    assert program_of("fit --fast") == Program((str(shell.folder / "bin/fit"), "--fast"))


@pytest.mark.parametrize("command", ["sh run.sh", "./run.sh", "./bare.sh", "foreign", "PYTHON -c pass", "/bin/sh -c :"])
def test_what_is_launched(shell, command):
    assert program_of(command).is_launcher


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("locked.sh -x", "Run: gradscope trace bash locked.sh -x"),
        ("run.sh", "Run: gradscope trace ./run.sh"),
        ("SEED=1 sh run.sh", "Run: SEED=1 gradscope trace sh run.sh"),
        ("PYTHON absent.py", "absent.py: no such file"),
        ("./absent.sh", "no such file or command"),
    ],
)
def test_what_cannot_run(shell, command, message):
    with pytest.raises(GradscopeError) as refusal:
        program_of(command)
    assert str(refusal.value).endswith(message)


def test_a_trial_takes_only_what_it_can_keep_from_the_users_files(shell):
    assert checked_command("fix", [PYTHON.name, "-u", "train.py"], False) == ("train.py",)
    with pytest.raises(GradscopeError, match="`gradscope check` cannot run sh"):
        checked_command("check", ["sh", "run.sh"], False)
    with pytest.raises(GradscopeError, match=r"-O -m gradscope fix train\.py$"):
        checked_command("fix", [PYTHON.name, "-O", "train.py"], False)


def test_a_shell_script_has_its_python_traced_and_its_status_passed_on(shell):
    shell.write("train.py", LEAK)
    shell.write("run.sh", f'#!/bin/sh\nread word\nPYTHONPATH=.:$PYTHONPATH {PYTHON.name} train.py "$@" $word\nexit 5\n')
    traced = shell.trace("./run.sh", "--out", "a b", stdin="typed\n")
    assert (traced.returncode, traced.stdout) == (5, "['--out', 'a b', 'typed']\n")
    report = shell.report()
    assert (report["exit_status"], report["iterations"]) == (5, 100)
    assert [finding["code"] for finding in report["findings"]] == ["graph-growth"]


def test_pythons_options_reach_the_script(shell):
    shell.write("train.py", "import sys; print(sys.flags.optimize, sys.stdout.write_through, sys.argv); sys.exit(4)")
    traced = shell.trace(PYTHON.name, "-u", "-O", "train.py", "-x")
    assert (traced.returncode, traced.stdout) == (4, "1 True ['train.py', '-x']\n")


def test_a_command_that_reaches_no_python_says_why_that_may_be(shell):
    traced = shell.trace("./bare.sh")
    assert traced.returncode == 7
    assert "PYTHONPATH=src:$PYTHONPATH" in traced.stderr
    assert shell.trace("--fail-on", "error", "true").returncode == 3


def test_a_signal_reaches_the_command_and_its_death_is_passed_on(shell):
    process = shell.start("-m", "gradscope", "trace", "sh", "-c", "sleep 0.5; echo ready; exec sleep 200")
    assert process.stdout.readline() == "ready\n"
    process.terminate()
    assert shell.wait(process).returncode == -signal.SIGTERM
    assert shell.report()["exit_status"] == -signal.SIGTERM
