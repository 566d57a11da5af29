"""Which examples the current passes have drawn, by their digests. With these a pass can go on in data that has changed.

They take eight bytes for each example, which is too much for a cursor. A trainer keeps them in a file beside it.
"""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tuning.arrays import Mask
from tuning.errors import TuningError, described

Digests = NDArray[np.uint64]

NO_DIGESTS: Digests = np.empty(0, np.uint64)


class PassRecord(NamedTuple):
    """The digests of one dataset's training examples, as they stood in its pass. Equal examples are each listed."""

    gone: Digests
    """Those that the pass has drawn, and that an earlier change has since removed from the data."""
    done: Digests
    """Those that it had drawn before that change, and that are still in the data."""
    drawn: Digests
    """Those that it has drawn since."""
    waiting: Digests

    @property
    def left_out(self) -> Digests:
        """The examples that the pass's present window leaves out."""
        return np.concatenate([self.gone, self.done])

    @property
    def trained(self) -> Digests:
        return np.concatenate([self.gone, self.done, self.drawn])

    @property
    def examples(self) -> Digests:
        """All that the dataset had when the record was made."""
        return np.concatenate([self.done, self.drawn, self.waiting])


def name_of(digests: Digests) -> str:
    """Return a hash of some digests, which doesn't depend on their order."""
    return xxhash.xxh3_64_hexdigest(np.sort(digests).astype("<u8").tobytes())


def matched(digests: Digests, others: Digests) -> Mask:
    """Tell for each digest whether it has a partner among `others`. Each of those is partner to only one, the first."""
    order = np.argsort(digests, kind="stable")
    ours, theirs = digests[order], np.sort(others)
    equals_before = np.arange(len(ours)) - ours.searchsorted(ours, "left")
    partners = theirs.searchsorted(ours, "right") - theirs.searchsorted(ours, "left")
    has_partner = np.empty(len(ours), bool)
    has_partner[order] = equals_before < partners
    return has_partner


def write_records(path: Path, records: Mapping[int, PassRecord]) -> None:
    """Write the record of each dataset, by its key, as a NumPy archive."""
    arrays = {f"{key}.{part}": digests for key, record in records.items() for part, digests in record._asdict().items()}
    np.savez(path, allow_pickle=False, **arrays)


def read_record(path: Path | None, key: int) -> PassRecord | None:
    """Return the record of the dataset with this key, or None if there is no file or it has no such record."""
    if path is None or not path.exists():
        return None
    try:
        with np.load(path, allow_pickle=False) as archive:
            if f"{key}.drawn" not in archive:
                return None
            return PassRecord(*(archive[f"{key}.{part}"] for part in PassRecord._fields))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise TuningError(
            f"{path} is damaged. Resume from another checkpoint, or delete that file and set "
            f"`on_changed_data: restart`. {described(error)}"
        ) from error
