"""The report as one HTML page, with no script and nothing to fetch."""

from pathlib import Path

import jinja2

from tuning.errors import file_errors, printable
from tuning.files import retried
from tuning.report import details
from tuning.report.answers import WHAT_IS_WRONG, answers, warning_count
from tuning.report.examples import Shown
from tuning.report.grid import Grid
from tuning.report.plan import Report
from tuning.report.problems import Problem


def write_page(path: Path, report: Report, examples: list[Shown]) -> None:
    """Write the report and its examples to an HTML file."""
    # With many datasets, the warnings are several screens down.
    warning_line = f'{warning_count(report)}: see "{WHAT_IS_WRONG}" below.'
    values = {"report": report, "answers": answers(report), "warning_line": warning_line, "examples": examples}
    write_html(path, "page.html", details=details, **values)


def write_html(path: Path, template: str, **values: object) -> None:
    """Render one of the templates beside this file. Each value is escaped, so that data stays text."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    jinja = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, finalize=_visible)
    jinja.tests |= {"grid": lambda part: isinstance(part, Grid), "problem": lambda part: isinstance(part, Problem)}
    page = jinja.get_template(template).render(values)
    with file_errors(f"write {path}"):
        retried(path, lambda: path.write_bytes(page.encode()))


def _visible(value: object) -> object:
    """Escape the unprintable characters in each text that the page shows."""
    is_plain_text = isinstance(value, str) and not hasattr(value, "__html__")  # A macro's markup is ready already.
    return printable(str(value)) if is_plain_text else value
