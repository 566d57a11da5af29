"""Write one Parquet file of an export. A worker may do that, so this imports nothing of the catalog."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

from tuning.cache.gathering import BatchPlan

# For tokens, a dictionary and statistics take half as long again and save little.
_PARQUET_OPTIONS = {"use_dictionary": ["dataset"], "write_statistics": False, "write_batch_size": 1 << 16}


class WrittenShard(NamedTuple):
    examples: int
    sha256: str


class ShardErrand(NamedTuple):
    """A file to write, with a row group for each of one or more batches."""

    file: Path
    """Its folder must exist. A node that doesn't share that folder thus fails, and writes nothing astray."""
    plans: Iterable[BatchPlan]

    def run(self) -> WrittenShard:
        """Gather and write the batches. Only one is in memory at a time."""
        batches = (plan.gather() for plan in self.plans)
        batch = next(batches)
        examples = 0
        with pq.ParquetWriter(self.file, batch.schema, **_PARQUET_OPTIONS) as writer:
            while batch is not None:
                writer.write_batch(batch)
                examples += len(batch)
                batch = next(batches, None)
        with self.file.open("rb") as file:
            return WrittenShard(examples, hashlib.file_digest(file, "sha256").hexdigest())

    def describe(self) -> str:
        return f"writing {self.file.parent.name}/{self.file.name}"
