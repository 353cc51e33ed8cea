"""A trial sees its own writes, and the user's files see none of them."""

from gradscope.trial import layout
from gradscope.trial.folders import withdraw_folders

PROGRAM = """
    import glob, pathlib
    from gradscope.trial.confine import confine, confine_children
    confine()
    confine_children()

    import glob, io, logging, os, runpy, shutil, subprocess, sys, tempfile
    from pathlib import Path

    with open("log.txt", "a") as log:
        log.write("more")
    assert Path("log.txt").read_text() == "logmore"
    logging.basicConfig(filename="log.txt", filemode="w")
    assert os.path.getsize("log.txt") == 0

    os.makedirs("runs/new/deep")
    Path("runs/new/deep/a.tmp").write_text("a")
    os.replace("runs/new/deep/a.tmp", "runs/old/best.pt")
    assert Path("runs/old/best.pt").read_text() == "a"
    assert sorted(os.listdir("runs")) == ["new", "old"]
    shutil.copy2("runs/old/best.pt", "runs/new")
    assert sorted(glob.glob("runs/*/*.pt")) == ["runs/new/best.pt", "runs/old/best.pt", "runs/old/last.pt"]
    assert len(list(Path("runs").glob("*/*.pt"))) == 3

    os.rename("runs/old", "backup")
    assert not Path("runs/old").exists()
    assert {path.name: path.read_text() for path in Path("backup").iterdir()} == {"best.pt": "a", "last.pt": "last"}
    shutil.rmtree("runs")
    Path("runs").mkdir()
    assert os.listdir("runs") == []

    Path("latest").write_text("through a link")
    assert Path("data.txt").read_text() == "through a link"
    os.symlink(os.path.abspath("keep.txt"), "alias")
    Path("alias").write_text("through a new link")
    os.remove("keep.txt")
    assert not os.path.exists("keep.txt")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "x").touch()
    assert not os.path.exists(folder)

    subprocess.run([sys.executable, "-c", "open('log.txt', 'w').write('child')"], check=True)
    assert Path("log.txt").read_text() == "child"
    Path("main.py").write_text("answer = 42")
    assert runpy.run_path("main.py")["answer"] == 42
    try:
        io.FileIO("data.txt", "w")
    except PermissionError as error:
        print(error)
"""


def contents(folder) -> dict:
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_writes_of_every_kind_stay_in_the_scratch_folder(project, tmp_path_factory):
    for name in ("log.txt", "data.txt", "keep.txt", "runs/old/best.pt", "runs/old/last.pt"):
        project.write(name, name.rpartition("/")[2].partition(".")[0])
    (project.folder / "latest").symlink_to("data.txt")
    project.write("main.py", PROGRAM)
    before, scratch = contents(project.folder), tmp_path_factory.mktemp("scratch")
    project.environment |= {layout.VARIABLE: str(scratch / "1"), "TMPDIR": str(scratch)}

    result = project.python("main.py")

    assert result.returncode == 0, result.stderr
    assert "cannot redirect this write" in result.stdout
    assert withdraw_folders(str(scratch / "1")) == []
    assert contents(project.folder) == before
