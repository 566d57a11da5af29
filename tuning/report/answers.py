"""The report as answers to the user's questions, in their order. The terminal and the page both show these."""

from typing import NamedTuple

from tuning.errors import counted
from tuning.report.grid import Grid
from tuning.report.limits import limits
from tuning.report.overview import overview
from tuning.report.plan import Report
from tuning.report.problems import Problem, group_warnings

WHAT_IS_WRONG = "What is wrong?"


class Answer(NamedTuple):
    """A question, and the paragraphs, tables and problems that answer it. The first is a paragraph that sums it up."""

    question: str
    parts: list[str | Grid | Problem]


def answers(report: Report) -> list[Answer]:
    """Return the answers. The report must have been given a batch size."""
    problems = group_warnings(report["warnings"])
    summary = "The checks found nothing."
    if problems:
        summary = f"{warning_count(report)}, the worst first." if len(problems) > 1 else f"{warning_count(report)}."
        if any(entry["estimated"] for entry in report["datasets"].values()):
            summary += " For a stream, the numbers here are of its first rows only."
    return [
        Answer("What will I train on?", list(overview(report))),
        Answer(WHAT_IS_WRONG, [summary, *problems]),
        Answer("What length should I use?", list(limits(report))),
    ]


def warning_count(report: Report) -> str:
    """Say how many warnings there are, as in "13 warnings of 4 kinds"."""
    warnings = report["warnings"]
    kinds = len({warning["code"] for warning in warnings})
    if kinds == len(warnings):
        return counted(len(warnings), "warning")
    return f"{len(warnings):,} warnings of {counted(kinds, 'kind')}"
