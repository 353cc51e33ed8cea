"""Run Graphviz, in a child process: layout can take minutes or crash, and the bundled library ignores Ctrl-C."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

TIME_LIMIT = 20.0  # seconds, for all the pictures of one call
_INSTALL = "install Graphviz (https://graphviz.org/download/) so that `dot` is on the PATH"
_CHILD = Path(__file__).with_name("bundled_dot.py")
_SVG = re.compile(rb"<svg\b.*?</svg>", re.DOTALL)
# Graphviz's comments and tooltips hold only our internal names.
_CLUTTER = re.compile(rb"<!--.*?-->\n?|<title>.*?</title>\n?", re.DOTALL)
# An older Graphviz lets the viewer drop the space between two fonts of one line.
_PLAIN_TEXT = re.compile(rb"<text (?![^>]*xml:space)")


@dataclass(frozen=True)
class Layout:
    images: list[bytes]  # of the first so many sources
    problem: str = ""  # why the others have none


def lay_out(sources: Sequence[str], format: Literal["svg", "png"] = "svg") -> Layout:
    """All sources share one process, so put the important ones first. A PNG is made of one source only."""
    if not sources:
        return Layout([])
    command = _command()
    if command is None:
        return Layout([], f"no Graphviz was found: {_INSTALL}, or `pip install 'pygraphviz>=2'`")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GRADSCOPE_")}
    try:
        child = subprocess.run(
            [*command, f"-T{format}"],
            input="".join(sources).encode(),
            capture_output=True,
            env=environment,
            timeout=TIME_LIMIT,
            check=False,
        )
    except subprocess.TimeoutExpired as expired:
        finished = _svgs(expired.stdout or b"") if format == "svg" else []
        return Layout(finished, f"Graphviz did not finish within {TIME_LIMIT:g} seconds")
    except OSError as error:
        return Layout([], f"Graphviz could not be started ({error}): {_INSTALL}")
    images = _svgs(child.stdout) if format == "svg" else [child.stdout] * bool(child.stdout)
    if len(images) >= len(sources):
        return Layout(images)
    complaints = child.stderr.decode(errors="replace").strip().splitlines()
    reason = complaints[-1] if complaints else f"exit status {child.returncode}"
    return Layout(images, f"Graphviz failed ({reason}); if it is missing or old, {_INSTALL}")


def _command() -> list[str] | None:
    if dot := shutil.which("dot"):
        return [dot]
    spec = importlib.util.find_spec("pygraphviz")
    if spec is None or spec.origin is None:
        return None
    # -I and -S keep out the user's directory and every sitecustomize, gradscope's own included.
    return [sys.executable, "-I", "-S", str(_CHILD), str(Path(spec.origin).parent.parent)]


def _svgs(output: bytes) -> list[bytes]:
    output = _PLAIN_TEXT.sub(b'<text xml:space="preserve" ', output)
    return [_CLUTTER.sub(b"", svg) + b"\n" for svg in _SVG.findall(output)]
