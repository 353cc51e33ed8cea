"""`gradscope check`."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from gradscope.cli.programs import checked_command
from gradscope.cli.saved import DEFAULT_FOLDER

ITERATIONS = 30


def check(
    command: Annotated[list[str], Argument(metavar="SCRIPT [ARGS]...", help="A script, and its arguments.")],
    module: Annotated[bool, Option("-m", help="SCRIPT is a module, as in `python -m`.")] = False,
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the record and the report.")] = DEFAULT_FOLDER,
    max_iterations: Annotated[int, Option(metavar="N", min=1, help="End the script after N iterations.")] = ITERATIONS,
) -> None:
    """Test a script's gradients by experiment: custom backwards, causality, and the independence of samples.

    It also reports all that `trace` would. Options go before the script. What follows the script is passed to it.
    """
    from gradscope.record.folder import OutputFolder
    from gradscope.render.wording import printable
    from gradscope.report.settings import settings_for
    from gradscope.run.reporter import publish
    from gradscope.trial.runner import NOTICE, trial_runner

    program = checked_command("check", command, module)
    settings = settings_for(program)
    folder = Path(os.path.abspath(out))
    OutputFolder(folder).prepare()
    print(f"gradscope: the program will run as a trial, with its output hidden. {NOTICE}", file=sys.stderr)
    with trial_runner(program, settings) as runner:
        trial = runner.run({}, max_iterations, study="check")
    if trial.report.exit_status != 0:
        for line in trial.stderr.splitlines():
            print(printable(line), file=sys.stderr)
    trial.save_records(folder)
    publish(trial.report, folder)
    raise Exit(int(bool(trial.alarms) or trial.report.exit_status != 0))
