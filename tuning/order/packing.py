"""Pack examples by best fit decreasing: from the longest to the shortest, each goes where it leaves the least room."""

import bisect

import numpy as np

from tuning.arrays import Ints

# Examples are packed in groups of about this many. Larger groups fill packs no better, and take longer.
GROUP = 10_000


def pack(lengths: Ints, capacity: int) -> Ints:
    """For each length, the number of its pack. Packs are numbered in the order of their first members."""
    first_members = np.empty(len(lengths), np.int64)
    for group in np.array_split(np.arange(len(lengths)), max(1, round(len(lengths) / GROUP))):
        first_members[group] = group[_first_members(lengths[group], capacity)]
    return np.unique(first_members, return_inverse=True)[1]


def _first_members(lengths: Ints, capacity: int) -> Ints:
    """For each length, the lowest index in its pack."""
    count = len(lengths)
    openers = [0] * count  # While packing, a pack is known by the index that opened it.
    # Each pack is the one number `room * count + opener`, which sorts by the room that is left, and faster than a pair.
    packs: list[int] = []
    needs = (lengths.astype(np.int64) * count).tolist()
    for index in np.argsort(-lengths, kind="stable").tolist():
        tightest = bisect.bisect_left(packs, needs[index])
        chosen = packs.pop(tightest) if tightest < len(packs) else capacity * count + index
        openers[index] = chosen % count
        bisect.insort(packs, chosen - needs[index])
    _, first_members, pack_numbers = np.unique(openers, return_index=True, return_inverse=True)
    return first_members[pack_numbers]
