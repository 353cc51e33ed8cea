"""Found through PYTHONPATH by the interpreters that a trial starts. Any Python may run this file."""

import os
import sys
from contextlib import suppress


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    with suppress(ImportError, SyntaxError):  # another environment, without this gradscope
        from gradscope.trial.confine import confine

        confine()
    # Hand over to the sitecustomize that this one hid, which attaches the tracer.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


if __name__ == "sitecustomize":
    _start()
