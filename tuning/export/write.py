"""Write an export."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tuning.errors import TuningError, file_errors
from tuning.export.manifest import FOLDERS, MANIFEST, VERSION, Manifest, Shard, holds_manifest, sha256
from tuning.export.staging import PARTS, Stage, staged
from tuning.files import as_path, identity, kind_of
from tuning.processor import DataProcessor
from tuning.sequence import ExampleSequence

# A batch is about a million tokens. Shards are encoded side by side, and each is in memory meanwhile.
BATCHES_PER_SHARD = 8
_WRITERS = min(4, os.cpu_count() or 1)


def write_export(data: DataProcessor, folder: Path, epochs: int) -> Manifest:
    with file_errors(f"write the export to {folder}"):
        _refuse_to_replace_others(folder)
        _refuse_to_write_among_data(folder, data)
        sequences = {split: data.sequence(split) for split in data.splits}
        with staged(folder) as stage:
            manifest = _write(data, sequences, stage, epochs)
            (stage.folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return manifest


def _refuse_to_replace_others(folder: Path) -> None:
    for name in () if holds_manifest(folder) else (*PARTS, MANIFEST):
        if kind_of(folder / name):
            raise TuningError(f"{folder / name} is no part of a whole export. Move it, or choose another --output-dir.")


def _refuse_to_write_among_data(folder: Path, data: DataProcessor) -> None:
    """The next run would take the export for the data."""
    for dataset in data.config.datasets:
        for path in map(as_path, dataset.data_paths + dataset.validation_paths):
            if Path(identity(folder)).is_relative_to(identity(path)):
                raise TuningError(f"{folder} is within the data at {path}. Choose an --output-dir outside it.")


def _write(data: DataProcessor, sequences: dict[str, ExampleSequence], stage: Stage, epochs: int) -> Manifest:
    sizes: dict[str, list[int]] = {split: [] for split in FOLDERS}
    shards: dict[str, list[Shard]] = {split: [] for split in FOLDERS}
    for split, sequence in sequences.items():
        batches = _batches(sequence, epochs if split == "train" else 1, sizes[split])
        shards[split] = list(_write_shards(batches, stage, FOLDERS[split]))
    data.tokenizer.save_pretrained(stage.folder / "tokenizer")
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


def _write_shards(batches: Iterable[pa.RecordBatch], stage: Stage, name: str) -> Iterator[Shard]:
    (stage.folder / name).mkdir()
    rest = iter(batches)
    writing: deque[Future[Shard]] = deque()
    with ThreadPoolExecutor(_WRITERS) as threads:
        for number, shard in enumerate(iter(lambda: list(itertools.islice(rest, BATCHES_PER_SHARD)), [])):
            if len(writing) == _WRITERS:
                yield writing.popleft().result()
            writing.append(threads.submit(_write_shard, shard, stage, f"{name}/ds_{number:05d}.parquet"))
        yield from (future.result() for future in writing)


def _write_shard(batches: list[pa.RecordBatch], stage: Stage, name: str) -> Shard:
    file, examples = stage.folder / name, sum(map(len, batches))
    # For tokens, a dictionary and statistics take half as long again and save little.
    options = {"use_dictionary": ["dataset"], "write_statistics": False, "write_batch_size": 1 << 16}
    with pq.ParquetWriter(file, batches[0].schema, **options) as writer:
        while batches:
            writer.write_batch(batches.pop(0))
    shard = Shard(file=name, examples=examples, sha256=sha256(file))
    stage.done(file)
    return shard
