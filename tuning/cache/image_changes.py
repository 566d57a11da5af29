"""Notice that the image files of a cached chunk have moved or changed.

Only the handlers can tell which files those are, so they are no part of a chunk's first key. Where they have changed,
the chunk gets a second key that includes the changes.
"""

from concurrent.futures import ThreadPoolExecutor

from tuning.cache.chunk_file import CachedChunk
from tuning.cache.receipts import Receipts
from tuning.transform.images.files import current_digest, location

_READERS = 8


def image_changes(cached: CachedChunk, receipts: Receipts) -> list[str]:
    """Return the present paths or digests of the chunk's image files, if they differ from those it was made with."""
    uses = cached.image_files
    if not uses:
        return []
    places = cached.places()
    paths = [location(use.name, places[use.row].file) for use in uses]
    if paths != [use.path for use in uses]:
        return paths
    digests = receipts.digests("images", paths, _read_digests)
    if digests != [use.digest for use in uses]:
        return digests
    return []


def keep_image_digests(cached: CachedChunk, receipts: Receipts, read_at: int) -> None:
    """Keep a receipt for the image files of a chunk that was made just now, after the time `read_at`."""
    uses = cached.image_files
    digests = {use.path: use.digest for use in uses}
    receipts.digests("images", [use.path for use in uses], lambda paths: [digests[path] for path in paths], read_at)


def _read_digests(paths: list[str]) -> list[str]:
    with ThreadPoolExecutor(_READERS) as threads:
        return list(threads.map(current_digest, paths))
