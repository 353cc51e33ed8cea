"""`gradscope trace`."""

import os
import time
from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gradscope.cli.programs import checked_program
from gradscope.cli.saved import DEFAULT_FOLDER


class Severity(str, Enum):
    error = "error"
    warning = "warning"


def trace(
    script: Annotated[
        str, Argument(metavar="SCRIPT", help="A script, a notebook, or a command such as torchrun or bash.")
    ],
    arguments: Annotated[list[str] | None, Argument(metavar="ARGS", help="The script's arguments.")] = None,
    module: Annotated[bool, Option("-m", help="SCRIPT is a module, as in `python -m`.")] = False,
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the record and the report.")] = DEFAULT_FOLDER,
    max_iterations: Annotated[int | None, Option(metavar="N", min=1, help="End the script after N iterations.")] = None,
    stop_on: Annotated[list[str] | None, Option(metavar="CODE", help="End the script at such a finding.")] = None,
    fail_on: Annotated[
        Severity | None,
        Option(help="Exit with 3 instead of 0 at such a finding, with no autograd, or with an incomplete report."),
    ] = None,
    ignore: Annotated[list[str] | None, Option(metavar="CODE", help="Silence findings with this code.")] = None,
    include: Annotated[
        list[str] | None, Option(metavar="PACKAGE", help="Count this installed package as your own code.")
    ] = None,
    keep_iteration: Annotated[
        list[int] | None,
        Option(metavar="N", min=1, help="Keep this iteration's graph for `gradscope graph`, and observe it."),
    ] = None,
    sample: Annotated[
        bool | None, Option("--sample/--no-sample", help="For long jobs: observe only windows of iterations.")
    ] = None,
    pdb: Annotated[bool, Option("--pdb", help="Open the debugger at the first error or warning.")] = False,
) -> None:
    """Run a script as Python would, or a command as it is typed, and explain its autograd faults.

    Options go before the script. What follows the script is passed to it.
    """
    from gradscope.report.settings import checked_codes, settings_for
    from gradscope.run.plan import Plan
    from gradscope.run.start import start

    program = checked_program("trace", [script, *(arguments or ())], module)
    settings = settings_for(program.command)
    plan = Plan(
        run_id=os.urandom(6).hex(),
        started=time.time(),
        command=program.command,
        directory=os.getcwd(),
        out=os.path.abspath(out),
        max_iterations=max_iterations,
        stop_on=checked_codes(stop_on or (), "--stop-on"),
        fail_on=fail_on.value if fail_on else settings.fail_on,
        ignore=(*settings.ignore, *checked_codes(ignore or (), "--ignore")),
        include=(*settings.include, *(include or ())),
        keep_iterations=tuple(keep_iteration or ()),
        sample=settings.sample if sample is None else sample,
        pdb=pdb and os.environ.get("PYTHONBREAKPOINT") != "0",
        is_launcher=program.is_launcher,
    )
    if program.is_launcher:
        from gradscope.run.launcher import launch

        launch(plan)
    start(plan, program.python_options)
