"""The report in words, for the terminal and the page alike."""

import os
from collections.abc import Iterator
from pathlib import Path

from tuning.errors import listed
from tuning.report.plan import Report

_UNIT_LABELS = {"rows": "rows", "tokens": "tokens", "trained_tokens": "trained tokens"}
ESTIMATES = "~ marks an estimate: from a stream's first window, or for an epoch too long to count."


def dataset_rows(report: Report, name: str) -> Iterator[tuple[str, str]]:
    """Yield the lines of one dataset's table, each as a label and a value."""
    entry = report["datasets"][name]
    yield from _shape_lines(entry)
    yield from _row_count_lines(entry)
    yield from _loss_lines(entry)
    if entry["lengths"]:  # A dataset without examples has no lengths, and no part in an epoch.
        yield from _token_lines(entry)
        yield from _share_lines(report, entry)


def _shape_lines(entry: Report) -> Iterator[tuple[str, str]]:
    """Yield the lines that say how a dataset was read, and what of it is trained."""
    yield "Shape", f"{entry['shape']}, {entry['why']}"
    yield "Columns", ", ".join(f"{role}: {column!r}" for role, column in entry["columns"].items())
    trains = entry["trains"]
    if entry["stop_tokens"]:
        trains += f"; stops at {listed(entry['stop_tokens'])}"
    yield "Trains", trains


def _row_count_lines(entry: Report) -> Iterator[tuple[str, str]]:
    """Yield the number of rows that were read, and under it what became of them."""
    rows = entry["rows"]
    about = _estimate_sign(entry)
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
    about = _estimate_sign(entry)
    cut = entry["examples_cut"]
    lost = entry["trained_tokens_lost"]
    if cut or lost:
        yield "Cut", f"{about}{cut:,} examples; {about}{lost:,} trained tokens lost"
    if entry["examples_dropped"]:
        yield "Also dropped", f"{about}{entry['examples_dropped']:,} examples of rows that were kept"


def _token_lines(entry: Report) -> Iterator[tuple[str, str]]:
    """Yield the lines on a dataset's tokens, images and lengths."""
    about = _estimate_sign(entry)
    tokens = entry["tokens"]
    trained = entry["trained_tokens"]
    yield "Tokens", f"{about}{tokens:,}, of which {about}{trained:,} trained ({trained / tokens:.1%})"
    if entry["images"]:
        yield "Images", f"{about}{entry['images']:,}"
    yield "Lengths", ", ".join(f"{label} {length:,}" for label, length in entry["lengths"].items())


def _share_lines(report: Report, entry: Report) -> Iterator[tuple[str, str]]:
    """Yield the lines on a dataset's part in an epoch."""
    epoch = entry["epoch"]
    about = _estimate_sign(report["epoch"])
    if entry["share_asked"] is None:
        yield "Share asked for", "none: by its size"
    else:
        yield "Share asked for", f"{entry['share_asked']:.1%} of {_UNIT_LABELS[report['sampling_unit']]}"
    shares = [f"{about}{epoch['shares'][unit]:.1%} of {label}" for unit, label in _UNIT_LABELS.items()]
    yield "Share delivered", ", ".join(shares)
    yield "In an epoch", f"{about}{epoch['passes']:,.2f} passes, {_examples_or_packs(epoch, about)}"


def epoch_line(report: Report) -> str:
    """Describe the size of an epoch, in examples, tokens and steps."""
    epoch = report["epoch"]
    about = _estimate_sign(epoch)
    return (
        f"An epoch has {_examples_or_packs(epoch, about)}: "
        f"{about}{epoch['tokens']:,} tokens, {about}{epoch['trained_tokens']:,} trained. "
        f"That is {about}{epoch['steps']:,} steps at a global batch of {epoch['batch_size']:,}."
    )


def stage_lines(report: Report) -> list[str]:
    """Describe each stage of the schedule, with the step at which it starts."""
    lines = []
    for stage in report.get("schedule", []):
        shares = ", ".join(f"{name} {share:.1%}" for name, share in stage["shares"].items() if share)
        start = f"From step {_estimate_sign(stage)}{stage['step']:,}"
        if stage["after_tokens"]:
            start += f", after {stage['after_tokens']:,} tokens"
        lines.append(f"{start}: {shares} of the {_UNIT_LABELS[report['sampling_unit']]}.")
    return lines


def has_estimates(report: Report) -> bool:
    """Return whether any number in the report is an estimate."""
    parts = [report["epoch"], *report["datasets"].values(), *report.get("schedule", [])]
    return any(part["estimated"] for part in parts)


def match_lines(entry: Report, limit: int) -> list[str]:
    """Describe up to `limit` of the rows that a dataset dropped because they match another row."""
    lines = []
    for match in entry["matches"][:limit]:
        line = f"{_place(match)} is dropped {match['reason']}: see {_place(match['matches'])}"
        if match["words"]:
            line += f", {match['words']!r}"
        lines.append(line)
    if len(entry["matches"]) > limit:
        lines.append("More are in --json, and all in an export's dropped.jsonl.")
    return lines


def from_here(place: str) -> str:
    """Shorten a place that starts with a path, by removing the working folder from its start."""
    return place.removeprefix(f"{Path.cwd()}{os.sep}")


def _place(place: Report) -> str:
    unit = "line" if "line" in place else "row"
    return from_here(f"{place['file']}, {unit} {place[unit]}")


def _examples_or_packs(epoch: Report, about: str) -> str:
    """Say how many examples an epoch has or, with packing, how many packs and how full they are."""
    if epoch["pack_fill"] is None:
        return f"{about}{epoch['examples']:,} examples"
    return f"{about}{epoch['examples']:,} packs, {about}{epoch['pack_fill']:.1%} full"


def _estimate_sign(part: Report) -> str:
    """Return the sign that goes before each number of a dataset or an epoch: "~" for estimates, or else nothing."""
    return "~" if part["estimated"] else ""
