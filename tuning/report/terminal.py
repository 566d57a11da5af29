"""Print the report in a terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tuning.report.answers import WHAT_IS_WRONG, answers, warning_count
from tuning.report.console import LEGEND, highlighted, line_of, make_console, print_grid, print_table, print_wrapped
from tuning.report.details import dataset_rows, match_lines
from tuning.report.examples import Shown
from tuning.report.grid import Grid
from tuning.report.plan import Report
from tuning.report.problems import Problem

_MATCHES_SHOWN = 5
_COLOURS = {"wrong": "red", "lost": "yellow", "notable": "cyan"}


def print_report(report: Report, examples: list[Shown]) -> None:
    """Print the answers, the examples, and each dataset's details. The last line, which stays in sight, sums up."""
    console = make_console()
    for answer in answers(report):
        _print_heading(console, answer.question)
        for part in answer.parts:
            if isinstance(part, Grid):
                print_grid(console, part)
            elif isinstance(part, Problem):
                _print_problem(console, part)
            else:
                print_wrapped(console, part)
            console.print()
    if examples:
        _print_heading(console, "What does the model see?")
        console.print(line_of(LEGEND, "italic"))
    for example in examples:
        _print_example(console, example)
    _print_heading(console, "How was each dataset read?")
    for name in report["datasets"]:
        _print_dataset(console, report, name)
    if report["warnings"]:
        console.print(line_of(f'{warning_count(report)}: see "{WHAT_IS_WRONG}" above.', "bold yellow"))
    else:
        console.print(line_of("No warnings.", "bold"))


def _print_heading(console: Console, heading: str) -> None:
    console.print(line_of(heading, "bold"))
    console.print(line_of("=" * len(heading), "dim"))


def _print_problem(console: Console, problem: Problem) -> None:
    print_wrapped(console, problem.heading, style=f"bold {_COLOURS[problem.severity]}")
    for cases in problem.cases:
        for message, datasets in cases.datasets_by_message.items():
            names = ", ".join(dict.fromkeys(datasets))
            case = Table.grid(padding=(0, 1, 0, 0))
            case.add_column()
            case.add_column(overflow="fold")
            case.add_row("  -", Text.assemble(line_of(f"{names}: " if names else "", "bold"), line_of(message)))
            print_table(console, case)
        if cases.remedy:
            print_wrapped(console, Text.assemble(("Fix: ", "green"), line_of(f"{cases.remedy}.")), indent=2)


def _print_example(console: Console, example: Shown) -> None:
    console.print(line_of(example.title, "bold"))
    for document in example.documents:
        heading = f"--- {document.place}: {document.tokens:,} tokens, {document.trained_tokens:,} trained"
        console.print(line_of(heading, "cyan"))
        console.print(highlighted(document.pieces))
    console.print()


def _print_dataset(console: Console, report: Report, name: str) -> None:
    console.print(line_of(name, "bold"))
    table = Table(show_header=False, box=None, padding=(0, 0, 0, 2))
    table.add_column(style="dim", overflow="fold")
    table.add_column(overflow="fold")
    for label, value in dataset_rows(report, name):
        table.add_row(line_of(label), line_of(value))
    print_table(console, table)
    for line in match_lines(report["datasets"][name], _MATCHES_SHOWN):
        console.print(line_of(f"  {line}"))
    console.print()
