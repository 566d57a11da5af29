"""The command line: flags in, text out."""

import sys

from tuning.cli.commands import app
from tuning.cli.flags import normalized
from tuning.errors import TuningError


def main() -> None:
    try:
        app(normalized(sys.argv[1:]), prog_name="tuning")
    except TuningError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
