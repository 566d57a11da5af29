"""Write an export: staged first, then swapped in with the manifest last."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tuning.errors import TuningError, file_errors
from tuning.export.manifest import FOLDERS, MANIFEST, VERSION, Manifest, Shard, holds_manifest, sha256
from tuning.processor import DataProcessor
from tuning.sequence import ExampleSequence

# A batch is about a million tokens.
BATCHES_PER_SHARD = 128

_PARTS = (*FOLDERS.values(), "tokenizer")


def write_export(data: DataProcessor, folder: Path, epochs: int) -> Manifest:
    with file_errors(f"write the export to {folder}"):
        _refuse_to_replace_others(folder)
        _refuse_to_write_among_data(folder, data)
        sequences = {split: data.sequence(split) for split in data.splits}
        with _staged(folder) as stage:
            manifest = _write(data, sequences, stage, epochs)
            (stage / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return manifest


def _refuse_to_replace_others(folder: Path) -> None:
    for name in () if holds_manifest(folder) else (*_PARTS, MANIFEST):
        if (folder / name).exists():
            raise TuningError(f"{folder / name} is no part of a whole export. Move it, or choose another --output-dir.")


def _refuse_to_write_among_data(folder: Path, data: DataProcessor) -> None:
    """The next run would take the export for the data."""
    for dataset in data.config.datasets:
        for path in (Path(path).expanduser() for path in dataset.data_paths + dataset.validation_paths):
            if folder.resolve().is_relative_to(path.resolve()):
                raise TuningError(f"{folder} is within the data at {path}. Choose an --output-dir outside it.")


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """A folder to write in, whose content replaces the export in `folder` if all goes well."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".staging-", dir=folder) as stage:
            yield Path(stage)
            _swap(Path(stage), folder)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _swap(stage: Path, folder: Path) -> None:
    for name in _PARTS:
        if (folder / name).exists():
            (folder / name).rename(stage / f"old-{name}")
        if (stage / name).exists():
            (stage / name).rename(folder / name)
    (stage / MANIFEST).replace(folder / MANIFEST)


def _write(data: DataProcessor, sequences: dict[str, ExampleSequence], stage: Path, epochs: int) -> Manifest:
    sizes: dict[str, list[int]] = {split: [] for split in FOLDERS}
    shards: dict[str, list[Shard]] = {split: [] for split in FOLDERS}
    for split, sequence in sequences.items():
        batches = _batches(sequence, epochs if split == "train" else 1, sizes[split])
        shards[split] = list(_write_shards(batches, stage, FOLDERS[split]))
    data.tokenizer.save_pretrained(stage / "tokenizer")
    return Manifest(
        format="tuning-export",
        version=VERSION,
        **data.settings.model_dump(include={"seed", "shuffle", "packing"}),
        max_seq_length=data.max_seq_length,
        vocabulary=data.encoder.vocabulary_digest,
        chat_template=data.tokenizer.chat_template,
        eos_token=data.tokenizer.eos_token,
        stop_tokens=data.stop_tokens,
        epochs=sizes["train"],
        shards=shards,
        datasets={dataset.config.name: dataset.tally.summary() for dataset in data.opened},
    )


def _batches(sequence: ExampleSequence, epochs: int, sizes: list[int]) -> Iterator[pa.RecordBatch]:
    """Adds each epoch's number of examples to `sizes`."""
    position = sequence.mix.start()
    for _ in range(epochs):
        yield from sequence.next_epoch(position)
        sizes.append(position.drawn - sum(sizes))


def _write_shards(batches: Iterable[pa.RecordBatch], stage: Path, name: str) -> Iterator[Shard]:
    (stage / name).mkdir()
    rest = iter(batches)
    for number, first in enumerate(rest):
        file = f"{name}/ds_{number:05d}.parquet"
        with pq.ParquetWriter(stage / file, first.schema) as writer:
            for batch in itertools.chain([first], itertools.islice(rest, BATCHES_PER_SHARD - 1)):
                writer.write_batch(batch)
        yield Shard(file=file, examples=pq.read_metadata(stage / file).num_rows, sha256=sha256(stage / file))
