"""The answer to "What will I train on?": the size of an epoch, a line for each dataset, and their shares."""

from collections.abc import Iterator

from tuning.errors import counted
from tuning.report.grid import Cell, Column, Grid, count_cell
from tuning.report.plan import Report
from tuning.report.wording import UNIT_LABELS, estimate_sign, examples_or_packs

_STAGES_PER_TABLE = 3


def overview(report: Report) -> Iterator[str | Grid]:
    """Yield the answer's paragraphs and tables. The report must have been given a batch size."""
    yield _epoch_line(report)
    yield _comparison(report)
    if len(report["datasets"]) > 1:
        yield _shares(report)
    yield from _stages(report)
    if any(part["estimated"] for part in [report["epoch"], *report["datasets"].values(), *report.get("schedule", [])]):
        yield "~ marks an estimate: from a stream's first window, or for an epoch too long to count."


def _epoch_line(report: Report) -> str:
    epoch = report["epoch"]
    about = estimate_sign(epoch)
    return (
        f"An epoch has {examples_or_packs(epoch, about)}: "
        f"{about}{epoch['tokens']:,} tokens, {about}{epoch['trained_tokens']:,} trained. "
        f"That is {about}{counted(epoch['steps'], 'step')} at a global batch of {epoch['batch_size']:,}."
    )


def _comparison(report: Report) -> Grid:
    columns = [
        Column("dataset", "text"),
        Column("shape", "text", is_optional=True),
        Column("rows to train"),
        Column("held out", is_optional=True),
        Column("dropped"),
        Column("tokens", is_optional=True),
        Column("trained tokens"),
        Column("passes"),
    ]
    lines = []
    for name, entry in report["datasets"].items():
        rows = entry["rows"]
        counts = [rows["train"], rows["validation"], sum(rows["dropped"].values())]
        counts += [entry["tokens"], entry["trained_tokens"]]
        cells = [count_cell(count, estimate_sign(entry)) for count in counts]
        passes = Cell(f"{estimate_sign(report['epoch'])}{entry['epoch']['passes']:,.2f}")
        lines.append([Cell(name), Cell(entry["shape"], tone="quiet"), *cells, passes])
    return Grid(columns, lines, "One pass over each dataset, and the number of passes in an epoch.")


def _shares(report: Report) -> Grid:
    """The shares that the weights ask for, those of the first epoch, and beside them those in a second unit."""
    unit, about = report["sampling_unit"], estimate_sign(report["epoch"])
    other_unit = "rows" if unit == "trained_tokens" else "trained_tokens"
    if not report["epoch"][other_unit]:  # Prompts have no trained tokens.
        other_unit = "tokens" if unit == "rows" else "rows"
    entries = list(report["datasets"].values())

    by_heading = {}
    if entries[0]["share_asked"] is not None:
        by_heading[f"{UNIT_LABELS[unit]} asked for"] = ("", [entry["share_asked"] for entry in entries])
    for one in (unit, other_unit):
        by_heading[f"{UNIT_LABELS[one]} delivered"] = (about, [entry["epoch"]["shares"][one] for entry in entries])
    largest = max(share for _, shares in by_heading.values() for share in shares)
    rows = []
    for at, name in enumerate(report["datasets"]):
        cells = [Cell(f"{sign}{shares[at]:.1%}", shares[at] / largest) for sign, shares in by_heading.values()]
        rows.append([Cell(name), *cells])

    caption = "Each dataset's share of an epoch."
    if entries[0]["share_asked"] is None:
        caption += " No weights ask for one, so it follows from the dataset's size."
    if "schedule" in report:
        caption += " The shares asked for are those of the first stage."
    return Grid([Column("dataset", "text"), *(Column(heading, "share") for heading in by_heading)], rows, caption)


def _stages(report: Report) -> Iterator[Grid]:
    """The shares in each stage of the schedule, under the step at which it starts. Many stages fill several tables."""
    schedule = report.get("schedule", [])
    caption = f"The share of the {UNIT_LABELS[report['sampling_unit']]} that the schedule asks for."
    for first in range(0, len(schedule), _STAGES_PER_TABLE):
        stages = schedule[first : first + _STAGES_PER_TABLE]
        columns = [Column("dataset", "text")]
        for stage in stages:
            heading = f"from step {estimate_sign(stage)}{stage['step']:,}"
            if stage["after_tokens"]:
                heading += f", after {stage['after_tokens']:,} tokens"
            columns.append(Column(heading, "share"))
        largest = max(share for stage in schedule for share in stage["shares"].values())
        rows = []
        for name in schedule[0]["shares"]:
            shares = [stage["shares"][name] for stage in stages]
            rows.append([Cell(name), *(Cell(f"{share:.1%}", share / largest) for share in shares)])
        yield Grid(columns, rows, caption)
