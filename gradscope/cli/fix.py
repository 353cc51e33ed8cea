"""`gradscope fix`."""

from typing import Annotated

from typer import Argument, Exit, Option

from gradscope.cli.programs import checked_command
from gradscope.cli.saved import AnswerFormat
from gradscope.errors import GradscopeError


def fix(
    command: Annotated[list[str], Argument(metavar="SCRIPT [ARGS]...", help="A script, and its arguments.")],
    module: Annotated[bool, Option("-m", help="SCRIPT is a module, as in `python -m`.")] = False,
    apply: Annotated[bool, Option("--apply", help="Write the patch to your files.")] = False,
    format: Annotated[AnswerFormat, Option(help="A diff on stdout, or the diff and its checks.")] = AnswerFormat.text,
    max_iterations: Annotated[int, Option(metavar="N", min=1, help="End each run after N iterations.")] = 1000,
) -> None:
    """Print a patch for a script's autograd faults, checked by running it.

    Options go before the script. What follows the script is passed to it.
    """
    from gradscope.api.notebook.cells import is_notebook
    from gradscope.repair.command import fix_program
    from gradscope.report.settings import settings_for

    if not module and is_notebook(command[0]):
        raise GradscopeError(f"cannot patch {command[0]}: it is a notebook. `gradscope trace` explains its faults.")
    program = checked_command("fix", command, module)
    raise Exit(fix_program(program, settings_for(program), max_iterations, apply, format is AnswerFormat.json))
