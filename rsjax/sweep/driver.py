"""`run`: the thin driver around the compiled programs."""

import contextlib
import dataclasses
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xarray as xr
from tqdm.auto import tqdm

from rsjax import native
from rsjax.core.checks import check_number
from rsjax.core.errors import InputError, TooLargeError
from rsjax.core.memory import format_bytes, memory_budget
from rsjax.mdp import MDP
from rsjax.sweep.executors import Executor, distribute
from rsjax.sweep.folder import claim, is_finished, locked, manifest_of, survey
from rsjax.sweep.jobs import Block, Groundwork, lay_groundwork, new_blocks
from rsjax.sweep.needs import Estimate, narrow_to_fit, spread_over_cores
from rsjax.sweep.policies import check_storable, write_policies
from rsjax.sweep.record import Record
from rsjax.sweep.request import Agents, Problems, Request, Risks
from rsjax.sweep.results import open_results, write_results
from rsjax.sweep.worker import Work, do_work


def run(
    problems: Problems,
    agents: Agents,
    risks: Risks,
    *,
    episodes: int,
    seeds: int | Iterable[int],
    record: Record = None,
    dtype: str = "float32",
    rollouts: int = 1000,
    block_size: int | None = None,
    out: str | Path | None = None,
    memory: int | str | None = None,
    executor: Executor | None = None,
    checkpoint_seconds: float = 30.0,
    keep_policies: bool = False,
    progress: bool | None = None,
) -> xr.Dataset:
    """Run every agent on every problem, under every risk measure, with every seed.

    Args:
        problems: A problem, or a mapping from labels to problems.
        agents: An agent or a `Grid`, or a mapping from labels to those.
        risks: Risk measures, or their SPECs.
        episodes: The episodes of each run.
        seeds: A count, or the seeds themselves.
        record: A stride, "all" or ``{"log": points}``. By default, at most 200 evenly spaced episodes.
        dtype: "float32" or "float64". Optima are always planned in float64.
        rollouts: The episodes of each Monte Carlo score, for problems with no table.
        block_size: The runs that are batched together. By default it follows from the size of one run, and is
            cut down to use every core and to fit in `memory`. Another size may round differently.
        out: A folder for the results and checkpoints. The same call resumes there, and one with more seeds or
            episodes extends it. Any other change is refused.
        memory: The budget for arrays, such as "2GB". By default, half of the machine's memory.
        executor: A `Submitit` or `Dask` to run on, which needs `out`. By default, all of this machine.
        checkpoint_seconds: The most work that a crash can lose.
        keep_policies: Whether to store each run's last policy in `out`, for `rsjax.sweep.open_policy`.
        progress: Whether to show a progress bar. By default, in a terminal or a notebook.

    Returns:
        ``cumulative_regret(agent, problem, risk, seed, episode)``, the optima, and the agents' diagnostics.
    """
    request = Request.of(
        problems,
        agents,
        risks,
        episodes=episodes,
        seeds=seeds,
        record=record,
        dtype=dtype,
        rollouts=rollouts,
        block_size=block_size,
    )
    return execute(request, Conditions(out, memory, executor, checkpoint_seconds, keep_policies, progress))


def estimate(
    problems: Problems, agents: Agents, risks: Risks, *, memory: int | str | None = None, **options: Any
) -> Estimate:
    """The runs, memory and disk that `run` would need. `options` are its arguments from `episodes` to `block_size`."""
    return survey_needs(Request.of(problems, agents, risks, **options), memory)[1]


@dataclasses.dataclass(frozen=True)
class Conditions:
    """The arguments of `run` that do not change its numbers."""

    out: str | Path | None
    memory: int | str | None = None
    executor: Executor | None = None
    checkpoint_seconds: float = 30.0
    keep_policies: bool = False
    progress: bool | None = None

    def __post_init__(self) -> None:
        memory_budget(self.memory)
        check_number("checkpoint_seconds", self.checkpoint_seconds, at_least=0)
        if self.out is None and (self.executor is not None or self.keep_policies):
            raise InputError("executor and keep_policies need a folder to write to; set out.")


def survey_needs(request: Request, memory: int | str | None) -> tuple[Groundwork, Estimate]:
    """Do the work that comes before the first episode, and size the rest."""
    native.advise([problem.mdp for problem in request.problems.values() if isinstance(problem.mdp, MDP)])
    with native.pinned():
        groundwork, budget = lay_groundwork(request), memory_budget(memory)
    spread_over_cores(request, groundwork.jobs)
    narrow_to_fit(request, groundwork.jobs, budget)
    return groundwork, Estimate.of(request, new_blocks(request, groundwork.jobs, set()), budget)


def execute(request: Request, conditions: Conditions, attributes: Mapping[str, Any] | None = None) -> xr.Dataset:
    """Bring a sweep to its end. `attributes` are added to those of the results."""
    groundwork, needs = survey_needs(request, conditions.memory)
    if conditions.keep_policies:
        check_storable(groundwork.jobs)
    if conditions.out is not None:
        return _execute_in(Path(conditions.out).absolute(), request, groundwork, conditions, attributes or {})
    if needs.results > memory_budget(conditions.memory):
        raise TooLargeError(
            f"the results take {format_bytes(needs.results)}, more than the memory budget. Set out, so that they "
            "stay on disk, or record fewer episodes."
        )
    with (
        tempfile.TemporaryDirectory() as scratch,
        _execute_in(Path(scratch), request, groundwork, conditions, {}) as results,
    ):
        return results.load()


def _execute_in(
    folder: Path, request: Request, groundwork: Groundwork, conditions: Conditions, attributes: Mapping[str, Any]
) -> xr.Dataset:
    with locked(folder), _exit_on_sigterm(), native.pinned():
        claim(folder, manifest_of(request, groundwork))
        finished = is_finished(folder, request)
        if finished and not conditions.keep_policies:
            return open_results(folder)
        found = survey(folder, request, groundwork)
        blocks = [block for block, _ in found]
        needs = Estimate.of(request, blocks, memory_budget(conditions.memory))
        if not any(done for _, done in found) and (free := shutil.disk_usage(folder).free) < needs.disk:
            raise TooLargeError(
                f"this sweep needs {format_bytes(needs.disk)} of disk, and {folder} has {format_bytes(free)} free. "
                "Record fewer episodes, or choose another folder."
            )
        timing = _finish_blocks(folder, request, found, needs, conditions)
        if not finished:
            write_results(folder, request, groundwork, blocks, {**timing, **attributes})
        if conditions.keep_policies:
            write_policies(folder, request, blocks)
        return open_results(folder)


def _finish_blocks(
    folder: Path, request: Request, found: list[tuple[Block, int]], needs: Estimate, conditions: Conditions
) -> dict[str, float]:
    """Play the episodes that remain, and say how many they were and how long they took."""
    left = {id(block): len(block.runs) * (request.episodes - done) for block, done in found}
    pending = [block for block, _ in found if left[id(block)]]
    work = Work(pending, request.points, folder, conditions.checkpoint_seconds, needs.fitting)
    total, started, compiling = needs.runs * needs.episodes, time.monotonic(), 0.0
    shown = (sys.stderr.isatty() or "ipykernel" in sys.modules) if conditions.progress is None else conditions.progress
    with tqdm(
        total=total, initial=total - sum(left.values()), unit=" episodes", unit_scale=True, disable=not shown
    ) as bar:
        lock = threading.Lock()

        def advance(episodes: int) -> None:
            with lock:
                bar.update(episodes)

        if pending and conditions.executor is None:
            compiling = do_work(work, advance)
        elif pending and conditions.executor is not None:
            distribute(work, conditions.executor, lambda unit: advance(sum(left[id(block)] for block in unit.blocks)))
    return {
        "played_episodes": sum(left.values()),
        "wall_seconds": time.monotonic() - started,
        "compile_seconds": compiling,
    }


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that blocks save their progress as they do after Ctrl-C."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
