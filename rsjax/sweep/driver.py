"""`run`: the driver, which takes a sweep through its five phases: request, plan, play, store and results."""

import contextlib
import dataclasses
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xarray as xr

from rsjax import native
from rsjax.compilation_cache import healing_cache
from rsjax.core import check_memory, memory_budget
from rsjax.core.captured import forget_stale_traces
from rsjax.sweep.plan.device import Device, Workers, on_the_cpu
from rsjax.sweep.plan.jobs import PreparedSweep
from rsjax.sweep.plan.prepare import prepare_sweep
from rsjax.sweep.plan.resources import Estimate, fit_to_workers
from rsjax.sweep.play.executors import Executor, preview_workers, workers_of
from rsjax.sweep.play.remaining import RunOptions, exit_on_sigterm, play
from rsjax.sweep.request.arguments import Agents, Problems, Request, Risks
from rsjax.sweep.request.record import Record
from rsjax.sweep.request.reference import Reference
from rsjax.sweep.results.dataset import open_results, write_results
from rsjax.sweep.results.final_policies import check_storable, write_policies
from rsjax.sweep.results.reuse import is_finished, with_added_tallies
from rsjax.sweep.store.checkpoint import Checkpoint
from rsjax.sweep.store.folder import check_usable, locked, survey
from rsjax.sweep.store.manifest import as_begun, checked_manifest, provenance, write_manifest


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
    reference: Reference = None,
    out: str | Path | None = None,
    memory: int | str | None = None,
    executor: Executor | None = None,
    checkpoint_seconds: float = 30.0,
    keep_policies: bool = False,
    progress: bool | None = None,
) -> xr.Dataset:
    """Run every agent on every problem, under every risk measure, with every seed.

    Args:
        problems: A problem, a `ProblemGrid`, or a mapping from labels to problems.
        agents: An agent or a `Grid`, or a mapping from labels to those.
        risks: Risk measures, or their SPECs.
        episodes: The episodes of each run.
        seeds: A count, or the seeds themselves.
        record: A stride, "all" or ``{"log": points}``. By default, at most 200 evenly spaced episodes.
        dtype: "float32" or "float64". Optima are always planned in float64.
        rollouts: The episodes of each Monte Carlo score, for problems with no table.
        block_size: The runs that are batched together. By default it follows from the size of one run, and is
            cut down to use every core and to fit in `memory`. Another size may round differently.
        reference: The best value of a problem with no table, from which `monte_carlo_gap` is measured: a number, a
            mapping from SPECs to numbers, or one from problems' labels to either. By default the built-in public
            problems take the mean's and each CVaR's from a grid, in a few seconds. False leaves that out.
        out: A folder for the results and checkpoints. The same call resumes there. One with more seeds, episodes,
            agents, settings, problems or risk measures plays only what is new, and an agent that has changed is played
            again. Any other change is refused.
        memory: The budget for arrays, such as "2GB". By default, half of the memory of the machine, or of each
            worker. Arrays on a GPU have the card's memory instead.
        executor: A `Submitit` or `Dask` to run on, which needs `out`. By default, all of this machine.
        checkpoint_seconds: The most work that a crash can lose.
        keep_policies: Whether to store each run's last policy in `out`, for `rsjax.sweep.open_policy`.
        progress: Whether to show a progress bar. By default, in a terminal or a notebook.

    Returns:
        ``cumulative_regret(agent, problem, risk, seed, episode)``, its `regret_error`, the optima, and the agents'
        diagnostics.
    """
    with driving(executor):
        request = Request.of(
            problems, agents, risks, episodes, seeds, record, dtype, rollouts, block_size, reference=reference
        )
    return execute(request, RunOptions(out, memory, executor, checkpoint_seconds, keep_policies, progress), {})


def estimate(
    problems: Problems,
    agents: Agents,
    risks: Risks,
    *,
    memory: int | str | None = None,
    executor: Executor | None = None,
    **options: Any,
) -> Estimate:
    """The runs, memory and disk that `run` would need. `options` are its arguments from `episodes` to `reference`.

    With an `executor`, the figures are those of its workers, as far as they are known without submitting anything.
    """
    with driving(executor):
        return plan_sweep(Request.of(problems, agents, risks, **options), memory, preview_workers(executor, memory))[1]


def plan_sweep(
    request: Request, memory: int | str | None, workers: Workers | None = None
) -> tuple[PreparedSweep, Estimate]:
    """Do the work that comes before the first episode, and size the rest for `workers`, by default this machine."""
    workers = workers or workers_of(None, memory)
    sweep = _prepare(request, workers.device, memory)
    return sweep, fit_to_workers(sweep, workers)


def _prepare(request: Request, device: Device, memory: int | str | None) -> PreparedSweep:
    forget_stale_traces(request.originals, [entry.agent for entry in request.entries], request.risks)
    with on_the_cpu(), native.pinned():  # The set-up is many small steps in float64, and a GPU might not repeat them.
        return prepare_sweep(request, device, memory_budget(memory))


def driving(executor: Executor | None) -> contextlib.AbstractContextManager[Any]:
    """A driver that only hands out work leaves the accelerators to its workers."""
    return contextlib.nullcontext() if executor is None else on_the_cpu()


def execute(request: Request, options: RunOptions, attributes: Mapping[str, Any]) -> xr.Dataset:
    """Take a checked request through the other four phases. `attributes` are added to those of the results."""
    with driving(options.executor), healing_cache():
        sweep, workers = _ready(request, options)
        if options.out is not None:
            return _execute_in(Path(options.out).absolute(), sweep, workers, options, attributes)
        with (
            tempfile.TemporaryDirectory() as scratch,
            _execute_in(Path(scratch), sweep, workers, options, attributes) as results,
        ):
            return results.load()


def rehearse(request: Request, options: RunOptions) -> None:
    """Raise what `execute` would before its first episode. Nothing is written, and the warnings are left to it."""
    with driving(options.executor), healing_cache(), warnings.catch_warnings(action="ignore"):
        sweep, _ = _ready(dataclasses.replace(request, grid_optima=False), options)
        if options.out is not None:
            with on_the_cpu(), native.pinned():
                checked_manifest(Path(options.out), sweep)


def _ready(request: Request, options: RunOptions) -> tuple[PreparedSweep, Workers]:
    if options.out is not None:
        check_usable(Path(options.out))
        request = as_begun(Path(options.out), request)
    # A cluster is asked about its workers later, so that neither a mistake nor a finished sweep waits in its queue.
    workers = workers_of(options.executor, options.memory)
    sweep = _prepare(request, workers.device, options.memory)
    if options.keep_policies:
        check_storable(sweep.jobs)
    if options.executor is None:
        needs = fit_to_workers(sweep, workers)
    if options.out is None:
        advice = "Set out, so that they stay on disk, or record fewer episodes."
        check_memory("the results", needs.results, advice, budget=memory_budget(options.memory))
    return sweep, workers


def _execute_in(
    folder: Path, sweep: PreparedSweep, workers: Workers, options: RunOptions, attributes: Mapping[str, Any]
) -> xr.Dataset:
    with locked(folder), exit_on_sigterm(), native.pinned():
        finished = False
        if options.out is not None:  # A scratch folder is never resumed.
            with on_the_cpu():  # Users' code is probed on the same device, wherever the sweep plays.
                manifest, places = checked_manifest(folder, sweep)
            sweep = dataclasses.replace(sweep, places=places)
            finished = is_finished(folder, sweep)
            write_manifest(folder, manifest)
            attributes = {**attributes, **provenance(manifest, sweep)}
        if options.executor is not None and (not finished or (options.keep_policies and not Checkpoint.all_in(folder))):
            workers = workers_of(options.executor, options.memory, folder)
            if workers.device != sweep.device:
                sweep = dataclasses.replace(
                    _prepare(sweep.request, workers.device, options.memory), places=sweep.places
                )
            fit_to_workers(sweep, workers)
        if options.keep_policies or not finished:
            found = survey(folder, sweep)
            timing = play(folder, sweep, found, options, workers)  # Each block stores its own progress as it plays.
            if not finished:
                write_results(folder, sweep, [block for block, _ in found], {**timing, **attributes})
            if options.keep_policies:
                write_policies(folder, sweep.request, [block for block, _ in found])
        return with_added_tallies(open_results(folder), sweep)
