"""A block's progress on disk, and the locks by which one process at a time holds a block or a sweep's folder.

A block has one state file, and one file of records for each stretch of episodes between saves. Records are written
before the state that counts them, and every file is replaced atomically. So a crash at any moment leaves a state and
all the records up to it. The system frees a lock if its process dies.
"""

import dataclasses
import errno
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

import filelock
import jax
import numpy as np

from rsjax.core import InputError, PyTree, RsjaxWarning
from rsjax.core.numerics import digest
from rsjax.io.archive import DamagedFileError, read_archive, write_archive
from rsjax.sweep import upgrade
from rsjax.sweep.cells import Block, Run

Arrays = dict[str, np.ndarray]

_STATE, _RECORDS, _VERSION = "rsjax checkpoint", "rsjax records", 1
_UNWRITABLE = errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT
_SECONDS_BETWEEN_TRIES = 0.2


@dataclasses.dataclass(frozen=True)
class CheckpointHeader:
    """A state file's header."""

    runs: Sequence[Run]  # As the folder numbers them.
    width: int
    ends: list[int]  # The last episode of each file of records.
    backends: list[str]  # The back ends that have played episodes.
    devices: list[str]  # The kinds of device that have.

    @property
    def episode(self) -> int:
        """The number of finished episodes."""
        return self.ends[-1]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The folder of one block."""

    folder: Path

    @classmethod
    def of(cls, root: Path, block: Block) -> Self:
        """The checkpoint of `block` in the sweep's folder `root`."""
        return cls(root / "checkpoints" / _folder_name(block.stored))

    @classmethod
    def all_in(cls, root: Path) -> list[Self]:
        """Every checkpoint in a sweep's folder that has been saved."""
        return [cls(path.parent) for path in sorted(root.glob("checkpoints/*/state.npz"))]

    @property
    def exists(self) -> bool:
        """Whether a state has been saved."""
        return (self.folder / "state.npz").exists()

    def save(self, header: CheckpointHeader, carry: PyTree, episodes: np.ndarray, records: Arrays) -> None:
        """Store the records [runs, episodes] made since the last save, and then the state."""
        self._save_records(header.runs, header.episode, episodes, records)
        state = {_name(path): np.asarray(leaf)[: len(header.runs)] for path, leaf in jax.tree.leaves_with_path(carry)}
        write_archive(self.folder / "state.npz", _STATE, _VERSION, vars(header), state)

    def _save_records(self, runs: Sequence[Run], end: int, episodes: np.ndarray, records: Arrays) -> None:
        arrays = {"episode": episodes, **{f"record/{name}": values for name, values in records.items()}}
        write_archive(self.folder / f"records-{end}.npz", _RECORDS, _VERSION, {"runs": runs}, arrays)

    def header(self) -> CheckpointHeader:
        """The header alone."""
        return self.read(with_arrays=False)[0]

    def read(self, *, with_arrays: bool = True) -> tuple[CheckpointHeader, Arrays]:
        """The header and the arrays of the state, checked against their checksums."""
        found, arrays = read_archive(self.folder / "state.npz", _STATE, _VERSION, with_arrays=with_arrays)
        found = upgrade.CHECKPOINT_HEADER | found | {"runs": list(map(tuple, found["runs"]))}
        return CheckpointHeader(*(found[field.name] for field in dataclasses.fields(CheckpointHeader))), arrays

    def restore(self, like: PyTree) -> tuple[CheckpointHeader, PyTree]:
        """The header, and the carry in the form of `like`. Spare rows repeat the last run."""
        header, arrays = self.read()
        rows = np.minimum(np.arange(header.width), len(header.runs) - 1)

        def restore(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
            array = arrays.get(name := _name(path))
            for prefix, value in upgrade.CHECKPOINT_ARRAYS.items():
                if array is None and name.startswith(prefix):
                    return np.full((header.width, *leaf.shape[1:]), value, leaf.dtype)
            if array is None or (array.shape[1:], array.dtype) != (leaf.shape[1:], leaf.dtype):
                raise DamagedFileError(f"{self.folder} does not hold this agent's {name}.")
            return array[rows]

        return header, jax.tree.map_with_path(restore, like)

    def records(self, header: CheckpointHeader) -> Iterator[tuple[np.ndarray, Arrays]]:
        """The recorded episodes and the records of each stretch."""
        for path in (self.folder / f"records-{end}.npz" for end in header.ends):
            if not path.exists():
                raise DamagedFileError(f"{path} is missing.")
            own, arrays = read_archive(path, _RECORDS, _VERSION)
            if list(map(tuple, own["runs"])) != header.runs:
                raise DamagedFileError(f"{path} belongs to other runs.")
            yield arrays.pop("episode"), {name.removeprefix("record/"): values for name, values in arrays.items()}

    def split_off(self, wanted: np.ndarray) -> Self:
        """Replace the checkpoint with two of the same width. Returns that of the runs where `wanted` is true."""
        header, state = self.read()
        for rows in (np.flatnonzero(~wanted), np.flatnonzero(wanted)):
            runs = [header.runs[row] for row in rows.tolist()]
            part = type(self)(self.folder.with_name(_folder_name(runs)))
            part.folder.mkdir(exist_ok=True)
            for end, (episodes, records) in zip(header.ends, self.records(header), strict=True):
                part._save_records(runs, end, episodes, {name: values[rows] for name, values in records.items()})
            own = {name: array[rows] for name, array in state.items()}
            write_archive(part.folder / "state.npz", _STATE, _VERSION, vars(header) | {"runs": runs}, own)
        shutil.rmtree(self.folder)
        return part


def take_lock(path: Path, seconds: float = 0) -> filelock.BaseFileLock | None:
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


def wait_for_lock(path: Path, give_up: Callable[[], bool] = lambda: False) -> filelock.BaseFileLock | None:
    """A block's lock, once its holder lets go, or None if `give_up` comes first. A wait is announced."""
    if (lock := take_lock(path)) is None:
        warnings.warn(
            f"waiting for another process to let go of {path}. A job of an earlier run stops within moments; if it is "
            "suspended, resume or cancel it.",
            RsjaxWarning,
            stacklevel=2,
        )
    while lock is None and not give_up():
        lock = take_lock(path, _SECONDS_BETWEEN_TRIES)
    return lock


def _folder_name(runs: Sequence[Run]) -> str:
    return digest(repr(list(runs)).encode())


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
