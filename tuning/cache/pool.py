"""A pool of processes on this machine. loky's don't run the user's script again, and carry its functions."""

import gc
import importlib
import math
import multiprocessing.resource_tracker
import os
import shutil
import signal
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Future
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple

import loky
from loky.backend import resource_tracker

from tuning.cache.errands import Errand, Outcome, Pending, Result
from tuning.cache.folder import code_versions
from tuning.cache.job import Job
from tuning.cache.remote import JOBS_PER_WORKER, RETRIES, WORKER_ENVIRONMENT, Parcel, Remote, unpacked, work
from tuning.errors import TuningError, file_errors
from tuning.log import log
from tuning.transform.counts import Counts
from tuning.transform.document import Document

# Nearly every worker needs these, and a worker that starts early has the time.
_IMPORTED_AHEAD = ("pyarrow.parquet", "tokenizers", "tuning.sources.json_files", "tuning.sources.parsed")


class Pool(Remote):
    """Runs jobs on processes of this machine, which start with the first job unless they were started before."""

    def __init__(self, workers: int) -> None:
        super().__init__()
        self.workers = workers
        self.in_flight = JOBS_PER_WORKER * workers
        self._pool: Any = None
        self._is_exiting = False
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=True)
        if self._folder:
            self._folder.cleanup()
        self._pool = self._folder = None
        super().close()

    def start(self) -> None:
        with self._lock, _interrupts_held():
            if not self._pool:
                self._make_pool()

    def send(self, errand: Errand[Result]) -> Pending[Result]:
        return super().send(_FreeToMap(errand))

    def _share(self, data: bytes) -> object:
        path = self._own_folder() / uuid.uuid4().hex
        with _temporary_file_errors():
            path.write_bytes(data)
        return path

    def _own_folder(self) -> Path:
        with _temporary_file_errors():
            self._folder = self._folder or tempfile.TemporaryDirectory(prefix="tuning-")
        return Path(self._folder.name)

    def _fetcher(self) -> Callable[[Any], bytes]:
        return Path.read_bytes

    def _warm_up(self, parcel: Parcel, job: Job) -> None:
        for _ in range(self.workers - 1):
            self._start(_WarmUp(parcel, job.terms.use_fast_engine))

    def _start(self, errand: Errand[Result]) -> "Future[Outcome[Result]]":
        with self._lock, _interrupts_held():
            if self._is_exiting:
                raise CancelledError
            if self._pool:
                with suppress(BrokenExecutor):
                    return self._submit(errand)
                log.warning("a worker process died. Its chunks go to new ones")
            self._make_pool()
            return self._submit(errand)

    def _make_pool(self) -> None:
        self._pool = loky.ProcessPoolExecutor(
            self.workers, initializer=_set_up, initargs=(os.getpid(), self._own_folder()), env=WORKER_ENVIRONMENT
        )
        # Submitting anything would start the workers too. But loky replaces one that has grown much since its first
        # call, so that call should be the one that loads the tokenizer.
        self._pool._ensure_executor_running()
        # loky waits at exit for the jobs that are under way, before `atexit` runs. A later hook goes first.
        threading._register_atexit(_close_at_exit, weakref.ref(self), os.getpid())  # type: ignore[attr-defined]

    def _submit(self, errand: Errand[Result]) -> "Future[Outcome[Result]]":
        future: Future[Outcome[Result]] = self._pool.submit(work, code_versions(), errand)
        return future

    def _finish(self, future: "Future[Outcome[Result]]", errand: Errand[Result]) -> Outcome[Result]:
        """Wait for an errand. One worker's death fails all that are under way, so such a one is started again."""
        for _ in range(RETRIES):
            if not isinstance(future.exception(), BrokenExecutor):
                break
            future = self._start(errand)
        if isinstance(future.exception(), BrokenExecutor):
            raise TuningError(
                f"workers died {RETRIES + 1} times at {errand.describe()}. If memory ran out, lower `num_proc`. "
                "To see where a handler crashes, set it to 1."
            )
        return future.result()


class _FreeToMap(NamedTuple, Generic[Result]):
    """An errand that may map the whole cache, which loky would take for a leak and answer with a new worker."""

    errand: Errand[Result]

    def run(self) -> Result:
        loky.process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
        return self.errand.run()

    def describe(self) -> str:
        return self.errand.describe()


class _WarmUp(NamedTuple):
    """An errand that loads a recipe and its engines in a worker that has no job yet."""

    parcel: Parcel
    use_fast_engine: bool

    def run(self) -> None:
        unpacked(self.parcel).encoder.engines.encode([Document("a")], Counts(), use_fast_engine=self.use_fast_engine)

    def describe(self) -> str:
        return "loading the tokenizer"


def _temporary_file_errors() -> AbstractContextManager[None]:
    return file_errors("write a temporary file for the workers", "Make room, or set TMPDIR.")


def _close_at_exit(reference: "weakref.ref[Pool]", owner: int) -> None:
    if os.getpid() == owner and (pool := reference()):  # A forked process inherits the hook.
        pool._is_exiting = True
        pool.close()


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Hold back Ctrl-C. A worker that starts meanwhile inherits that, so the signal reaches only this process."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    for tracker in (resource_tracker, multiprocessing.resource_tracker):  # Starting either would lift the hold.
        tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _set_up(parent: int, folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent, folder), daemon=True).start()
    gc.set_threshold(100_000)  # A chunk makes many objects, and few cycles.
    for module in _IMPORTED_AHEAD:
        importlib.import_module(module)


def _end_with(parent: int, folder: Path) -> None:
    """End this worker when its parent is gone. One that was killed can't end its workers, or remove its folder."""
    while os.getppid() == parent:
        time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
