"""A Ray cluster. Results go to the cache, which all nodes must share."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import Any

from tuning.cache.errands import Errand, Outcome, Result
from tuning.cache.folder import code_versions
from tuning.cache.remote import JOBS_PER_WORKER, RETRIES, WORKER_ENVIRONMENT, Remote, work
from tuning.errors import TuningError, described


class Cluster(Remote):
    """Runs jobs as Ray tasks. It connects to Ray with the first job."""

    spans_machines = True

    def __init__(self, most_workers: int | None) -> None:
        super().__init__()
        self._most_workers = most_workers
        self.workers = 1
        self.in_flight = JOBS_PER_WORKER
        self._tasks: dict[Future[Any], Any] = {}

    def close(self) -> None:
        while self._tasks:
            self._ray.cancel(self._tasks.popitem()[1])
        super().close()

    def note_redone(self, problem: str, *, was_reported_written: bool = False) -> None:
        if was_reported_written:
            self.warn_once("Ray's workers write files that don't appear here. `cache_dir` must be on shared storage")
        super().note_redone(problem)

    @cached_property
    def _ray(self) -> Any:
        try:
            import ray
        except ImportError as error:
            raise TuningError("`executor: ray` needs Ray. Install this package with its extra `ray`.") from error
        try:
            if not ray.is_initialized():
                ray.init(include_dashboard=False)
        except (OSError, ValueError, RuntimeError) as error:
            raise TuningError(f"can't start or join Ray. Check RAY_ADDRESS. {described(error)}") from error
        return ray

    @cached_property
    def _task(self) -> Any:
        return self._ray.remote(num_cpus=1, max_retries=RETRIES)(_work)

    def _share(self, data: bytes) -> object:
        return self._ray.put(data)

    def _fetcher(self) -> Callable[[Any], bytes]:
        return _get

    def _start(self, errand: Errand[Result]) -> "Future[Outcome[Result]]":
        cores = self._cores()
        self.in_flight = self._most_workers or JOBS_PER_WORKER * cores
        self.workers = min(self.in_flight, cores)
        task = self._task.remote(code_versions(), errand)
        future: Future[Outcome[Result]] = task.future()
        self._tasks[future] = task
        return future

    def _cores(self) -> int:
        """The cluster's cores at this moment. Nodes come and go."""
        return max(1, int(self._ray.cluster_resources().get("CPU", 0)))

    def _finish(self, future: "Future[Outcome[Result]]", errand: Errand[Result]) -> Outcome[Result]:
        try:
            return future.result()
        except self._ray.exceptions.RayError as error:
            raise TuningError(
                f"Ray failed at {errand.describe()}. Check that each node has this package, and "
                f"enough memory. {described(getattr(error, 'cause', error))}"
            ) from error
        finally:
            self._tasks.pop(future, None)


def _get(reference: Any) -> bytes:
    import ray

    return bytes(ray.get(reference))


def _work(versions: list[str], errand: Errand[Result]) -> Outcome[Result]:
    os.environ.update(WORKER_ENVIRONMENT)
    return work(versions, errand)
