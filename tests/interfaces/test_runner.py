"""A program behaves under `gradscope trace` as under `python`. These programs need no torch."""

import os
import py_compile
import signal
import zipfile

import pytest

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and fork")

SURROUNDINGS = """
    import atexit, os, pickle, random, signal, sys, threading, time

    class Point:
        pass

    def later():
        threading.main_thread().join()
        print("thread")

    print(sys.argv, sys.orig_argv[-len(sys.argv):], sys.path, sys.flags.optimize, sys.stdout.write_through)
    print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__, sorted(globals()))
    print(type(__builtins__), type(pickle.loads(pickle.dumps(Point()))) is Point)
    print(signal.getsignal(signal.SIGTERM), signal.signal(signal.SIGTERM, signal.SIG_DFL), threading.active_count())
    print(sys.stdin.read(), "torch" in sys.modules, "typer" in sys.modules, "rich" in sys.modules)
    random.seed(1)
    atexit.register(lambda: print("atexit", random.random()))
    threading.Thread(target=later).start()
    os.chdir(os.sep)
"""

ENDINGS = {
    "exception": "def f():\n    try: 1 / 0\n    except Exception as e: raise ValueError('no') from e\nf()",
    "status": "import sys; sys.exit(7)",
    "message": "raise SystemExit('giving up')",
    "interrupt": "import atexit; atexit.register(print, 'clean-up'); raise KeyboardInterrupt",
    "syntax": "print('never')\ndef f(:\n",
    "excepthook": "import sys; sys.excepthook = lambda *e: (print(e[2].tb_lineno), sys.exit(9)); 1 / 0",
    "broken excepthook": "import sys\ndef hook(*e): raise OSError('hook')\nsys.excepthook = hook\n1 / 0",
    "hard exit": "import os; print('flushed', flush=True); print('lost'); os._exit(5)",
    "closed streams": "import os, sys; print('a'); sys.stdout.close(); sys.stderr = None; os.close(2)",
    "coding line": "# coding: latin-1\r\nif 1:\r\n\tprint(ascii('\xe9'))\r\n".encode("latin-1"),
    "byte order mark": "\ufeffgr\u00f6\u00dfe = 1\nprint(gr\u00f6\u00dfe)".encode(),
}


def assert_as_python(project, *command, flags=(), stdin=None):
    plain = project.python(*flags, *command, stdin=stdin)
    traced = project.python(*flags, "-m", "gradscope", "trace", *command, stdin=stdin)
    assert (traced.stdout, traced.returncode) == (plain.stdout, plain.returncode)
    before, _, after = traced.stderr.partition("gradscope: No autograd was seen")
    assert after, traced.stderr
    assert before == plain.stderr
    assert project.report()["exit_status"] == plain.returncode
    return plain


@pytest.mark.parametrize(
    ("flags", "command"),
    [((), ["my code/__main__.py"]), (("-u", "-O"), ["-m", "my code"]), ((), ["my code"]), ((), ["code.zip"])],
    ids=["script", "module", "folder", "zip"],
)
def test_surroundings(project, flags, command):
    script = project.write("my code/__main__.py", SURROUNDINGS)
    with zipfile.ZipFile(project.folder / "code.zip", "w") as archive:
        archive.write(script, "__main__.py")
    plain = assert_as_python(project, *command, "--out", "x", "--", "--help", "-m", flags=flags, stdin="typed")
    assert plain.returncode == 0, plain.stderr


@pytest.mark.parametrize("ending", ENDINGS)
def test_endings(project, ending):
    project.write("train.py", ENDINGS[ending])
    assert_as_python(project, "train.py")


def test_traceback_of_a_module(project):
    project.write("train.py", ENDINGS["exception"])
    assert "ValueError" in assert_as_python(project, "-m", "train").stderr


def test_compiled_script(project):
    py_compile.compile(project.write("train.py", "print(__name__)"), project.folder / "train.pyc")
    assert assert_as_python(project, "train.pyc").stdout == "__main__\n"


def test_breakpoint(project):
    project.write("train.py", "answer = 6 * 7\nbreakpoint()\nprint('after')")
    assert "42" in assert_as_python(project, "train.py", stdin="p answer\nc\n").stdout


def test_user_files_named_like_our_imports(project):
    names = ["msgspec", "typer", "rich", "jinja2", "json", "dataclasses", "subprocess", "tomllib"]
    for name in names:
        project.write(f"{name}.py", f"print('my {name}')")
    project.write("train.py", f"import {', '.join(names)}")
    assert "my msgspec" in assert_as_python(project, "train.py").stdout


def test_children_keep_their_sitecustomize_and_path(project):
    project.write("site folder/sitecustomize.py", "import sys; sys.customized = True")
    project.environment["PYTHONPATH"] = str(project.folder / "site folder")
    project.write(
        "train.py",
        """
        import subprocess, sys
        subprocess.run([sys.executable, "-c", "import sys, sitecustomize as s; print(sys.customized, sys.path, s)"])
        """,
    )
    assert assert_as_python(project, "train.py").stdout.startswith("True")


@posix_only
def test_children_end_as_they_would_and_do_not_report(project):
    project.write(
        "train.py",
        """
        import multiprocessing, os, sys

        def fail():
            if sys.version_info < (3, 11):  # there, a child's traceback keeps one frame of ours
                sys.exit("in a child")
            raise ValueError("in a child")

        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                for target, args in ((fail, ()), (os._exit, (4,))):
                    child = multiprocessing.get_context(method).Process(target=target, args=args, name="child")
                    child.start()
                    child.join()
                    print(child.exitcode, flush=True)
            if os.fork() == 0:
                sys.exit(6)
            print(os.wait()[1])
        """,
    )
    assert_as_python(project, "train.py")
    assert len(list(project.out.glob("record-*"))) == 1


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_still_gives_a_report(project, name):
    number = getattr(signal, name)
    project.write("train.py", "import time\nprint('ready', flush=True)\nwhile True: time.sleep(0.01)")
    process = project.start(
        "-m", "gradscope", "trace", "train.py", preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    )
    assert process.stdout.readline() == "ready\n"
    process.send_signal(number)
    traced = project.wait(process)
    assert traced.returncode == project.report()["exit_status"] == -number
    assert "gradscope/" not in traced.stderr


@posix_only
def test_a_handler_that_calls_the_previous_one_is_not_killed_by_ours(project):
    project.write(
        "train.py",
        """
        import signal
        previous = signal.signal(signal.SIGTERM, lambda *args: previous(*args) if callable(previous) else print("mine"))
        signal.raise_signal(signal.SIGTERM)
        print("went on", flush=True)
        signal.signal(signal.SIGTERM, previous)
        signal.raise_signal(signal.SIGTERM)
        """,
    )
    assert assert_as_python(project, "train.py").stdout == "mine\nwent on\n"


def test_a_fault_in_gradscope_is_reported_and_the_script_goes_on(project):
    project.write("torch.py", "")  # nothing that the tracer needs is here
    project.write(
        "train.py", "import torch\nprint(type(torch.__loader__).__name__, type(torch.__spec__.loader).__name__)"
    )
    traced = project.trace("train.py")
    assert (traced.returncode, traced.stdout) == (0, "SourceFileLoader SourceFileLoader\n")
    assert traced.stderr.count("incomplete") == 1
    assert "Traceback" not in traced.stderr
    assert project.report()["incomplete"]
