"""The report in words, for the terminal and the page alike."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from tuning.errors import listed
from tuning.report.plan import Report

_UNITS = {"rows": "rows", "tokens": "tokens", "trained_tokens": "trained tokens"}
ESTIMATES = "~ marks an estimate: from a stream's first window, or for an epoch too long to count."


def dataset_rows(report: Report, name: str) -> Iterator[tuple[str, str]]:
    entry = report["datasets"][name]
    rows, count = entry["rows"], _counter(entry["estimated"])
    yield "Shape", f"{entry['shape']}, {entry['why']}"
    yield "Columns", ", ".join(f"{role}: {column!r}" for role, column in entry["columns"].items())
    yield "Trains", entry["trains"] + f"; stops at {listed(entry['stop_tokens'])}" * bool(entry["stop_tokens"])
    yield "Rows read", count(rows["read"])
    parts = {"to train": rows["train"], "held out": rows["validation"]}
    parts |= {"unused": rows["unused"]} if rows["unused"] else {}
    parts |= {f"dropped {reason}": number for reason, number in rows["dropped"].items()}
    yield from ((f"  {label}", f"{count(number)} ({number / rows['read']:.1%})") for label, number in parts.items())
    if entry["examples_cut"] or entry["trained_tokens_lost"]:
        lost = count(entry["trained_tokens_lost"])
        yield "Cut", f"{count(entry['examples_cut'])} examples; {lost} trained tokens lost"
    if entry["examples_dropped"]:
        yield "Also dropped", f"{count(entry['examples_dropped'])} examples of rows that were kept"
    if entry["lengths"]:
        share = entry["trained_tokens"] / entry["tokens"]
        yield "Tokens", f"{count(entry['tokens'])}, of which {count(entry['trained_tokens'])} trained ({share:.1%})"
        yield from [("Images", count(entry["images"]))] * bool(entry["images"])
        yield "Lengths", ", ".join(f"{label} {length:,}" for label, length in entry["lengths"].items())
        yield from _epoch_rows(report, entry)


def _epoch_rows(report: Report, entry: Report) -> Iterator[tuple[str, str]]:
    epoch, about = entry["epoch"], "~" * report["epoch"]["estimated"]
    asked, unit = entry["share_asked"], _UNITS[report["sampling_unit"]]
    yield "Share asked for", "none: by its size" if asked is None else f"{asked:.1%} of {unit}"
    yield "Share delivered", ", ".join(f"{about}{epoch['shares'][key]:.1%} of {label}" for key, label in _UNITS.items())
    yield "In an epoch", f"{about}{epoch['passes']:,.2f} passes, {_examples(epoch, about)}"


def epoch_line(report: Report) -> str:
    epoch = report["epoch"]
    count, about = _counter(epoch["estimated"]), "~" * epoch["estimated"]
    return (
        f"An epoch has {_examples(epoch, about)}: {count(epoch['tokens'])} tokens, {count(epoch['trained_tokens'])} "
        f"trained. That is {count(epoch['steps'])} steps at a global batch of {epoch['batch_size']:,}."
    )


def has_estimates(report: Report) -> bool:
    return any(part["estimated"] for part in (report["epoch"], *report["datasets"].values()))


def match_lines(entry: Report, limit: int) -> list[str]:
    lines = [
        f"{_place(match)} is dropped {match['reason']}: see {_place(match['matches'])}"
        + f", {match['words']!r}" * bool(match["words"])
        for match in entry["matches"][:limit]
    ]
    return lines + ["More are in --json, and all in an export's dropped.jsonl."] * (len(entry["matches"]) > limit)


def _place(place: Report) -> str:
    unit = "line" if "line" in place else "row"
    return from_here(f"{place['file']}, {unit} {place[unit]}")


def from_here(place: str) -> str:
    """Without the working folder."""
    return place.removeprefix(f"{Path.cwd()}{os.sep}")


def _examples(epoch: Report, about: str) -> str:
    fill = epoch["pack_fill"]
    return f"{about}{epoch['examples']:,} " + ("examples" if fill is None else f"packs, {about}{fill:.1%} full")


def _counter(is_estimate: bool) -> Callable[[int], str]:
    return ("~{:,}" if is_estimate else "{:,}").format
