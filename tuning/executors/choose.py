"""Which executor suits the settings and the amount of data."""

import math
import multiprocessing
import os

from tuning.executors.job import Executor
from tuning.spec.config import ProcessorConfig

# Less data is done before a worker has started.
BYTES_PER_WORKER = 2 << 20


def choose_executor(settings: ProcessorConfig, size: int) -> Executor:
    if settings.executor == "ray":
        from tuning.executors.cluster import Cluster

        return Cluster(settings.num_proc)
    # A loader's worker may start no process.
    if size < 2 * BYTES_PER_WORKER or settings.num_proc == 1 or multiprocessing.current_process().daemon:
        return Executor()
    from tuning.executors.pool import Pool

    workers = min(settings.num_proc or _own_cores(), math.ceil(size / BYTES_PER_WORKER))
    # In the training process, a stream's handlers would hold up every operation of the model for Python's lock.
    return Pool(workers) if workers > 1 or settings.streaming else Executor()


def _own_cores() -> int:
    """The ranks of a machine share its cores."""
    import loky

    return max(1, int(loky.cpu_count()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
