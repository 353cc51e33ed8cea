"""The tutorial's commands print what it shows."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

TUTORIAL = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text("utf-8")
CHAPTERS = [chapter for chapter in TUTORIAL.split("\n## ") if "```python" in chapter]


def comparable(text):
    """Without line breaks, and without the measured numbers, which vary with torch's version."""
    return " ".join(re.sub(r"\d+\.\d+", "0.0", text).split())


def assert_prints(project, command, shown):
    program, *arguments = shlex.split(command)
    assert program == "gradscope"
    output = project.gradscope(*arguments, stderr=subprocess.STDOUT).stdout
    for passage in re.split(r"^\.\.\.$", shown, flags=re.MULTILINE):
        assert comparable(passage) in comparable(output), f"$ {command}\n{output}"


def test_there_are_three_programs():
    assert len(CHAPTERS) == 3


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda chapter: chapter.partition("\n")[0])
def test_chapter(project, chapter):
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", chapter, re.DOTALL | re.MULTILINE):
        if language == "python":
            script = project.write(block.partition("\n")[0].removeprefix("# "), block)
        elif language == "diff":
            old, new = (line[1:] for line in block.splitlines())
            assert old in script.read_text()
            script.write_text(script.read_text().replace(old, new))
        else:
            for exchange in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                command, _, shown = exchange.partition("\n")
                assert_prints(project, command, shown)
