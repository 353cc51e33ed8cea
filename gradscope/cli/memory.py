"""`gradscope memory`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from gradscope.cli.programs import checked_command
from gradscope.cli.saved import DEFAULT_FOLDER


class AnswerFormat(str, Enum):
    text = "text"
    json = "json"


def memory(
    command: Annotated[list[str], Argument(metavar="SCRIPT [ARGS]...", help="A script, and its arguments.")],
    module: Annotated[bool, Option("-m", help="SCRIPT is a module, as in `python -m`.")] = False,
    format: Annotated[AnswerFormat, Option(help="The form of the answer on stdout.")] = AnswerFormat.text,
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the record and the report.")] = DEFAULT_FOLDER,
    max_iterations: Annotated[int, Option(metavar="N", min=1, help="End each run after N iterations.")] = 20,
) -> None:
    """Show what holds the memory at its peak, and measure patches that lower it.

    Options go before the script. What follows the script is passed to it.
    """
    from gradscope.memory.command import measure_program
    from gradscope.report.settings import settings_for

    program = checked_command("memory", command, module)
    raise Exit(measure_program(program, settings_for(program), max_iterations, out, format is AnswerFormat.json))
