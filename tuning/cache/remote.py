"""What a process pool and Ray have in common: a recipe is sent once, and a bounded number of jobs are under way."""

import gc
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import cache, lru_cache
from pickle import loads
from typing import Any, Generic, NamedTuple

import cloudpickle
import pyarrow as pa

from tuning.cache import by_value
from tuning.cache.errands import Errand, Executor, Outcome, Pending, Result
from tuning.cache.folder import code_versions
from tuning.cache.job import Job, Report
from tuning.errors import described
from tuning.transform.recipe import Recipe

WORKER_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    **dict.fromkeys(("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # Arrow's own allocator couldn't use the memory that the others have freed.
}
JOBS_PER_WORKER = 3
RETRIES = 3


class Parcel(NamedTuple):
    """Where a worker finds a recipe. The encoder travels apart, since it is large and all datasets share it."""

    fetch: Callable[[Any], bytes]
    """Gives the bytes that are shared under a name."""
    encoder: Any
    """The name under which the encoder is shared."""
    recipe: Any
    """The name under which the rest of the recipe is shared."""


class _SentJob(NamedTuple):
    """A job as an errand."""

    parcel: Parcel
    job: Job

    def run(self) -> Report:
        return self.job.run_in_worker(unpacked(self.parcel))

    def describe(self) -> str:
        return self.job.describe()


class _Plain(NamedTuple, Generic[Result]):
    """An errand that needs no recipe. Such errands come after all jobs, so each first frees its worker's recipes."""

    errand: Errand[Result]

    def run(self) -> Result:
        _unload_recipes()
        return self.errand.run()

    def describe(self) -> str:
        return self.errand.describe()


class _Nothing:
    """An empty errand. Sending it wraps it in `_Plain`, which frees a worker's recipes."""

    def run(self) -> None:
        pass

    def describe(self) -> str:
        return "freeing their memory"


class Remote(Executor, ABC):
    """An executor whose jobs run in other processes. A recipe that can't be sent there has its jobs run here."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._shared_encoder: object = None
        self._parcels: dict[int, Parcel | None] = {}
        """The parcel of each recipe, by its `id`. It is None for a recipe that can't be sent."""
        self._recent: deque[Future[Any]] = deque()

    def submit(self, recipe: Recipe, job: Job) -> Pending[Report]:
        with self._lock:
            is_first = id(recipe) not in self._parcels
            if is_first:
                self._parcels[id(recipe)] = self._parcel(recipe)
            if parcel := self._parcels[id(recipe)]:
                pending = self._send(_SentJob(parcel, job))
                if is_first:
                    self._warm_up(parcel, job)
                return pending
        return super().submit(recipe, job)

    def send(self, errand: Errand[Result]) -> Pending[Result]:
        return self._send(_Plain(errand))

    def _send(self, errand: Errand[Result]) -> Pending[Result]:
        with self._lock:
            while len(self._recent) >= self.in_flight:
                wait([self._recent.popleft()])
            future = self._start(errand)
            self._recent.append(future)
        return Pending(future.done, cache(lambda: self._finish(future, errand)))

    def unload(self) -> None:
        if self._parcels:
            for _ in range(self.workers):
                self.send(_Nothing())

    def close(self) -> None:
        self._shared_encoder = None
        self._parcels = {}
        self._recent = deque()

    def _parcel(self, recipe: Recipe) -> Parcel | None:
        try:
            modules = {step.handler.function.__module__ for step in recipe.steps if not step.handler.is_built_in}
            rest = by_value.dumps(replace(recipe, encoder=None), modules)  # type: ignore[arg-type]
            with recipe.encoder.lock:
                encoder = None if self._shared_encoder else cloudpickle.dumps(recipe.encoder)
        except Exception as error:
            self.warn_once(f"a handler or the tokenizer can't be sent to workers ({described(error)})")
            return None
        if encoder:
            self._shared_encoder = self._share(encoder)
        return Parcel(self._fetcher(), self._shared_encoder, self._share(rest))

    def _warm_up(self, parcel: Parcel, job: Job) -> None:
        """Have the other workers load a recipe while they wait for the layout, which its first job will choose."""

    @abstractmethod
    def _share(self, data: bytes) -> object:
        """Put the data where workers can get it, and return its name there."""

    @abstractmethod
    def _fetcher(self) -> Callable[[Any], bytes]:
        """The function that a worker calls with such a name, to get the data."""

    @abstractmethod
    def _start(self, errand: Errand[Result]) -> "Future[Outcome[Result]]":
        """Have a worker call `work`."""

    @abstractmethod
    def _finish(self, future: "Future[Outcome[Result]]", errand: Errand[Result]) -> Outcome[Result]:
        """Wait for an errand that was started."""


def work(versions: list[str], errand: Errand[Result]) -> Outcome[Result]:
    """Run an errand in a worker, which must have these `versions` of the code. An error is only reported."""
    try:
        if versions != code_versions():
            return Outcome(problem="it has other versions of tuning, transformers, tokenizers, jinja2 or pyarrow")
        return Outcome(errand.run())
    except Exception as error:
        return Outcome(problem=described(error))


def unpacked(parcel: Parcel) -> Recipe:
    """The recipe in a parcel. A worker loads each part of it once."""
    recipe: Recipe = _loaded(parcel.fetch, parcel.recipe)
    return replace(recipe, encoder=_loaded(parcel.fetch, parcel.encoder))


def _unload_recipes() -> None:
    """Free a worker's tokenizers and engines, which are most of its memory, for work that needs none."""
    if _loaded.cache_info().currsize:
        _loaded.cache_clear()
        gc.collect()
        pa.system_memory_pool().release_unused()


@lru_cache(maxsize=32)
def _loaded(fetch: Callable[[Any], bytes], name: Any) -> Any:
    return loads(fetch(name))
