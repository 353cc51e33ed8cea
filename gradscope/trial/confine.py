"""Turns this process into part of a trial. It must run before the tracer waits for torch."""

from __future__ import annotations

import os
import random
import sys

from gradscope.process.imports import when_imported
from gradscope.trial import layout
from gradscope.trial.files import Redirection
from gradscope.trial.shadow import Shadow

# A script that sets no seed would differ from run to run, and a patch that changes its losses would pass unseen.
_SEED = 0


def confine() -> None:
    folder = os.environ[layout.VARIABLE]
    Redirection(Shadow(folder)).install()
    random.seed(_SEED)
    when_imported("numpy.random", lambda: sys.modules["numpy.random"].seed(_SEED))
    when_imported("torch", lambda: sys.modules["torch"].manual_seed(_SEED))


def confine_children() -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (layout.STARTUP_FOLDER, os.environ.get("PYTHONPATH"))))
