"""Draw text, tables and documents in a terminal. All of it is rich's `Text`, so that no data is taken for markup."""

import math
import os

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tuning.errors import printable
from tuning.report.examples import Piece
from tuning.report.grid import Cell, Column, Grid

# These double square brackets enclose trained text.
_OPEN = "\u27e6"
_CLOSE = "\u27e7"
# A line break is shown as an arrow. The same brackets in the data are escaped, so that they can't mislead.
_VISIBLE = str.maketrans({"\n": "\u21b5\n", _OPEN: r"\u27e6", _CLOSE: r"\u27e7"})
LEGEND = f"{_OPEN}Trained text{_CLOSE} stands in brackets, and \u21b5 is a line break.\n"

_PIPED_WIDTH = 120
_GAP = 2
# A table gives up its optional columns before its names get fewer characters than this.
_ROOM_FOR_NAMES = 20
_STYLES = {"plain": "", "quiet": "dim", "strong": "bold", "alarming": "yellow"}
# Blocks from empty to full, in eighths: upright ones, and ones that grow to the right.
_UPRIGHT = " \u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588"
_LYING = " \u258f\u258e\u258d\u258c\u258b\u258a\u2589\u2588"
_AS_ASCII = str.maketrans(_UPRIGHT + _LYING, " ..::||##" + " ---====#")


def make_console() -> Console:
    """Return a console as wide as the terminal, or as $COLUMNS says. Other output gets a fixed width."""
    console = Console(highlight=False, soft_wrap=True)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = _PIPED_WIDTH
    return console


def line_of(text: str, style: str = "") -> Text:
    """Return a text that is shown as it is, whatever it holds."""
    return Text(printable(text), style)


def print_wrapped(console: Console, text: str | Text, indent: int = 0, style: str = "") -> None:
    """Print a paragraph that breaks between words, with all its lines indented."""
    whole = line_of(text, style) if isinstance(text, str) else text
    for line in whole.wrap(console, max(1, console.width - indent), overflow="fold"):
        line.rstrip()
        console.print(Text(" " * indent) + line)


def print_table(console: Console, table: Table) -> None:
    """Print a table, without the spaces that would fill up its lines."""
    for segments in console.render_lines(table, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line)


def print_grid(console: Console, grid: Grid) -> None:
    """Print a table that fits the console. Numbers are never broken: headings and long names are."""
    if grid.caption:
        print_wrapped(console, grid.caption, style="italic")
    names = [grid.columns[0].heading, *(row[0].text for row in grid.rows)]
    name_width = min(max(cell_len(printable(name)) for name in names), console.width // 3)
    drawn = _drawn_columns(console, grid)
    if _room_for_names(console, grid, drawn) < min(name_width, _ROOM_FOR_NAMES):
        grid = grid.without_optional_columns()
        drawn = _drawn_columns(console, grid)
    spare = _room_for_names(console, grid, drawn) - name_width

    table = Table(box=None, padding=(0, _GAP, 0, 0), pad_edge=False, header_style="dim")
    table.add_column(line_of(grid.columns[0].heading), width=max(8, name_width + min(spare, 0)), overflow="fold")
    for column, cells in zip(grid.columns[1:], drawn, strict=True):
        width = _least_width(column, cells)
        if 0 < cell_len(column.heading) - width <= spare:
            spare -= cell_len(column.heading) - width
            width = cell_len(column.heading)
        is_number = column.kind == "number"
        table.add_column(
            line_of(column.heading), justify="right" if is_number else "left", width=width, overflow="fold"
        )
    for row, *cells in zip(grid.rows, *drawn, strict=True):
        table.add_row(line_of(row[0].text, _STYLES[row[0].tone]), *cells)
    print_table(console, table)


def _room_for_names(console: Console, grid: Grid, drawn: list[list[Text]]) -> int:
    """The width that is left for the first column, if each of the others is as narrow as it can be."""
    widths = map(_least_width, grid.columns[1:], drawn)
    return console.width - sum(width + _GAP for width in widths)


def _least_width(column: Column, cells: list[Text]) -> int:
    return max(*(cell.cell_len for cell in cells), *map(cell_len, column.heading.split()))


def _drawn_columns(console: Console, grid: Grid) -> list[list[Text]]:
    """Draw the cells of each column but the first."""
    columns = []
    for at, column in list(enumerate(grid.columns))[1:]:
        cells = [row[at] for row in grid.rows]
        if column.kind == "share":
            text_width, bar_width = max(len(cell.text) for cell in cells), min(20, console.width // 8)
            drawn = [_share(cell, text_width, bar_width) for cell in cells]
        elif column.kind == "picture":
            drawn = list(map(_picture, cells))
        else:
            drawn = [line_of(cell.text, _STYLES[cell.tone]) for cell in cells]
        if console.options.ascii_only:
            for text in drawn:
                text.plain = text.plain.translate(_AS_ASCII)
        columns.append(drawn)
    return columns


def _share(cell: Cell, text_width: int, bar_width: int) -> Text:
    full, eighths = divmod(math.ceil(cell.share * bar_width * 8), 8)
    bar = (_LYING[-1] * full + _LYING[eighths]).ljust(bar_width)[:bar_width]
    colour = "yellow" if cell.tone == "alarming" else "blue"
    return Text.assemble((cell.text.rjust(text_width), _STYLES[cell.tone]), " ", (bar, colour))


def _picture(cell: Cell) -> Text:
    text = Text("".join(_UPRIGHT[min(8, math.ceil(height * 8))] for height in cell.heights), "blue")
    if cell.alarming_from is not None:
        text.stylize("yellow", cell.alarming_from)
    return text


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
