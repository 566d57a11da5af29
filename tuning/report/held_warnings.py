"""Keep warnings out of the log while a report is made, so that each is shown once: in the report."""

import logging
from typing import Any, Self

from tuning.findings import Finding
from tuning.log import log

LOGGED = "logged"
"""The code of a warning that is about no one dataset, and was only ever a line of the log."""

# The warning with this code is first guessed from the sizes of files. If the report lacks it, the guess was wrong.
_FORESEEN = "many_passes"


class HeldWarnings:
    """Holds back the warnings that are logged within a block, and at its end logs those that weren't shown.

    So if the block fails, all of them are logged, and may explain the error.
    """

    def __init__(self) -> None:
        self._records: list[logging.LogRecord] = []

    def __enter__(self) -> Self:
        log.addFilter(self._hold)
        return self

    def __exit__(self, *error: object) -> None:
        log.removeFilter(self._hold)
        for record in self._records:
            log.handle(record)

    def missing_from(self, report: dict[str, Any]) -> list[dict[str, str]]:
        """Return the held warnings that the report lacks, in the form of its own."""
        return [_finding_of(record).as_json() for record in self._records_missing_from(report)]

    def forget_those_in(self, report: dict[str, Any]) -> None:
        """Forget the warnings that this report has shown."""
        self._records = self._records_missing_from(report)

    def _hold(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        self._records.append(record)
        return False

    def _records_missing_from(self, report: dict[str, Any]) -> list[logging.LogRecord]:
        """Return the held records that the report lacks.

        A stream repeats a warning as its counts grow. Only the last of those repeats is returned.
        """
        shown = {(warning["dataset"], warning["code"]) for warning in report["warnings"]}
        missing = {}
        for record in self._records:
            finding = _finding_of(record)
            if (finding.dataset, finding.code) not in shown and finding.code != _FORESEEN:
                missing[finding.dataset, finding.code, finding.subject] = record
        return list(missing.values())


def _finding_of(record: logging.LogRecord) -> Finding:
    message = record.getMessage()
    return getattr(record, "finding", Finding(LOGGED, "", message, subject=message))
