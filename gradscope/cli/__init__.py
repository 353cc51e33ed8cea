"""The command line. A command imports what it needs only when it runs, which keeps `--help` quick."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from gradscope import __version__
from gradscope.cli.check import check
from gradscope.cli.explain import explain
from gradscope.cli.fix import fix
from gradscope.cli.memory import memory
from gradscope.cli.saved import graph, report, why
from gradscope.cli.trace import trace
from gradscope.errors import GradscopeError


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.BadParameter as error:
            error.message = error.message.removeprefix("Value error, ")  # from the pydantic inside newer typers
            raise


app = typer.Typer(
    cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command(context_settings={"allow_interspersed_args": False})(trace)
app.command(context_settings={"allow_interspersed_args": False})(check)
app.command(context_settings={"allow_interspersed_args": False})(fix)
app.command(context_settings={"allow_interspersed_args": False})(memory)
app.command()(report)
app.command()(graph)
app.command()(why)
app.command()(explain)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gradscope {__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _gradscope(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """A debugger for PyTorch's autograd. Start with: gradscope trace train.py"""


def main() -> None:
    try:
        app(prog_name="gradscope")
    except GradscopeError as error:
        print(f"gradscope: error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
