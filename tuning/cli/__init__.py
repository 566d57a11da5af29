"""The command line: flags in, text out."""

import io
import sys

from tuning.cli.commands import app
from tuning.cli.flags import normalized
from tuning.errors import TuningError


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name from a config may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(normalized(sys.argv[1:]), prog_name="tuning")
    except TuningError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
