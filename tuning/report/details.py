"""All that the report says of one dataset, in words, for the terminal and the page alike."""

from collections.abc import Iterator

from tuning.errors import counted, listed
from tuning.report.plan import Report
from tuning.report.wording import UNIT_LABELS, estimate_sign, examples_or_packs, from_here
from tuning.transform.examples import SIDES
from tuning.transform.tasks import TASKS


def dataset_rows(report: Report, name: str) -> Iterator[tuple[str, str]]:
    """Yield the lines of one dataset's table, each as a label and a value."""
    entry = report["datasets"][name]
    yield from _shape_lines(entry)
    yield from _row_count_lines(entry)
    yield from _loss_lines(entry)
    if entry["lengths"]:  # A dataset without examples has no lengths, and no part in an epoch.
        yield from _token_lines(report, entry)
        yield from _share_lines(report, entry)


def _shape_lines(entry: Report) -> Iterator[tuple[str, str]]:
    """Yield the lines that say how a dataset was read, and what of it is trained."""
    yield "Shape", f"{entry['shape']}, {entry['why']}"
    yield "Columns", ", ".join(f"{role}: {column!r}" for role, column in entry["columns"].items())
    trains = entry["trains"].removeprefix("on ")
    if entry["stop_tokens"]:
        trains += f"; stops at {listed(entry['stop_tokens'])}"
    yield "Trains", trains


def _row_count_lines(entry: Report) -> Iterator[tuple[str, str]]:
    """Yield the number of rows that were read, and under it what became of them."""
    rows = entry["rows"]
    about = estimate_sign(entry)
    yield "Rows read", f"{about}{rows['read']:,}"
    outcomes = {"to train": rows["train"], "held out": rows["validation"]}
    if rows["unused"]:
        outcomes["unused"] = rows["unused"]
    for reason, number in rows["dropped"].items():
        outcomes[f"dropped {reason}"] = number
    for label, number in outcomes.items():
        yield f"  {label}", f"{about}{number:,} ({number / rows['read']:.1%})"


def _loss_lines(entry: Report) -> Iterator[tuple[str, str]]:
    """Yield the lines on examples that were cut or dropped, if there are any."""
    about = estimate_sign(entry)
    cut = entry["examples_cut"]
    lost = entry["trained_tokens_lost"]
    if cut:
        yield "Cut", f"{about}{counted(cut, 'example')}, by {about}{counted(entry['tokens_cut'], 'token')}"
    if lost:
        yield "Lost to length", f"{about}{counted(lost, 'trained token')}"
    if entry["examples_dropped"]:
        yield "Also dropped", f"{about}{entry['examples_dropped']:,} examples or pieces, whose rows gave others too"


def _token_lines(report: Report, entry: Report) -> Iterator[tuple[str, str]]:
    """Yield the lines on a dataset's tokens, images and lengths."""
    about = estimate_sign(entry)
    tokens = entry["tokens"]
    trained = entry["trained_tokens"]
    yield "Tokens", f"{about}{tokens:,}, of which {about}{trained:,} trained ({trained / tokens:.1%})"
    if entry["images"]:
        yield "Images", f"{about}{entry['images']:,}"
    if entry["before_cut"]:
        yield "If too long", entry["before_cut"]["on_long_row"]
    lengths = ", ".join(f"{label} {length:,}" for label, length in entry["lengths"].items())
    if TASKS[report.get("task", "sft")].sequences == SIDES:
        lengths += ", for the two sequences of a pair together"
    yield "Lengths as trained", lengths


def _share_lines(report: Report, entry: Report) -> Iterator[tuple[str, str]]:
    """Yield the lines on a dataset's part in an epoch."""
    epoch = entry["epoch"]
    about = estimate_sign(report["epoch"])
    if entry["share_asked"] is None:
        yield "Share asked for", "none: by its size"
    else:
        yield "Share asked for", f"{entry['share_asked']:.1%} of {UNIT_LABELS[report['sampling_unit']]}"
    shares = [f"{about}{epoch['shares'][unit]:.1%} of {label}" for unit, label in UNIT_LABELS.items()]
    yield "Share delivered", ", ".join(shares)
    yield "In an epoch", f"{about}{epoch['passes']:,.2f} passes, {examples_or_packs(epoch, about)}"


def match_lines(entry: Report, limit: int) -> list[str]:
    """Describe up to `limit` of the rows that a dataset dropped because they match another row."""
    lines = []
    for match in entry["matches"][:limit]:
        line = f"{_place(match)} is dropped {match['reason']}: see {_place(match['matches'])}"
        if "similarity" in match:
            line += f", with a similarity of {match['similarity']:.2f}"
        if match.get("words"):
            line += f", {match['words']!r}"
        lines.append(line)
    if len(entry["matches"]) > limit:
        lines.append("More are in --json, and all in an export's dropped.jsonl.")
    return lines


def _place(place: Report) -> str:
    unit = "line" if "line" in place else "row"
    return from_here(f"{place['file']}, {unit} {place[unit]}")
