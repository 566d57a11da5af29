"""Print the report in a terminal. All of it is rich's `Text`, so that nothing in the data is taken for markup."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tuning.errors import printable
from tuning.report.examples import Piece, Shown
from tuning.report.plan import Report
from tuning.report.table import ESTIMATES, dataset_rows, epoch_line, has_estimates, match_lines, stage_lines

# These double square brackets enclose trained text.
_OPEN = "\u27e6"
_CLOSE = "\u27e7"
# A line break is shown as an arrow. The same brackets in the data are escaped, so that they can't mislead.
_VISIBLE = str.maketrans({"\n": "\u21b5\n", _OPEN: r"\u27e6", _CLOSE: r"\u27e7"})
LEGEND = f"{_OPEN}Trained text{_CLOSE} stands in brackets, and \u21b5 is a line break.\n"
_MATCHES_SHOWN = 5
_PIPED_WIDTH = 120


def print_report(report: Report, examples: list[Shown]) -> None:
    """Print the examples, a table for each dataset, the epoch, and last the warnings, which so stay on the screen."""
    console = make_console()
    if examples:
        console.print(line_of(LEGEND, "italic"))
    for example in examples:
        _print_example(console, example)
    for name in report["datasets"]:
        _print_dataset(console, report, name)
    summary = epoch_line(report)
    if has_estimates(report):
        summary += f" {ESTIMATES}"
    console.print(line_of(summary, "bold"))
    for line in stage_lines(report):
        console.print(line_of(line))
    for warning in report["warnings"]:
        console.print(line_of(f"warning: {warning['dataset']}: {warning['message']}", "yellow"))


def make_console() -> Console:
    console = Console(highlight=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


def line_of(text: str, style: str = "") -> Text:
    """Return a text that is shown as it is, whatever it holds."""
    return Text(printable(text), style)


def _print_dataset(console: Console, report: Report, name: str) -> None:
    console.print(line_of(name, "bold"))
    console.print(_table(report, name), soft_wrap=False)
    for line in match_lines(report["datasets"][name], _MATCHES_SHOWN):
        console.print(line_of(line))
    console.print()


def _table(report: Report, name: str) -> Table:
    table = Table(show_header=False, box=None, padding=(0, 0, 0, 2))
    table.add_column(style="dim", overflow="fold")
    table.add_column(overflow="fold")
    for label, value in dataset_rows(report, name):
        table.add_row(line_of(label), line_of(value))
    return table


def _print_example(console: Console, example: Shown) -> None:
    console.print(line_of(example.title, "bold"))
    for document in example.documents:
        heading = f"--- {document.place}: {document.tokens:,} tokens, {document.trained_tokens:,} trained"
        console.print(line_of(heading, "cyan"))
        console.print(highlighted(document.pieces))
    console.print()


def highlighted(pieces: list[Piece]) -> Text:
    """Return a document's text with its trained parts green and in brackets, and its special tokens reversed."""
    text = Text()
    was_trained = False
    for piece in pieces:
        if piece.is_trained != was_trained:
            text.append(_CLOSE if was_trained else _OPEN, "green")
        style = "green" if piece.is_trained else "dim"
        if piece.is_special:
            style += " reverse"
        text.append(printable(piece.text).translate(_VISIBLE), style)
        was_trained = piece.is_trained
    if was_trained:
        text.append(_CLOSE, "green")
    return text
