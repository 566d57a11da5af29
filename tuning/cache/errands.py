"""What every executor can do, and the one that does it in the calling process. No executor changes a result."""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

from tuning.cache.job import Job, Report
from tuning.log import log
from tuning.transform.recipe import Recipe

Result = TypeVar("Result", covariant=True)


class Errand(Protocol[Result]):
    """Some work that can be sent to another process."""

    def run(self) -> Result:
        """Do the work. It may be done more than once."""

    def describe(self) -> str:
        """Say what the work is on, in a message."""


class Outcome(NamedTuple, Generic[Result]):
    """How some work went. What failed in a worker is done again by its caller, which then raises any error itself."""

    result: Result | None = None
    problem: str = ""
    """Why a worker gave no result."""


class Pending(NamedTuple, Generic[Result]):
    """Work that is under way."""

    is_done: Callable[[], bool]
    wait: Callable[[], Outcome[Result]]


def finished(result: Result | None) -> Pending[Result]:
    """Return work that has ended already."""
    return Pending(lambda: True, lambda: Outcome(result))


class Executor:
    """Runs jobs and errands. This one does so at once, in the calling process."""

    workers = 0
    """The number of other processes that it runs them in."""
    in_flight = 0
    """The most that it has under way at a time."""
    spans_machines = False
    _has_warned = False

    def submit(self, recipe: Recipe, job: Job) -> Pending[Report]:
        """Have a job's chunks put into the cache."""
        return finished(job.run(recipe))

    def send(self, errand: Errand[Result]) -> Pending[Result]:
        """Have an errand run."""
        return finished(errand.run())

    def result_of(self, errand: Errand[Result], pending: Pending[Result]) -> Result:
        """Wait for an errand that was sent. If its worker failed, it is run here."""
        result, problem = pending.wait()
        if result is None:
            result = errand.run()
            self.note_redone(problem)
        return result

    def start(self) -> None:
        """Start any workers now, so that they are ready for the first job."""

    def unload(self) -> None:
        """Have any workers give back the memory that jobs took, now that no more are coming."""

    def close(self) -> None:
        """Give up any workers and their jobs. The executor may be used again."""

    def note_redone(self, problem: str, *, was_reported_written: bool = False) -> None:
        """Learn that the caller had to do a worker's work, and could."""
        if problem:
            self.warn_once(f"a worker failed at what this process could do ({problem})")

    def warn_once(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"{cause}, so this process does that work itself, which is slower")
