"""A sweep's folder: who may write to it, which sweep it holds, and how far that has come."""

import contextlib
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from rsjax.core import InputError, RsjaxWarning
from rsjax.core.numerics import digest
from rsjax.io.archive import DamagedFileError, check_version
from rsjax.io.files import replacing
from rsjax.sweep.names import RESULTS
from rsjax.sweep.plan.jobs import Block, PreparedSweep, Run
from rsjax.sweep.request.arguments import Request
from rsjax.sweep.store.checkpoint import Checkpoint
from rsjax.sweep.store.fingerprint import describe

MANIFEST, VERSION = "sweep.json", 1
UNDO_ADVICE = "Undo the change to resume it, or choose another folder."
_ADDED_FIELDS = {"pooled": "False", "return_range": "None"}
"""What a manifest means if it lacks one of these fields, which not every version had."""


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder for this process. The system frees the lock if the process dies."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"out is {folder}, which is a file; give a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another process is running a sweep in {folder}; wait for it, or choose another.") from None
    try:
        yield
    finally:
        lock.release()


def _manifest_of(sweep: PreparedSweep) -> dict[str, Any]:
    """What identifies a sweep. Where it runs, and with how much memory, is no part of that."""
    request = sweep.request
    inputs = {
        "the list of agents": repr([entry.name for entry in request.entries]),
        "the list of problems": repr(list(request.problems)),
        "risk": repr([risk.spec for risk in request.risks]),
        **{name: repr(getattr(request, name)) for name in ("record", "dtype", "rollouts", "block_size", "labelled")},
    }
    for entry in request.entries:
        inputs |= describe(entry.agent, f"agents.{entry.name}")
    for label, problem in request.problems.items():
        inputs |= describe(problem, f"problems.{label}")
    for risk in request.risks:
        inputs |= describe(risk, f"risk.{risk.spec}")
    resolved: dict[str, list[bytes]] = {}
    for (row, _, _), parameters in sweep.parameters.items():
        for path, text in describe(parameters.agent, f"agents.{request.entries[row].name}").items():
            resolved.setdefault(path, []).append(text.encode())
    return {
        "format": "rsjax sweep",
        "version": VERSION,
        "episodes": request.episodes,
        "inputs": inputs,
        "resolved": {path: digest(*texts) for path, texts in resolved.items()},
    }


def claim(folder: Path, sweep: PreparedSweep) -> None:
    """Record that `folder` holds this sweep. Refuse if it holds the work of another."""
    path, manifest = folder / MANIFEST, _manifest_of(sweep)
    if found := [name for name in (RESULTS, "regret.png", "checkpoints/*/state.npz") if any(folder.glob(name))]:
        if not path.exists():
            raise InputError(f"{folder} holds {found[0]} but no {MANIFEST} to say what made it; choose another folder.")
        _check_same(folder, _read_manifest(path), manifest)
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(manifest, indent=1), encoding="utf-8")
    for leftover in folder.glob(".*.partial.*"):
        leftover.unlink()


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        version = stored["version"]
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged ({error}); restore it, or choose another folder.") from None
    check_version(path, version, VERSION)
    return stored


def _check_same(folder: Path, stored: dict[str, Any], manifest: dict[str, Any]) -> None:
    def changes(part: str) -> list[str]:
        # Only stored paths count, so a field that a later version adds does not orphan the folder.
        return [path for path, text in stored[part].items() if manifest[part].get(path, text) != text]

    added = {path: text for path in manifest["inputs"] if (text := _ADDED_FIELDS.get(path.rpartition(".")[2]))}
    stored = {**stored, "inputs": added | stored["inputs"]}
    if changed := changes("inputs"):
        listed = [f"{path} was {stored['inputs'][path]} and is now {manifest['inputs'][path]}" for path in changed[:3]]
        raise InputError(f"{folder} holds a different sweep: {'; '.join(listed)}. {UNDO_ADVICE}")
    if manifest["episodes"] != stored["episodes"] and (changed := changes("resolved")):
        raise InputError(
            f"{folder} holds a sweep of {stored['episodes']:,} episodes, and {changed[0]} depends on that number, "
            f"so it cannot become one of {manifest['episodes']:,}. {UNDO_ADVICE}"
        )


def check_covers(request: Request, seeds: list[int], episodes: int, holder: str, advice: str) -> None:
    """Refuse a request that leaves out seeds or episodes which `holder` has finished."""
    if missing := sorted(set(seeds) - request.seed_set):
        raise InputError(f"{holder} seed {missing[0]}, which seeds now leaves out. {advice}")
    if episodes > request.episodes:
        raise InputError(f"{holder} {episodes:,} episodes, and episodes is now {request.episodes:,}. {advice}")


def survey(folder: Path, sweep: PreparedSweep) -> list[tuple[Block, int]]:
    """Every block of the sweep, with the episodes it has finished. A damaged checkpoint is deleted, to be redone."""
    request, job_of = sweep.request, {cell: job for job in sweep.jobs for cell in job.cells}
    blocks, covered = [], set[Run]()
    advice = f"Undo the change, or delete {folder / 'checkpoints'} to give up that work."
    for checkpoint in Checkpoint.all_in(folder):
        try:
            header, _ = checkpoint.read()
            check_covers(request, [run[3] for run in header.runs], header.episode, "a checkpoint holds", advice)
            stored = np.concatenate([episodes for episodes, _ in checkpoint.records(header)])
            job = job_of.get(header.runs[0][:3])
            if (
                job is None
                or any(run in covered or run[:3] not in job.cells for run in header.runs)
                or Checkpoint.of(folder, Block(job, header.runs, header.width)) != checkpoint
                or not np.isin(request.points[request.points <= header.episode], stored).all()
            ):
                raise DamagedFileError(f"{checkpoint.folder} does not fit this sweep.")
        except DamagedFileError as error:
            warnings.warn(f"{error} Its runs will be done again.", RsjaxWarning, stacklevel=2)
            checkpoint.discard()
        else:
            blocks.append((Block(job, header.runs, header.width), header.episode))
            covered.update(header.runs)
    return blocks + [(block, 0) for block in sweep.new_blocks(covered)]
