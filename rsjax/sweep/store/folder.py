"""A sweep's folder: who may write to it, and how far its sweep has come."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rsjax.core import InputError, RsjaxWarning
from rsjax.io.archive import DamagedFileError
from rsjax.sweep.plan.jobs import Block, PreparedSweep, Run
from rsjax.sweep.request.arguments import Request
from rsjax.sweep.store import locks
from rsjax.sweep.store.checkpoint import Checkpoint


def check_usable(folder: Path) -> None:
    """Refuse a path that cannot be a folder, since it is a file or lies under one."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        fault = "which is a file" if nearest == folder else f"and {nearest} is a file"
        raise InputError(f"out is {folder}, {fault}; give a folder.")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder for this process. The system frees the lock if the process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = locks.take(folder / ".lock")
    except OSError as error:
        raise InputError(f"out is {folder}, which cannot be written: {error.strerror}. Choose another.") from None
    if lock is None:
        raise InputError(f"another process is running a sweep in {folder}; wait for it, or choose another.")
    try:
        for leftover in folder.glob(".*.partial.*"):
            leftover.unlink(missing_ok=True)
        yield
    finally:
        lock.release()


def check_covers(request: Request, seeds: list[int], episodes: int, holder: str, advice: str) -> None:
    """Refuse a request that leaves out seeds or episodes which `holder` has finished."""
    if missing := sorted(set(seeds) - request.seed_set):
        raise InputError(f"{holder} seed {missing[0]}, which seeds now leaves out. {advice}")
    if episodes > request.episodes:
        raise InputError(f"{holder} {episodes:,} episodes, and episodes is now {request.episodes:,}. {advice}")


def survey(folder: Path, sweep: PreparedSweep) -> list[tuple[Block, int]]:
    """Every block of the sweep, with the episodes it has finished. A damaged checkpoint is deleted, to be redone."""
    request, blocks, covered = sweep.request, [], set[Run]()
    advice = f"Undo the change, or delete {folder / 'checkpoints'} to give up that work."
    for path in folder.glob("checkpoints/*/lock"):  # A cluster's job can outlive its driver, and has yet to save.
        if lock := locks.wait_for(path):
            lock.release()
    for checkpoint in _wanted_checkpoints(folder, sweep):
        with _discarding_if_damaged(checkpoint):
            header, _ = checkpoint.read()
            check_covers(request, [run[3] for run in header.runs], header.episode, "a checkpoint holds", advice)
            stored = np.concatenate([episodes for episodes, _ in checkpoint.records(header)])
            runs = [run for run in map(sweep.places.requested, header.runs) if run is not None]
            job = sweep.job_for(runs)
            if (
                job is None
                or not covered.isdisjoint(runs)
                or Checkpoint.of(folder, block := Block(job, runs, header.width, sweep.places)) != checkpoint
                or not np.isin(request.points[request.points <= header.episode], stored).all()
            ):
                raise DamagedFileError(f"{checkpoint.folder} does not fit this sweep.")
            blocks.append((block, header.episode))
            covered.update(runs)
    return blocks + [(block, 0) for block in sweep.new_blocks(covered)]


def _wanted_checkpoints(folder: Path, sweep: PreparedSweep) -> list[Checkpoint]:
    """Those with runs of the sweep. One that also holds other runs is split, so that those rest as they are."""
    wanted = {}
    for checkpoint in Checkpoint.all_in(folder):
        with _discarding_if_damaged(checkpoint):
            runs = map(sweep.places.requested, checkpoint.header().runs)
            played = np.array([run is not None and sweep.request.plays(*run[:3]) for run in runs])
            if played.any():
                wanted[checkpoint if played.all() else checkpoint.split(played)[0]] = True
    return list(wanted)


@contextlib.contextmanager
def _discarding_if_damaged(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except DamagedFileError as error:
        warnings.warn(f"{error} Its runs will be done again.", RsjaxWarning, stacklevel=2)
        checkpoint.discard()
