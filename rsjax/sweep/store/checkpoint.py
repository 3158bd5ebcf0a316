"""A block's progress on disk: one state file, and one file of records for each stretch of episodes between saves.

Records are written before the state that counts them, and every file is replaced atomically. So a crash at any moment
leaves a state and all the records up to it.
"""

import dataclasses
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from rsjax.core.numerics import digest
from rsjax.io.archive import DamagedFileError, read_archive, write_archive
from rsjax.sweep.plan.jobs import Block, Run

_STATE, _RECORDS, VERSION = "rsjax checkpoint", "rsjax records", 1
ADDED_TALLIES = ("cumulative_width",)
"""The sums that not every version kept. A run that began without one cannot know it, so it is NaN throughout."""
_ADDED_COUNTS = tuple(f"state/{owner}novelty/" for owner in ("", "learned/"))
"""The neural agent's counts, which start at 0 in a run that began without them. Such a run has no bonus."""


@dataclasses.dataclass(frozen=True)
class CheckpointHeader:
    """A state file's header."""

    runs: list[Run]  # By their places in the folder.
    width: int
    ends: list[int]  # The last episode of each file of records.
    # The back ends that have played episodes. A header without them is from before there was a choice.
    backends: list[str]
    # The kinds of device that have played episodes. Not every version stored them.
    devices: list[str]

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

    def save(self, header: CheckpointHeader, carry: Any, episodes: np.ndarray, records: dict[str, np.ndarray]) -> None:
        """Store the records [runs, episodes] made since the last save, and then the state."""
        self._save_records(header.runs, header.episode, episodes, records)
        state = {_name(path): np.asarray(leaf)[: len(header.runs)] for path, leaf in jax.tree.leaves_with_path(carry)}
        self._save_state(header, state)

    def _save_records(self, runs: list[Run], end: int, episodes: np.ndarray, records: dict[str, np.ndarray]) -> None:
        arrays = {"episode": episodes, **{f"record/{name}": values for name, values in records.items()}}
        write_archive(self._records(end), _RECORDS, VERSION, {"runs": runs}, arrays)

    def _save_state(self, header: CheckpointHeader, state: dict[str, np.ndarray]) -> None:
        write_archive(self.folder / "state.npz", _STATE, VERSION, vars(header), state)

    def header(self) -> CheckpointHeader:
        """The header alone."""
        return self.read(with_arrays=False)[0]

    def read(self, *, with_arrays: bool = True) -> tuple[CheckpointHeader, dict[str, np.ndarray]]:
        """The header and the arrays of the state, checked against their checksums."""
        header, arrays = read_archive(self.folder / "state.npz", _STATE, VERSION, with_arrays=with_arrays)
        runs = [tuple(run) for run in header["runs"]]
        players = header.get("backends", ["jax"]), header.get("devices", ["unrecorded"])
        return CheckpointHeader(runs, header["width"], header["ends"], *players), arrays

    def restore(self, like: Any) -> tuple[CheckpointHeader, Any]:
        """The header, and the carry in the form of `like`. Spare places repeat the last run."""
        header, arrays = self.read()
        places = np.minimum(np.arange(header.width), len(header.runs) - 1)

        def restore(path: Any, leaf: Any) -> np.ndarray:
            array = arrays.get(_name(path))
            if array is None and _name(path).startswith(tuple(f"summed/{name}/" for name in ADDED_TALLIES)):
                return np.full((header.width, *leaf.shape[1:]), np.nan, leaf.dtype)
            if array is None and _name(path).startswith(_ADDED_COUNTS):
                return np.zeros((header.width, *leaf.shape[1:]), leaf.dtype)
            if array is None or (array.shape[1:], array.dtype) != (leaf.shape[1:], leaf.dtype):
                raise DamagedFileError(f"{self.folder} does not hold this agent's {_name(path)}.")
            return array[places]

        return header, jax.tree.map_with_path(restore, like)

    def records(self, header: CheckpointHeader) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """The recorded episodes and the records of each stretch."""
        for end in header.ends:
            if not self._records(end).exists():
                raise DamagedFileError(f"{self._records(end)} is missing.")
            own, arrays = read_archive(self._records(end), _RECORDS, VERSION)
            if [tuple(run) for run in own["runs"]] != header.runs:
                raise DamagedFileError(f"{self._records(end)} belongs to other runs.")
            yield arrays.pop("episode"), {name.removeprefix("record/"): values for name, values in arrays.items()}

    def split(self, first: np.ndarray) -> list[Self]:
        """Replace the checkpoint with two of the same width: the runs where `first` is true, and the rest."""
        (header, state), parts = self.read(), []
        for rows in (np.flatnonzero(first), np.flatnonzero(~first)):
            runs = [header.runs[row] for row in rows]
            part = type(self)(self.folder.with_name(_folder_name(runs)))
            part.folder.mkdir(exist_ok=True)
            for end, (episodes, records) in zip(header.ends, self.records(header), strict=True):
                part._save_records(runs, end, episodes, {name: values[rows] for name, values in records.items()})
            part._save_state(
                dataclasses.replace(header, runs=runs), {name: array[rows] for name, array in state.items()}
            )
            parts.append(part)
        self.discard()
        return parts

    def discard(self) -> None:
        """Delete the block's files."""
        shutil.rmtree(self.folder)

    def _records(self, end: int) -> Path:
        return self.folder / f"records-{end}.npz"


def _folder_name(runs: list[Run]) -> str:
    return digest(repr(runs).encode())


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
