"""Read a pass through a source's chunks, starting at any of them."""

import itertools
import threading
from collections.abc import Iterator
from typing import NamedTuple

from tuning.shuffle import shuffled
from tuning.sources.parts import Part


class ChunkPosition(NamedTuple):
    """Where a chunk stands in a pass."""

    part: int = 0
    """The number of its part, counted in the shuffled order of the pass."""
    chunk: int = 0
    """Its number within that part."""
    bytes: int = 0
    """The bytes of the pass that come before it."""


class _Paused(NamedTuple):
    """A pass that was left off. Its next chunk has been taken already, to see that there is one."""

    shuffle_key: tuple[int, ...]
    position: ChunkPosition
    next_chunk: Part
    rest: Iterator[tuple[ChunkPosition, Part]]


class StreamReader:
    """A pass shuffles the source's parts, and reads each part from its start.

    To start inside a part, the chunks before must be read and skipped. So the reader stays open between calls, and
    going on from where the last call ended reads nothing twice.

    Each chunk is given as a part of its own. One that is a whole part anyway is left unread, for a worker to read.
    """

    def __init__(self, parts: list[Part], seed: int | None) -> None:
        self._parts = parts
        self._seed = seed
        self._paused: _Paused | None = None
        self._lock = threading.Lock()

    def take(
        self, shuffle_key: tuple[int, ...], start: ChunkPosition, count: int
    ) -> tuple[list[Part], ChunkPosition | None]:
        """Up to `count` chunks from `start` on, and the position of the next chunk unless the pass ends with these."""
        with self._lock:
            paused, self._paused = self._paused, None
            if paused and (paused.shuffle_key, paused.position) == (shuffle_key, start):
                taken, rest = [paused.next_chunk], paused.rest
            else:
                taken, rest = [], self._read(shuffle_key, start)
            taken += [chunk for _, chunk in itertools.islice(rest, count - len(taken))]
            following = next(rest, None)
            if following is None:
                return taken, None
            position, next_chunk = following
            self._paused = _Paused(shuffle_key, position, next_chunk, rest)
            return taken, position

    def _read(self, shuffle_key: tuple[int, ...], start: ChunkPosition) -> Iterator[tuple[ChunkPosition, Part]]:
        parts = [self._parts[number] for number in shuffled(len(self._parts), self._seed, "parts", *shuffle_key)]
        bytes_before = sum(part.size for part in parts[: start.part])
        for part_number, part in enumerate(parts[start.part :], start.part):
            bytes_within = 0
            chunks = [part] if part.is_one_chunk else map(Part.holding, part.chunks())
            for chunk_number, chunk in enumerate(chunks):
                if (part_number, chunk_number) >= (start.part, start.chunk):
                    # A part's size may be an estimate, which its chunks then must not overrun.
                    yield ChunkPosition(part_number, chunk_number, bytes_before + min(bytes_within, part.size)), chunk
                bytes_within += chunk.size
            bytes_before += part.size
