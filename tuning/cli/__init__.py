"""The command line: flags in, text out."""

import io
import sys
from typing import Any

import typer

from tuning.cli.commands import app
from tuning.cli.flags import normalized
from tuning.cli.fms import as_command
from tuning.errors import TuningError


def main(*, has_command: bool = True) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name from a config may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        words = normalized(sys.argv[1:])
        app(words if has_command else as_command(words, _flags_of("prepare")), prog_name="tuning")
    except TuningError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)


def _flags_of(command: str) -> set[str]:
    group: Any = typer.main.get_command(app)
    return {"--help", *(flag for one in group.commands[command].params for flag in one.opts + one.secondary_opts)}
