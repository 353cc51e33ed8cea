"""A scratch project in which tests run `python` and `gradscope` as a user would."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PATIENCE_SECONDS = 900  # one process runs all the rule tables twice


class Project:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.out = folder / "gradscope-out"
        self.environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        self.environment.pop("PYTHONUNBUFFERED", None)  # it would hide output that is lost or out of order
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)  # it would compile gradscope anew for every process
        self._started: list[subprocess.Popen] = []

    def write(self, name: str, text: str | bytes) -> Path:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(textwrap.dedent(text).lstrip("\n").encode() if isinstance(text, str) else text)
        return path

    def start(self, *arguments: str, **options) -> subprocess.Popen:
        """Start `python *arguments`. It is killed at the end of the test, if it is still running."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        defaults = {"cwd": self.folder, "env": self.environment, "encoding": "utf-8", **pipes}
        self._started.append(subprocess.Popen([sys.executable, *arguments], **defaults | options))
        return self._started[-1]

    def wait(self, process: subprocess.Popen, stdin: str | None = None) -> subprocess.CompletedProcess:
        stdout, stderr = process.communicate(stdin, timeout=PATIENCE_SECONDS)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def python(self, *arguments: str, stdin: str | None = None, **options) -> subprocess.CompletedProcess:
        return self.wait(self.start(*arguments, **options), stdin)

    def gradscope(self, *arguments: str, **options) -> subprocess.CompletedProcess:
        return self.python("-m", "gradscope", *arguments, **options)

    def trace(self, *arguments: str, **options) -> subprocess.CompletedProcess:
        return self.gradscope("trace", *arguments, **options)

    def report(self) -> dict:
        return json.loads((self.out / "report.json").read_text("utf-8"))

    def close(self) -> None:
        for process in self._started:
            process.kill()
            process.wait()


@pytest.fixture
def project(tmp_path):
    scratch = Project(tmp_path)
    yield scratch
    scratch.close()


@pytest.fixture(scope="module")
def module_project(tmp_path_factory):
    """For one slow run that several tests inspect."""
    scratch = Project(tmp_path_factory.mktemp("project"))
    yield scratch
    scratch.close()
