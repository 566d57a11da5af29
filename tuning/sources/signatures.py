"""Tell without reading a local file that it is as it was in an earlier run.

A program can put a file's modification time back, but not its change time (ctime), which the system sets at every
write. A file that is replaced gets another inode too. That holds only on some file systems, and only once the clock has
moved on: a second write within the same tick gets the same time.
"""

import os
import sys
from pathlib import Path

from tuning.files import is_remote

# These keep a true ctime. FAT, SMB, read-only images and most of what is mounted through FUSE make one up.
_LOCAL_SYSTEMS = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
_NETWORK_SYSTEMS = {"beegfs", "ceph", "gpfs", "lustre", "nfs", "nfs4", "wekafs"}
_SECOND = 10**9
# The kernel's clock for files ticks at least a hundred times a second.
_SHORT_WAIT = _SECOND // 10
# This is for times in whole seconds, and for those of a server, whose clock may be a little behind ours.
_LONG_WAIT = 3 * _SECOND

_system_of_device: dict[int, str] = {}


def signature(path: Path, read_at: int) -> str:
    """Return a text that changes whenever the file is written or replaced, or "" if there is none to be trusted.

    The file's content is read no earlier than `read_at`, which is a time as `time.time_ns` gives it.
    """
    if sys.platform != "linux" or is_remote(path):
        return ""
    try:
        status, system = _status_and_system(path)
    except (OSError, ValueError):
        return ""
    if system not in _LOCAL_SYSTEMS and system not in _NETWORK_SYSTEMS:
        return ""
    has_fine_clock = system in _LOCAL_SYSTEMS and status.st_ctime_ns % _SECOND != 0
    wait = _SHORT_WAIT if has_fine_clock else _LONG_WAIT
    if status.st_ctime_ns + wait > read_at:
        return ""
    return f"{path.absolute()} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _status_and_system(path: Path) -> tuple[os.stat_result, str]:
    """Return a plain file's status and its file system's type. Only opening it makes NFS ask its server."""
    if not path.is_file():
        raise ValueError("it is no plain file")
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        if status.st_dev not in _system_of_device:
            _system_of_device[status.st_dev] = _file_system_of(file.fileno())
    return status, _system_of_device[status.st_dev]


def _file_system_of(descriptor: int) -> str:
    """Return the type of the file system that an open file is on, such as "ext4", or "" if Linux doesn't tell."""
    facts = Path(f"/proc/self/fdinfo/{descriptor}").read_text().split()
    mount = facts[facts.index("mnt_id:") + 1]
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        if line.startswith(f"{mount} "):
            return line.partition(" - ")[2].partition(" ")[0]
    return ""
