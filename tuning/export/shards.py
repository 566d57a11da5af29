"""Write one split of an export as Parquet files, which are called shards."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

from tuning.cache.errands import Executor, Pending
from tuning.cache.gathering import BatchPlan
from tuning.catalog.manifest import Shard
from tuning.export.shard_file import ShardErrand, WrittenShard
from tuning.export.staging import Stage

# A batch is about a million tokens.
BATCHES_PER_SHARD = 8


def usual_shards(plans: Iterable[BatchPlan]) -> Iterator[Iterable[BatchPlan]]:
    """Give the batches of each shard, where a shard has BATCHES_PER_SHARD of them. The last may have fewer."""
    rest = iter(plans)
    for first in rest:
        yield itertools.chain([first], itertools.islice(rest, BATCHES_PER_SHARD - 1))


def even_shards(plans: Iterable[BatchPlan], examples: int, count: int) -> Iterator[Iterable[BatchPlan]]:
    """Give the batches of each of `count` shards of nearly equal size, which have so many `examples` in all."""
    for _, group in itertools.groupby(_cut_at_shard_ends(plans, examples, count), key=lambda pair: pair[0]):
        yield (plan for _, plan in group)


def write_shards(shards: Iterable[Iterable[BatchPlan]], executor: Executor, stage: Stage, folder: str) -> list[Shard]:
    """Have the executor write each shard into a folder of the stage, and return their entries for the manifest."""
    (stage.folder / folder).mkdir()
    writing: deque[tuple[ShardErrand, Pending[WrittenShard]]] = deque()
    entries = []

    def finish_oldest() -> None:
        errand, pending = writing.popleft()
        written = executor.result_of(errand, pending)
        stage.done(errand.file)
        entries.append(Shard(file=f"{folder}/{errand.file.name}", examples=written.examples, sha256=written.sha256))

    for number, plans in enumerate(shards):
        if executor.workers:  # Otherwise each batch is planned as it is written, since its plan may hold its tokens.
            plans = list(plans)
        errand = ShardErrand(stage.folder / folder / f"ds_{number:05d}.parquet", plans)
        writing.append((errand, executor.send(errand)))
        if len(writing) > executor.in_flight:
            finish_oldest()
    while writing:
        finish_oldest()
    return entries


def _cut_at_shard_ends(plans: Iterable[BatchPlan], examples: int, count: int) -> Iterator[tuple[int, BatchPlan]]:
    """Cut the batches wherever one of `count` even shards ends, and yield each slice with its shard's number."""
    number = 0
    done = 0
    for plan in plans:
        rest = plan
        while len(rest):
            shard_end = examples * (number + 1) // count
            room = shard_end - done
            piece = rest[:room]
            rest = rest[room:]
            yield number, piece
            done += len(piece)
            if done == shard_end:
                number += 1
