"""Which executor suits the settings and the amount of data, and how long its workers stay."""

import math
import multiprocessing
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from tuning.cache.errands import Executor
from tuning.spec.settings import ProcessorConfig

# Less data than this is done before a worker would have started.
BYTES_PER_WORKER = 2 << 20
# A stream's workers stay for the whole run, and these outrun any training.
_STREAM_WORKERS = 8
# Where torchrun and accelerate, deepspeed, and mpirun say how many ranks they have started on this machine.
_RANKS_ON_THIS_MACHINE = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")


class Workforce:
    """Keeps one executor from one piece of work to the next, so that its workers start only once."""

    def __init__(self, settings: ProcessorConfig) -> None:
        self._settings = settings
        self._executor = Executor()
        self._holders = 0

    def suited_to(self, size: int) -> Executor:
        """Return the executor for `size` bytes of data. That is the present one, unless it is too small."""
        wanted = choose_executor(self._settings, size)
        if wanted.workers > self._executor.workers:
            self._executor.close()
            self._executor = wanted
        return self._executor

    @property
    def executor(self) -> Executor:
        """The executor that was chosen last."""
        return self._executor

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Keep any workers for the length of a block. They end with the outermost such block."""
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                self._executor.close()


def choose_executor(settings: ProcessorConfig, size: int) -> Executor:
    """The executor for `size` bytes of data."""
    if multiprocessing.current_process().daemon:  # A loader's worker may start no process.
        return Executor()
    if settings.executor == "ray":
        from tuning.cache.cluster import Cluster

        return Cluster(settings.num_proc)
    if size < 2 * BYTES_PER_WORKER or settings.num_proc == 1:
        return Executor()
    from tuning.cache.pool import Pool

    usual = _own_cores()
    if settings.streaming:  # A stream leaves a core to the training process.
        usual = min(max(1, usual - 1), _STREAM_WORKERS)
    workers = min(settings.num_proc or usual, math.ceil(size / BYTES_PER_WORKER))
    # In the training process, a stream's handlers would hold up every operation of the model for Python's lock.
    return Pool(workers) if workers > 1 or settings.streaming else Executor()


def _own_cores() -> int:
    """This rank's share of the machine's cores."""
    import loky

    cores = int(loky.cpu_count())
    for name in _RANKS_ON_THIS_MACHINE:
        if name in os.environ:
            return max(1, cores // int(os.environ[name]))
    # srun may have bound each task to its share already, so it is the job's cores that are divided. It writes the
    # tasks of all machines, as in "8(x3),4", and the first number is the greatest.
    if tasks := re.match(r"\d+", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        job_cores = int(os.environ.get("SLURM_CPUS_ON_NODE", cores))
        return max(1, min(cores, job_cores // int(tasks[0])))
    return cores
