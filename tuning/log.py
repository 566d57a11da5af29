"""The package's logger. Its announcements reach stderr even in a program that never set up logging."""

import logging
import os
import sys

from tuning.errors import printable


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print("warning: " * (record.levelno >= logging.WARNING) + record.getMessage(), file=sys.stderr)


def _made_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


# Every rank prepares the same data and would say the same things.
SPEAKS = os.environ.get("RANK", "0") == "0"

log = logging.getLogger("tuning")
log.addHandler(_Stderr())
log.addFilter(_made_printable)
log.setLevel(logging.INFO if SPEAKS else logging.ERROR)
