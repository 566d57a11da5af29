"""Keeps the cache of streamed chunks to a few windows."""

import threading
import weakref
from contextlib import suppress
from pathlib import Path

from tuning.cache.folder import STREAMED, Cache
from tuning.cache.store import ExampleStore


class BoundedCache:
    """Keeps the windows that this process holds, and one more for each dataset, which other ranks may still need."""

    def __init__(self, parent: Cache, dataset_count: int) -> None:
        self.cache = Cache(parent.folder / STREAMED, evicts=True)
        self._dataset_count = dataset_count
        self._held: weakref.WeakSet[ExampleStore] = weakref.WeakSet()
        self._lock = threading.Lock()

    def hold(self, store: ExampleStore, *, has_new_files: bool) -> None:
        """Keep a window's files for as long as its store lives. If they are new, make room for them."""
        with self._lock:
            self._held.add(store)
            if has_new_files:
                self._delete_oldest()

    def _delete_oldest(self) -> None:
        held = {path for store in self._held for path in store.files}
        spare = self._dataset_count * max(len(store.files) for store in self._held)
        with suppress(OSError):  # Another rank is at it too.
            newest_first = sorted(set(self.cache.files()) - held, key=_time_written, reverse=True)
            for path in newest_first[spare:]:
                path.unlink(missing_ok=True)


def _time_written(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0
