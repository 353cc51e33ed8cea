"""The diff, and what `--apply` does and refuses to do."""

import os

import pytest

from gradscope.errors import GradscopeError
from gradscope.repair.workspace import Workspace, is_own


def traced(workspace: Workspace, path, content: bytes) -> str:
    path.write_bytes(content)
    workspace.content(str(path), {}, content.decode().replace("\r\n", "\n"))
    return str(path)


def test_diff_keeps_line_ends_and_marks_a_missing_last_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workspace = Workspace()
    file = traced(workspace, tmp_path / "a.py", b"x\r\ny")
    assert workspace.diff({file: b"z\r\ny"}) == (
        b"--- a/a.py\n+++ b/a.py\n@@ -1,2 +1,2 @@\n-x\r\n+z\r\n y\n\\ No newline at end of file\n"
    )


def test_no_file_is_written_if_one_has_changed(tmp_path):
    workspace = Workspace()
    files = [traced(workspace, tmp_path / name, b"old\n") for name in ("a.py", "b.py")]
    (tmp_path / "b.py").write_bytes(b"edited\n")
    with pytest.raises(GradscopeError, match=r"b\.py changed after it was traced"):
        workspace.apply(dict.fromkeys(files, b"new\n"))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a.py": b"old\n", "b.py": b"edited\n"}


def test_file_that_changed_during_the_first_run_is_not_patched(tmp_path):
    (tmp_path / "a.py").write_text("edited\n")
    with pytest.raises(GradscopeError, match="changed after it was traced"):
        Workspace().content(str(tmp_path / "a.py"), {}, "old\n")


@pytest.mark.skipif(os.name != "posix", reason="links and modes")
def test_link_and_mode_survive(tmp_path):
    real, link = tmp_path / "real.py", tmp_path / "link.py"
    real.touch(0o750)
    link.symlink_to(real)
    workspace = Workspace()
    workspace.apply({traced(workspace, link, b"old\n"): b"new\n"})
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (True, b"new\n", 0o750)


def test_installed_files_are_not_the_users():
    assert is_own(__file__)
    assert not any(map(is_own, (pytest.__file__, os.__file__, "<string>")))
