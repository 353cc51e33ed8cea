"""A clear message that names the cause, status 2, and the script is not started."""

import pytest
from typer.testing import CliRunner

from gradscope.cli import app
from gradscope.cli.programs import refuse_launcher
from gradscope.errors import GradscopeError


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("trace absent.py", "absent.py: no such file"),
        ("trace -m absent.train", "no module named 'absent.train'"),
        ("trace python train.py", "Run: gradscope trace train.py"),
        ("trace theirs", "no __main__.py"),
        ("fix -m absent.train", "no module named 'absent.train'"),
        ("fix theirs", "no __main__.py"),
        ("trace broken.ipynb", "not a notebook"),
        ("trace --out train.py train.py", "it is a file"),
        ("trace --out train.py/below train.py", "cannot write to the output folder"),
        ("trace --out theirs train.py", "report.json was not written by gradscope"),
        ("trace --ignore stale-grap train.py", "Did you mean stale-graph?"),
        ("trace --max-iterations 0 train.py", "--max-iterations"),
        ("trace typo/train.py", "no setting 'ignores'. Did you mean ignore?"),
        ("report", "gradscope-out does not exist"),
        ("why weight theirs", "theirs holds no record"),
        ("graph --iteration 1 --compare 1 2", "leave out --iteration"),
        ("explain everything", "The codes are stale-graph,"),
    ],
)
def test_refusal(project, command, cause):
    project.write("train.py", "print('started')")
    project.write("broken.ipynb", "{")
    project.write("typo/pyproject.toml", "[tool.gradscope]\nignores = []")
    project.write("typo/train.py", "print('started')")
    theirs = project.write("theirs/report.json", "mine")
    result = project.gradscope(*command.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
    assert theirs.read_text() == "mine"
    assert not project.out.exists()


@pytest.mark.parametrize(
    ("command", "form"),
    [
        ("torchrun --standalone a.py", "gradscope trace -m torch.distributed.run --standalone a.py"),
        (".venv/bin/python3.11 -u -X dev a.py -u", "gradscope trace a.py -u"),
        ("python -m pack.train", "gradscope trace -m pack.train"),
        ("python", "gradscope trace train.py"),
        ("pytest -x", "pytest --gradscope -x"),
    ],
)
def test_a_command_in_place_of_the_script(monkeypatch, tmp_path, command, form):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(GradscopeError) as refusal:
        refuse_launcher("trace", *command.split())
    assert str(refusal.value).endswith(f"Run: {form}")


def test_a_python_program_on_the_path_is_traced_by_its_file(monkeypatch, project):
    program = project.write("bin/fit", "#!/usr/bin/env python3")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent))
    with pytest.raises(GradscopeError, match=r"gradscope trace .*bin.fit"):
        refuse_launcher("trace", "fit")
    refuse_launcher("trace", str(program))


def test_a_wrong_choice_is_said_plainly():
    assert "'--format': 'pdf' is not one of" in CliRunner().invoke(app, ["report", "--format", "pdf"]).output
