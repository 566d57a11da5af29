"""What a run's ledger shows: the loss of each dataset over time, the steps that spiked, and the hardest rows.

A ledger may have billions of rows, so it is read a file at a time.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tuning.errors import TuningError, described
from tuning.report.ledger_files import FOLDER, SCHEMA, ledger_files
from tuning.sources.places import LineCounter, Place

Entry = dict[str, Any]
"""A row of the ledger."""

_MOST_POINTS = 200
_MOST_SPIKES = 5
_ROWS_PER_SPIKE = 3
_HARDEST_ROWS = 10
# A step is compared with so many on either side of it.
_NEIGHBOURS = 10
# It has spiked if it lies above their median by this share of that, and by this many times their usual deviation.
_SPIKE_SHARE = 0.15
_SPIKE_DEVIATIONS = 5


class _Sums:
    """The summed loss and the trained tokens of some documents."""

    def __init__(self) -> None:
        self.documents = 0
        self.trained_tokens = 0
        self._loss = 0.0
        self._tokens_with_loss = 0

    def add(self, group: Entry) -> None:
        self.documents += group["count_all"]
        self.trained_tokens += group["trained_tokens_sum"]
        if group["summed_loss_sum"] is not None:
            self._loss += group["summed_loss_sum"]
            self._tokens_with_loss += group["trained_tokens_sum"]

    @property
    def loss(self) -> float | None:
        """The mean loss of a token. It is None if the ledger has none."""
        return self._loss / self._tokens_with_loss if self._tokens_with_loss else None


def make_run_report(folder: Path, step: int | None) -> dict[str, Any]:
    """Return the report on the run whose output folder this is. With `step`, it lists all that this step trained."""
    files = ledger_files(folder)
    if not files:
        raise TuningError(
            f"{folder / FOLDER} has no files. Name the output folder of a run that has trained for a minute, or has "
            "saved a checkpoint, and that doesn't have `ledger: false`."
        )
    first, last = _steps_of(files[0]).start, _steps_of(files[-1]).stop - 1
    steps_per_point = math.ceil((last - first + 1) / _MOST_POINTS)

    by_step: defaultdict[int, _Sums] = defaultdict(_Sums)
    by_dataset: defaultdict[str, _Sums] = defaultdict(_Sums)
    points: defaultdict[str, defaultdict[int, _Sums]] = defaultdict(lambda: defaultdict(_Sums))
    hardest: list[Entry] = []
    for table in map(_read, files):
        for group in _groups(table):
            end_of_point = min(last, group["step"] + (first - 1 - group["step"]) % steps_per_point)
            for sums in (by_step[group["step"]], by_dataset[group["dataset"]], points[group["dataset"]][end_of_point]):
                sums.add(group)
        hardest = _hardest(hardest + _candidates(table))

    step_losses = {number: sums.loss for number, sums in sorted(by_step.items()) if sums.loss is not None}
    report = {
        "first_step": first,
        "last_step": last,
        "datasets": {name: _dataset_entry(by_dataset[name], points[name]) for name in sorted(by_dataset)},
        "spikes": [_spike(files, *spike) for spike in _find_spikes(step_losses)],
        "hardest": hardest,
    }
    if step is not None:
        if step not in by_step:
            raise TuningError(f"the ledger has the steps from {first:,} to {last:,}, and not step {step:,}.")
        report["step"] = {"step": step, "loss": by_step[step].loss, "rows": _rows_of_step(files, step)}
    _count_missing_lines(entries_in(report))
    return report


def entries_in(report: dict[str, Any]) -> list[Entry]:
    """Return all the ledger's rows that a report lists."""
    lists = [spike["rows"] for spike in report["spikes"]] + [report["hardest"], report.get("step", {}).get("rows", [])]
    return [entry for entries in lists for entry in entries]


def _count_missing_lines(entries: list[Entry]) -> None:
    """Give each entry the line that a stream had no time to count, if its file is still there."""
    lines = LineCounter()
    for entry in entries:
        offset, number = entry.pop("from_byte"), entry.pop("line_from_byte")
        if offset is not None:
            with suppress(TuningError):
                entry["line"] = lines.number(Place(entry["file"], "line", number, offset))


def _steps_of(file: Path) -> range:
    _, first, last, _ = file.stem.split("-")
    return range(int(first), int(last) + 1)


def _read(file: Path) -> pa.Table:
    try:
        table = pq.ParquetFile(file).read()
    except (OSError, pa.ArrowException) as error:
        raise TuningError(f"can't read {file}: {described(error)}") from error
    if (table.schema.metadata or {}).get(b"version") != SCHEMA.metadata[b"version"]:
        raise TuningError(f"{file} is a ledger of another format version. Upgrade tuning to read it.")
    return table


def _groups(table: pa.Table) -> list[Entry]:
    """Return the sums of each step and dataset."""
    table = table.append_column("summed_loss", pc.multiply(table["loss"], table["trained_tokens"]))
    sums = [("summed_loss", "sum"), ("trained_tokens", "sum"), ([], "count_all")]
    groups: list[Entry] = table.group_by(["step", "dataset"], use_threads=False).aggregate(sums).to_pylist()
    return groups


def _dataset_entry(sums: _Sums, points: dict[int, _Sums]) -> dict[str, Any]:
    curve = [{"step": step, "loss": own.loss} for step, own in sorted(points.items()) if own.loss is not None]
    return {"documents": sums.documents, "trained_tokens": sums.trained_tokens, "loss": sums.loss, "curve": curve}


def _rank(loss: float) -> float:
    """A loss that is no number is worse than any other."""
    return math.inf if math.isnan(loss) else loss


def _candidates(table: pa.Table) -> list[Entry]:
    """Return enough of a file's hardest documents to hold its hardest rows, though a row may be there many times."""
    known = table.filter(table["loss"].is_valid())
    ranks = pc.if_else(pc.is_nan(known["loss"]), math.inf, known["loss"])
    hardest_first = pc.array_sort_indices(ranks.combine_chunks(), order="descending")
    entries: list[Entry] = known.take(hardest_first[: 100 * _HARDEST_ROWS]).to_pylist()
    return entries


def _hardest(entries: list[Entry]) -> list[Entry]:
    """Return the hardest examples, each once, at the step at which it was hardest."""
    distinct: dict[tuple[str, str], Entry] = {}
    for entry in sorted(entries, key=lambda entry: -_rank(entry["loss"])):
        distinct.setdefault((entry["dataset"], entry["digest"]), entry)
    return list(distinct.values())[:_HARDEST_ROWS]


def _find_spikes(losses: dict[int, float]) -> list[tuple[int, float, float]]:
    """Return the worst steps that lie far above their neighbours, each with its loss and the usual one."""
    return sorted(_spikes(losses), key=lambda spike: spike[2] - _rank(spike[1]))[:_MOST_SPIKES]


def _spikes(losses: dict[int, float]) -> Iterator[tuple[int, float, float]]:
    values = list(losses.values())
    for at, (step, loss) in enumerate(losses.items()):
        before = list(filter(math.isfinite, values[max(0, at - _NEIGHBOURS) : at]))
        if not before:  # The first step is usually the highest, and that is no spike.
            continue
        around = before + list(filter(math.isfinite, values[at + 1 : at + 1 + _NEIGHBOURS]))
        middle = statistics.median(around)
        # While the loss is still falling, a step must also stand out from those before it.
        usual = max(middle, statistics.median(before))
        if _rank(loss) <= usual * (1 + _SPIKE_SHARE):
            continue
        deviation = statistics.median(abs(value - middle) for value in around)
        if _rank(loss) > usual + _SPIKE_DEVIATIONS * deviation:
            yield step, loss, usual


def _spike(files: list[Path], step: int, loss: float, usual: float) -> dict[str, Any]:
    """Describe a spike, with the rows that added most to the loss beyond the usual."""
    rows = [row for row in _rows_of_step(files, step) if row["loss"] is not None and _rank(row["loss"]) > usual]
    rows.sort(key=lambda row: (usual - _rank(row["loss"])) * row["trained_tokens"])
    return {"step": step, "loss": loss, "usual": usual, "rows": rows[:_ROWS_PER_SPIKE]}


def _rows_of_step(files: list[Path], step: int) -> list[Entry]:
    tables = [_read(file) for file in files if step in _steps_of(file)]
    return [entry for table in tables for entry in table.filter(pc.equal(table["step"], step)).to_pylist()]
