"""The file locks of a sweep's folder and of its blocks. The system frees a lock if its process dies."""

import errno
import warnings
from collections.abc import Callable
from pathlib import Path

import filelock

from rsjax.core import InputError, RsjaxWarning

_UNWRITABLE = errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT
_SECONDS_BETWEEN_LOOKS = 0.2


def take(path: Path, seconds: float = 0) -> filelock.BaseFileLock | None:
    """The lock at `path`, now held, or None if another process keeps it for that long.

    Without `flock`, filelock would take the file's existence for the lock, and the file outlives a killed process.
    """
    lock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=seconds)
    except filelock.Timeout:
        return None
    except OSError as error:
        if error.errno in _UNWRITABLE:
            raise
        raise InputError(
            f"{path.parent} cannot be locked: {error.strerror}. Choose a folder on a file system that supports flock, "
            "or have this one mounted with it."
        ) from None
    return lock


def wait_for(path: Path, give_up: Callable[[], bool] = lambda: False) -> filelock.BaseFileLock | None:
    """A block's lock, once its holder lets go, or None if `give_up` comes first. A wait is announced."""
    if (lock := take(path)) is None:
        warnings.warn(
            f"waiting for another process to let go of {path}. A job of an earlier run stops within moments; if it is "
            "suspended, resume or cancel it.",
            RsjaxWarning,
            stacklevel=2,
        )
    while lock is None and not give_up():
        lock = take(path, _SECONDS_BETWEEN_LOOKS)
    return lock
