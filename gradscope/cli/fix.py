"""`gradscope fix`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from gradscope.cli.launchers import refuse_launcher
from gradscope.errors import GradscopeError


def fix(
    command: Annotated[list[str], Argument(metavar="SCRIPT [ARGS]...", help="A script, and its arguments.")],
    module: Annotated[bool, Option("-m", help="SCRIPT is a module, as in `python -m`.")] = False,
    apply: Annotated[bool, Option("--apply", help="Write the patch to your files.")] = False,
    max_iterations: Annotated[int, Option(metavar="N", min=1, help="End each run after N iterations.")] = 1000,
) -> None:
    """Print a patch for a script's autograd faults, proved by running it.

    Options go before the script. What follows the script is passed to it.
    """
    from gradscope.api.notebook.cells import is_notebook
    from gradscope.repair.command import fix_program
    from gradscope.report.settings import load_settings

    if not module:
        refuse_launcher("fix", *command)
    if not module and is_notebook(command[0]):
        raise GradscopeError(f"cannot patch {command[0]}: it is a notebook. `gradscope trace` explains its faults.")
    if not module and not Path(command[0]).exists():
        raise GradscopeError(f"cannot run {command[0]}: no such file")
    program = ("-m", *command) if module else tuple(command)
    settings = load_settings(Path() if module else Path(command[0]).parent, Path())
    # As an exception, so that the running trial is ended and the scratch folder removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    raise Exit(fix_program(program, settings, max_iterations, apply))
