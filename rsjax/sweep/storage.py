"""A sweep's folder: who may write to it, which blocks it lacks, and whether its results are those of the sweep."""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self

import numpy as np
import xarray as xr

from rsjax.core import InputError, RsjaxWarning
from rsjax.core.user_code import user_parts
from rsjax.io.archive import DamagedFileError
from rsjax.sweep import gather
from rsjax.sweep import results_file as names
from rsjax.sweep.cells import Block, Run, Sweep
from rsjax.sweep.checkpoints import Checkpoint, take_lock, wait_for_lock
from rsjax.sweep.manifest import UNDO, Manifest, Numbers


@dataclasses.dataclass
class Store:
    """A sweep in its folder."""

    folder: Path
    sweep: Sweep
    manifest: Manifest
    numbers: Numbers
    finished: bool = False  # Whether the folder's results are those of the sweep.

    @classmethod
    @contextlib.contextmanager
    def open(cls, out: Path | None, sweep: Sweep) -> Iterator[Self]:
        """Hold the folder `out`, and record the sweep in it. With no `out`, the folder is a temporary one."""
        with contextlib.ExitStack() as stack:
            folder = out or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(locked(folder))
            manifest = Manifest.read(folder)
            store = cls(folder, sweep, manifest, manifest.admit(sweep, folder))
            store.finished = (folder / names.RESULTS).exists() and store._has_results()
            manifest.write(folder)
            yield store

    def missing(self) -> list[tuple[Block, int]]:
        """Every block of the sweep, with its finished episodes. A damaged checkpoint is deleted, to be redone."""
        request, blocks, covered = self.sweep.request, [], set[Run]()
        advice = f"Undo the change, or delete {self.folder / 'checkpoints'} to give up that work."
        points, seeds = request.points, set(request.seeds)
        # A block that has begun keeps its runs, even if they are of instances that new blocks would keep apart.
        holders = [{at: job for job in jobs for at in job.cells} for jobs in (self.sweep.jobs, self.sweep.families)]
        positions = {self._numbered((*position, 0))[:3]: position for position in self.sweep.played}
        for path in self.folder.glob("checkpoints/*/lock"):  # A cluster's job can outlive its driver, and may yet save.
            if lock := wait_for_lock(path):
                lock.release()
        wanted = {}
        for checkpoint in Checkpoint.all_in(self.folder):
            with _discarding_if_damaged(checkpoint):  # Runs that are no longer asked for rest in one of their own.
                if (asked := np.array([run[:3] in positions for run in checkpoint.header().runs])).any():
                    wanted[checkpoint if asked.all() else checkpoint.split_off(asked)] = True
        for checkpoint in wanted:
            with _discarding_if_damaged(checkpoint):
                header, _ = checkpoint.read()
                runs = [(*positions[run[:3]], run[3]) for run in header.runs]
                self._check_covers({run[3] for run in runs} - seeds, header.episode, "a checkpoint holds", advice)
                recorded = np.concatenate([episodes for episodes, _ in checkpoint.records(header)])
                jobs = [own[runs[0][:3]] for own in holders if len({own[run[:3]] for run in runs}) == 1]
                block = Block(jobs[0].for_runs(runs), runs, header.width, header.runs) if jobs else None
                if (
                    block is None
                    or not covered.isdisjoint(runs)
                    or Checkpoint.of(self.folder, block) != checkpoint
                    or not np.isin(points[points <= header.episode], recorded).all()
                ):
                    raise DamagedFileError(f"{checkpoint.folder} does not fit this sweep.")
                blocks.append((block, header.episode))
                covered.update(runs)
        new = self.sweep.new_blocks(covered)
        return blocks + [(dataclasses.replace(block, stored=list(map(self._numbered, block.runs))), 0) for block in new]

    def gather(self, blocks: list[Block], attributes: Mapping[str, object]) -> None:
        """Write the results of the finished blocks, with these further attributes."""
        played = self.numbers["agent"]
        outline = self._outline.assign_attrs(attributes, **self.manifest.attributes(played))
        gather.write_results(self.folder, self.sweep, blocks, outline)
        if self.manifest.supersede(played):
            self.manifest.write(self.folder)

    def _numbered(self, run: Run) -> Run:
        agents, problems, risks = self._numbers_by_index
        return agents[run[0]], problems[run[1]], risks[run[2]], run[3]

    @functools.cached_property
    def _numbers_by_index(self) -> tuple[list[int], list[int], list[int]]:
        request, (agents, problems, risks) = self.sweep.request, self.numbers.values()
        return (
            [*agents.values()],
            [problems[label] for label in request.problems],
            [risks[r.spec] for r in request.risks],
        )

    @functools.cached_property
    def _outline(self) -> xr.Dataset:
        played = [self.sweep.request.entries[row].name for row in np.unique(self.sweep.choices.rows)]
        numbers = self.numbers | {"agent": {name: self.numbers["agent"][name] for name in played}}
        return gather.outline(self.sweep).assign_attrs(places=json.dumps(numbers))

    def _has_results(self) -> bool:
        """Whether the stored results are whole, and are those of the sweep. It is refused if it would lose any."""
        path, expected, gatherable = self.folder / names.RESULTS, self._outline, bool(Checkpoint.all_in(self.folder))
        try:
            with names.open_results(path) as results:
                if not {*names.RUN_DIMENSIONS, "optimum_lower", "optimum_upper"} <= {*results.indexes, *results}:
                    raise DamagedFileError(f"{path} has lost a dimension or its optima.")
                self._check_optima(results)
                seeds, episodes = results.seed.values.tolist(), int(results.episode[-1])
                (cells, rest), (our_cells, our_rest) = _summary(results), _summary(expected)
        except DamagedFileError:
            message = f"{path} is damaged, or another program has changed it. It will be built again."
            warnings.warn(message, RsjaxWarning, stacklevel=2)
            return False
        self._check_covers(set(seeds) - set(self.sweep.request.seeds), episodes, f"{self.folder} holds", UNDO)
        if cells != our_cells and not gatherable:
            raise InputError(
                f"{self.folder} holds results of other agents, problems or risk measures, and no checkpoints from "
                "which to gather them again. Run what is new in another folder: summary, plot and export take several."
            )
        trusted = (
            bool(names.seal_of(path)) or not gatherable
        )  # With no checksum, the checkpoints are the better source.
        return trusted and (cells, rest) == (our_cells, our_rest)

    def _check_covers(self, left_out: set[int], episodes: int, holder: str, advice: str) -> None:
        """Refuse a request that leaves out seeds or episodes which `holder` has finished."""
        if left_out:
            raise InputError(f"{holder} seed {min(left_out)}, which seeds now leaves out. {advice}")
        if episodes > (wanted := self.sweep.request.episodes):
            raise InputError(f"{holder} {episodes:,} episodes, and episodes is now {wanted:,}. {advice}")

    def _check_optima(self, results: xr.Dataset) -> None:
        """If any of these runs are reused, their bounds on each optimum must overlap today's, or one is wrong."""
        if set(names.folder_numbers(results)["agent"].values()).isdisjoint(self.numbers["agent"].values()):
            return
        ends, now = ["optimum_lower", "optimum_upper"], self._outline
        stored = results[ends].reindex(problem=now.problem.values, risk=now.risk.values)
        low, high, new_low, new_high = (part[name].values for part in (stored, now) for name in ends)
        noise = 1e-6 * abs(np.fmax(new_low, new_high)) + 1e-9
        for problem, risk in np.argwhere((low > new_high + noise) | (new_low > high + noise)):
            change = (
                f"the optimum of {now.risk.values[risk]} on {now.problem.values[problem]} was "
                f"{np.fmin(low, high)[problem, risk]:.7g} and is now {np.fmin(new_low, new_high)[problem, risk]:.7g}"
            )
            if user_parts(self.sweep.request.risks[risk]):
                raise InputError(f"{self.folder} holds a different sweep: {change}. {UNDO}")
            advice = "The stored regrets may be against a wrong optimum; run the sweep in another folder."
            warnings.warn(f"in {self.folder}, {change}. {advice}", RsjaxWarning, stacklevel=3)


def _summary(results: xr.Dataset) -> tuple[object, object]:
    """Which cells some results hold, and the rest that a request decides: seeds, episodes, references and trials."""
    cells = [results[name].values.tolist() for name in names.RUN_DIMENSIONS[:3]]
    chosen = results[names.CHOSEN].values.tolist() if names.is_tuned(results) else None
    trials = [name for name in results.variables if chosen and str(name).startswith(names.TUNING)]
    others = {name: repr(results[name].values.tolist()) for name in ["seed", *trials]}
    if names.OPTIMUM_SOURCE in results.coords:
        pairs = zip(results[names.OPTIMUM_SOURCE].values.flat, results[names.OPTIMUM].values.flat, strict=True)
        others[names.OPTIMUM] = repr([f"{source} {value:.{4 if source == 'grid' else 17}g}" for source, value in pairs])
    return (cells, chosen, names.folder_numbers(results)), (others, int(results.episode[-1]))


def check_usable(folder: Path) -> None:
    """Refuse a path that cannot be a folder, since it is a file or lies under one."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        fault = "which is a file" if nearest == folder else f"and {nearest} is a file"
        raise InputError(f"out is {folder}, {fault}; give a folder.")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder for this process, and clear the scratch files of an earlier one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = take_lock(folder / ".lock")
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


@contextlib.contextmanager
def _discarding_if_damaged(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except DamagedFileError as error:
        warnings.warn(f"{error} Its runs will be done again.", RsjaxWarning, stacklevel=2)
        shutil.rmtree(checkpoint.folder)
