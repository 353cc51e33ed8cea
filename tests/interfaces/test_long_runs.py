"""Runs that are stopped, killed or starved of disk, and what a person sees while they last."""

import json
import os
import select
import signal
import struct
import time

import pyte
import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")

LEAKING_LOOP = """
import itertools, os, signal, sys, time
import torch
weight = torch.ones(2, requires_grad=True)
total = 0
def train(steps):
    global total
    for _ in steps:
        weight.grad = None
        loss = (weight * 2).sum()
        loss.backward()
        total += loss
        yield
"""


def codes(report):
    return [finding["code"] for finding in report["findings"]]


def test_stop_on_ends_an_endless_run(project):
    project.write("train.py", LEAKING_LOOP + "for _ in train(itertools.count()): pass")
    assert project.trace("--stop-on", "graph-growth", "train.py").returncode == 0
    assert codes(project.report()) == ["graph-growth"]


def test_a_stop_comes_from_the_thread_that_trains_and_open_files_are_flushed(project):
    actor = """
from concurrent.futures import ThreadPoolExecutor
log = open("log.txt", "w")
log.write("unflushed")
with ThreadPoolExecutor(1) as pool:
    for _ in train(range(50)):
        pool.submit(lambda: weight * 3).exception()
print("never")
"""
    project.write("train.py", LEAKING_LOOP + actor)
    traced = project.trace("--max-iterations", "3", "train.py")
    assert (traced.returncode, traced.stdout, project.report()["iterations"]) == (0, "", 3)
    assert (project.folder / "log.txt").read_text() == "unflushed"


def test_sigkill_leaves_a_refreshed_record(project):
    project.write("train.py", LEAKING_LOOP + "for _ in train(range(300)): time.sleep(0.002)\nos.kill(os.getpid(), 9)")
    assert project.trace("train.py").returncode == -signal.SIGKILL
    report = json.loads(project.gradscope("report", "--format", "json").stdout)
    assert report["exit_status"] is None
    assert report["iterations"] >= 1
    assert report["nodes"] > 0


def test_sigterm_gives_a_report_while_the_script_hangs_in_c(project):
    hang = """
import ctypes, threading
for _ in train(range(100)): pass
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
libc.pthread_mutex_init(mutex, None)
libc.pthread_mutex_lock(mutex)
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
libc.pthread_mutex_lock(mutex)
"""
    project.write("train.py", LEAKING_LOOP + hang)
    traced = project.trace("train.py")
    assert traced.returncode == -signal.SIGTERM
    assert "graph-growth" in traced.stderr
    assert project.report()["iterations"] == 100


def test_a_full_disk_gives_one_message_and_the_training_goes_on(project):
    full = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
for _ in train(range(100)): pass
print("trained")
"""
    project.write("train.py", LEAKING_LOOP + full)
    project.environment["PYTHONDONTWRITEBYTECODE"] = "1"
    traced = project.trace("train.py")
    assert (traced.returncode, traced.stdout) == (0, "trained\n")
    assert traced.stderr.count("File too large") == 1
    assert "graph-growth" in traced.stderr
    assert not list(project.out.glob("*.tmp"))


def test_the_status_line_and_a_progress_bar_share_a_terminal(project):
    import fcntl
    import termios

    watched = """
from tqdm import tqdm
print("\\n" * 30 + "kept", flush=True)
for _ in train(tqdm(itertools.count(), desc="epoch")): time.sleep(0.005)
"""
    project.write("train.py", LEAKING_LOOP + watched)
    project.environment["TERM"] = "xterm"
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    process = project.start("-m", "gradscope", "trace", "train.py", stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = pyte.Screen(100, 24)
    stream = pyte.ByteStream(screen)

    def watch_until(text):
        give_up = time.monotonic() + 60
        while not any(text in row for row in screen.display):
            assert time.monotonic() < give_up, "\n".join(screen.display)
            if select.select([ours], [], [], 1)[0]:
                stream.feed(os.read(ours, 4096))

    watch_until("warning[graph-growth]")
    watch_until("live nodes, 1 finding")
    rows = [row.rstrip() for row in screen.display if row.strip() and not row.startswith("  ")]
    assert rows[0] == "kept"
    assert rows[1].startswith("gradscope: warning[graph-growth]")
    assert rows[2].startswith("epoch: ")
    assert rows[3].startswith("gradscope: iteration ")

    process.terminate()
    watch_until("report.html")
    project.wait(process)
    os.close(ours)
    assert not any(row.startswith("gradscope: iteration ") for row in screen.display)
    assert screen.margins in (None, (0, 23))


def test_a_pipe_gets_one_line_for_a_finding_while_the_script_still_runs(project):
    project.write("train.py", LEAKING_LOOP + "for _ in train(range(300)): time.sleep(0.002)\ninput()")
    process = project.start("-m", "gradscope", "trace", "train.py")
    assert select.select([process.stderr], [], [], 200)[0]
    line = process.stderr.readline()
    assert line.startswith("gradscope: warning[graph-growth]: ")
    assert line.endswith(" (train.py:11)\n")
    traced = project.wait(process, "\n")
    assert traced.returncode == 0
    assert "gradscope: warning" not in traced.stderr


def test_the_script_cannot_see_the_reporter_and_may_close_its_pipes(project):
    script = """
    import os, stat
    try:
        os.wait()
    except ChildProcessError:
        print("no child")
    log = open("log.txt", "w")
    for descriptor in range(3, log.fileno() + 8):
        try:
            mode = os.fstat(descriptor)
        except OSError:
            continue
        if stat.S_ISFIFO(mode.st_mode) and mode.st_ino != os.fstat(2).st_ino:
            os.dup2(log.fileno(), descriptor)
    """
    project.write("train.py", script)
    traced = project.trace("train.py")
    assert (traced.returncode, traced.stdout) == (0, "no child\n")
    assert (project.folder / "log.txt").read_text() == ""
    assert project.report()["exit_status"] == 0
