"""The report in a terminal. All of it is `Text`, so that nothing in the data is taken for markup."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tuning.errors import printable
from tuning.report.examples import Decoded, Piece, Shown
from tuning.report.plan import Report
from tuning.report.table import ESTIMATES, dataset_rows, epoch_line, has_estimates, match_lines

_OPEN, _CLOSE = "\u27e6", "\u27e7"
_VISIBLE = str.maketrans({"\n": "\u21b5\n", _OPEN: r"\u27e6", _CLOSE: r"\u27e7"})
_MATCHES = 5
_PIPED_WIDTH = 120


def print_report(report: Report, examples: list[Shown]) -> None:
    """The warnings come last, where they stay on the screen."""
    console = Console(highlight=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    if examples:
        console.print(Text(f"{_OPEN}Trained text{_CLOSE} stands in brackets, and \u21b5 is a line break.\n", "italic"))
    for example in examples:
        _print_example(console, example)
    for name, entry in report["datasets"].items():
        console.print(_line(name, "bold"))
        console.print(_table(report, name), soft_wrap=False)
        console.print(*map(_line, match_lines(entry, _MATCHES)), sep="\n", end="\n\n" if entry["matches"] else "\n")
    console.print(_line(epoch_line(report) + f" {ESTIMATES}" * has_estimates(report), "bold"))
    for warning in report["warnings"]:
        console.print(_line(f"warning: {warning['dataset']}: {warning['message']}", "yellow"))


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _table(report: Report, name: str) -> Table:
    table = Table(show_header=False, box=None, padding=(0, 0, 0, 2))
    table.add_column(style="dim", overflow="fold")
    table.add_column(overflow="fold")
    for cells in dataset_rows(report, name):
        table.add_row(*map(_line, cells))
    return table


def _print_example(console: Console, example: Shown) -> None:
    console.print(_line(example.title, "bold"))
    for document in example.documents:
        console.print(
            _line(f"--- {document.place}: {document.tokens:,} tokens, {document.trained_tokens:,} trained", "cyan")
        )
        console.print(_masked(document))
    console.print()


def _masked(document: Decoded) -> Text:
    text, was_trained = Text(), False
    for piece in [*document.pieces, Piece("", False, False)]:
        if piece.is_trained != was_trained:
            text.append(_CLOSE if was_trained else _OPEN, "green")
        style = ("green" if piece.is_trained else "dim") + " reverse" * piece.is_special
        text.append(printable(piece.text).translate(_VISIBLE), style)
        was_trained = piece.is_trained
    return text
