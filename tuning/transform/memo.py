"""A memory for results that are costly to work out, and that rows tend to share."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Memo(Generic[Result]):
    """Remembers results under keys that the caller chooses, where `functools.lru_cache` would use the arguments."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._results: OrderedDict[Hashable, Result] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], Result]) -> Result:
        """The result for this key, which is made now if it isn't known. A full memo forgets the one longest unused."""
        try:
            self._results.move_to_end(key)
        except KeyError:
            pass
        else:
            return self._results[key]
        result = self._results[key] = make()
        if len(self._results) > self._capacity:
            self._results.popitem(last=False)
        return result
