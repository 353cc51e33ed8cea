"""A clear message that names the cause, status 2, and the script is not started."""

import pytest
from typer.testing import CliRunner

from gradscope.cli import app


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("trace absent.py", "absent.py: no such file"),
        ("trace -m absent.train", "no module named 'absent.train'"),
        ("trace absent-launcher train.py", "absent-launcher: no such file or command"),
        ("fix sh train.py", "`gradscope fix` cannot run sh"),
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
        ("check absent.py", "absent.py: no such file"),
        ("check --out theirs train.py", "report.json was not written by gradscope"),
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


def test_a_wrong_choice_is_said_plainly():
    assert "'--format': 'pdf' is not one of" in CliRunner().invoke(app, ["report", "--format", "pdf"]).output
