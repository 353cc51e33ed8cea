"""What a command gets from a trial, and what native writers can and cannot reach in one."""

import sqlite3
import tempfile
from contextlib import closing

from gradscope.record.runs import latest_run
from gradscope.report.settings import Settings
from gradscope.trial.runner import trial_runner
from trial.test_confinement import contents

KEPT = ("m.pt2", "m.pt", "f.pt", "trace.json", "tokenizer.json", "log.bz2", "runs.tar", "vocab.json", "p.zip")
PROGRAM = """
    import bz2, json, os, sqlite3, subprocess, sys, tarfile
    import torch, torch.package
    from tokenizers import Tokenizer, models

    model, x = torch.nn.Linear(4, 1), torch.ones(4)
    torch.export.save(torch.export.export(model, (x,)), "keep/m.pt2")
    assert torch.export.load("keep/m.pt2").module()(x) == model(x)
    if hasattr(torch.jit, "trace"):
        torch.jit.save(torch.jit.trace(model, x), "keep/m.pt")
        assert torch.jit.load("keep/m.pt")(x) == model(x)
        torch.jit.trace(lambda x: x + 1, x).save("keep/f.pt")
    with torch.package.PackageExporter("keep/p.zip") as exporter:
        exporter.save_text("notes", "a.txt", "text")
    with torch.profiler.profile() as profile:
        model(x)
    profile.export_chrome_trace("keep/trace.json")
    assert "traceEvents" in json.load(open("keep/trace.json"))
    Tokenizer(models.BPE()).save("keep/tokenizer.json")
    Tokenizer.from_file("keep/tokenizer.json").model.save("keep")
    bz2.open("keep/log.bz2", "wb").close()
    tarfile.open("keep/runs.tar", "w").close()
    for name, is_uri in (("keep/runs.db", False), ("file:keep/runs.db?mode=rw", True)):
        with sqlite3.connect(name, uri=is_uri) as database:
            database.execute("insert into runs values (1)")
    assert len(database.execute("select * from runs").fetchall()) == 2
    sqlite3.connect(":memory:").execute("create table runs (id)")

    os.makedirs("empty/below")
    os.makedirs("made/below")
    subprocess.run([sys.executable, "-I", "-c", "open('made/below/a', 'w').write('native')"], check=True)
    print(open("made/below/a").read())
    while True:
        model(x).sum().backward()
        model.zero_grad()
"""


def test_native_writers_work_and_leave_the_project_as_it_was(project, monkeypatch, tmp_path_factory, capsys):
    for name in KEPT:
        project.write(f"keep/{name}", "precious")
    with closing(sqlite3.connect(project.folder / "keep/runs.db")) as database:
        database.execute("create table runs (id)")
    project.write("train.py", PROGRAM)
    before, temporary = contents(project.folder), tmp_path_factory.mktemp("temporary")
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    with trial_runner(("train.py",), Settings()) as runner:
        trial = runner.run({}, 3, keep_iterations=(2,))

    assert trial.report.exit_status == 0, trial.stderr
    assert (trial.stdout, trial.reached_limit) == (("native\n",), True)
    assert contents(project.folder) == before
    (kept,) = temporary.iterdir()
    assert (kept / "made/below/a").read_text() == "native"
    assert str(kept / "made") in capsys.readouterr().err
    trial.save_records(project.out)
    assert [record.iterations for record in latest_run(project.out)] == [3]
