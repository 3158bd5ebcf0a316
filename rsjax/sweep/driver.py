"""`run`, and its estimate. A sweep flows one way: arguments, cells, the folder's missing blocks, play, results."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xarray as xr

from rsjax import native
from rsjax.agents import Uniform
from rsjax.agents.replan import learner_of
from rsjax.core import check_memory, memory_budget
from rsjax.mdp import Lattice, as_mdp
from rsjax.mdp.reach import reachable_returns
from rsjax.sweep import gather
from rsjax.sweep.arguments import Agents, Problems, Record, Reference, Request, Risks
from rsjax.sweep.cells import Sweep, prepare_sweep
from rsjax.sweep.devices import Workers, on_the_cpu
from rsjax.sweep.executors import Executor, outline_of, workers_of
from rsjax.sweep.playing import RunOptions, play
from rsjax.sweep.resources import Estimate, fit_to_workers
from rsjax.sweep.results_file import open_results
from rsjax.sweep.storage import Store, check_usable

_LEAST_LARGE_PAIRS, _LEAST_COSTLY_WORK, _LEAST_REPLANNED_EPISODES = 1000, 1e9, 1000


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
    same_code: bool = False,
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
            agents, settings, problems or risk measures plays only what is new. An agent is played again if it has
            changed, or if code of yours in its runs has. Any other change is refused.
        memory: The budget for arrays, such as "2GB". By default, half of the memory of the machine, or of each
            worker. Arrays on a GPU have the card's memory instead.
        executor: A `Submitit` or `Dask` to run on, which needs `out`. By default, all of this machine.
        checkpoint_seconds: The most work that a crash can lose.
        keep_policies: Whether to store each run's last policy in `out`, for `rsjax.sweep.open_policy`.
        progress: Whether to show a progress bar. By default, in a terminal or a notebook.
        same_code: Says that your own code is that which played the runs in `out`, where no hash can tell: if it calls
            back to Python, or after a change of rsjax, JAX or the back end. Those runs are otherwise played again.

    Returns:
        ``cumulative_regret(agent, problem, risk, seed, episode)``, its `regret_error`, the optima, and the agents'
        diagnostics.
    """
    return execute(*checked(**locals()))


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
    request, _ = checked(problems, agents, risks, out=Path(), memory=memory, executor=executor, **options)
    return plan_sweep(request, memory, workers_of(executor, memory))[1]


def checked(problems: Problems, agents: Agents, risks: Risks, **arguments: Any) -> tuple[Request, RunOptions]:
    """The arguments of `run`, in two parts: those that decide its numbers, and those that say where and how it runs."""
    named = [field.name for field in dataclasses.fields(RunOptions) if field.name in arguments]
    options = RunOptions(**{name: arguments.pop(name) for name in named})
    if options.out is not None:
        check_usable(Path(options.out))
    with _driving(options):
        return Request(problems, agents, risks, **arguments), options


def execute(request: Request, options: RunOptions, attributes: Mapping[str, object] | None = None) -> xr.Dataset:
    """Prepare and play a checked request. `attributes` are added to those of the results."""
    workers = workers_of(options.executor, options.memory)
    return play_sweep(prepare_sweep(request, workers.device, options.memory), options, workers, attributes)


def play_sweep(
    sweep: Sweep, options: RunOptions, workers: Workers, attributes: Mapping[str, object] | None
) -> xr.Dataset:
    """Play what the folder lacks of a prepared sweep, and gather its results."""
    with _driving(options), native.pinned():
        check_playable(sweep, options, workers)
        with Store.open(None if options.out is None else Path(options.out).absolute(), sweep) as store:
            if options.keep_policies or not store.finished:
                found = store.missing()
                timing = play(found, sweep.request.points, store.folder, options, workers)  # Each block saves itself.
                blocks = [block for block, _ in found]
                if not store.finished:
                    store.gather(blocks, {**timing, **(attributes or {})})
                if options.keep_policies:
                    gather.write_policies(store.folder, sweep, blocks)
            if options.out is not None:
                return open_results(store.folder)
            with open_results(store.folder) as results:
                return results.load()


def check_playable(sweep: Sweep, options: RunOptions, workers: Workers) -> None:
    """Size the sweep's blocks for `workers`, and refuse it if its blocks, its results or its policies have no room."""
    needs = _fit(sweep, workers)
    if options.keep_policies:
        with _driving(options):
            gather.check_storable(sweep)
    if options.out is None:
        advice = "Set out, so that they stay on disk, or record fewer episodes."
        check_memory("the results", needs.results, advice, budget=memory_budget(options.memory))


def plan_sweep(request: Request, memory: int | str | None, workers: Workers | None = None) -> tuple[Sweep, Estimate]:
    """Do the work that comes before the first episode, and size the rest for `workers`, by default this machine."""
    workers = workers or workers_of(None, memory)
    sweep = prepare_sweep(request, workers.device, memory)
    return sweep, _fit(sweep, workers)


def _fit(sweep: Sweep, workers: Workers) -> Estimate:
    request = sweep.request
    sizes = {"seeds": len(request.seeds), "episodes": request.episodes, "points": request.num_points}
    return fit_to_workers(sweep.jobs, workers, block_size=request.block_size, **sizes)


def _driving(options: RunOptions) -> contextlib.AbstractContextManager[object]:
    """A driver that only hands out work leaves the accelerators to its workers."""
    return contextlib.nullcontext() if options.executor is None else on_the_cpu()


def dry_run(request: Request, options: RunOptions, *, advise: bool = True) -> str:
    """What the sweep would need, and what would be submitted to a cluster, as text."""
    sweep, needs = plan_sweep(request, options.memory, workers := workers_of(options.executor, options.memory))
    cluster = [] if options.executor is None else outline_of(options.executor, workers, sweep.jobs, needs)
    return "\n".join([str(needs), *cluster, *(f"advice: {line}" for line in (advice(sweep) if advise else ()))])


def advice(sweep: Sweep) -> Iterator[str]:
    """One sentence for each setting that is off and would help. Each changes the algorithm, so none is a default."""
    request, labels = sweep.request, list(sweep.request.problems)
    replan, pool, large = dict[str, None](), dict[str, int](), dict[str, Lattice]()
    for job in sweep.jobs:
        for (row, index, _), cell in job.cells.items():
            entry, task, learner = request.entries[row], cell.shared.task, learner_of(request.entries[row].agent)
            # With a menu a plan is a look-up, and a uniform agent has nothing to learn.
            learns_table = task.tabular and cell.shared.referee.menu is None and not isinstance(learner, Uniform)
            pairs = task.horizon * task.num_states * task.num_actions if learns_table else 0
            costly = pairs and pairs * task.lattice.size * request.episodes >= _LEAST_COSTLY_WORK
            keeps_history = "dropped_transitions" in job.resources.variables  # A plan then reads all of it.
            if (costly or keeps_history) and learner is entry.agent and request.episodes >= _LEAST_REPLANNED_EPISODES:
                replan[f"[agents.{entry.label}]"] = None
            if pairs >= _LEAST_LARGE_PAIRS and task.stationary and getattr(learner, "pooled", None) is False:
                pool[f"[agents.{entry.label}]"] = task.horizon
            if pairs >= _LEAST_LARGE_PAIRS and request.problems[labels[index]].return_range is None:
                large[labels[index]] = task.lattice
    if replan:
        yield f"replan = 1.01 in {', '.join(replan)} would plan only when the episodes have grown by 1%."
    if pool:
        yield f"pooled = true in {', '.join(pool)} would give each estimate the data of all {max(pool.values())} steps."
    for label, lattice in large.items():
        low, high = reachable_returns(as_mdp(request.problems[label]))
        if (share := (round((high - low) / lattice.step) + 1) / lattice.size) <= 2 / 3:
            yield (
                f'return_range = "reachable" in [env] would tell the learners that the returns of {label} span only '
                f"{share:.0%} of the range that they assume."
            )
            break
