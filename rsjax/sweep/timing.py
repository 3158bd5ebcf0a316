"""How long a sweep takes: an estimate from a sample of its work, and its progress while it plays."""

import collections
import contextlib
import itertools
import math
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from tqdm.auto import tqdm

from rsjax import native
from rsjax.agents.replan import obstacle_to_leaping
from rsjax.core import RsjaxWarning, TooLargeError, memory_budget
from rsjax.sweep import program
from rsjax.sweep.cells import Job, Sweep
from rsjax.sweep.devices import Device, Workers, on_the_cpu
from rsjax.sweep.resources import DAY, duration
from rsjax.sweep.worker import Program

MOST_ONE_BY_ONE = 2**31 - 1  # A run that does not leap counts its episodes in 32 bits.
_SAMPLE_SECONDS, _STATIONS, _MOST_KINDS = 1.0, 8, 12
_MOST_SECONDS_PER_WORK = 1e-8  # Several times as slow as any agent that was measured.
_SECONDS_BETWEEN_LINES = 5, 600


def forecast(sweep: Sweep, workers: Workers, jobs: Sequence[Job] = ()) -> float:
    """The seconds in which `workers` would compile and play `jobs`, by default all. NaN if they cannot be tried here.

    One block of each kind is timed. Beyond a dozen kinds, the lighter ones follow from their `Job.work`.
    """
    episodes, seeds, platform = sweep.request.episodes, len(sweep.request.seeds), workers.device.platform
    kinds, blocks = dict[int, Job](), collections.Counter[int]()
    for job in jobs or sweep.jobs:
        blocks[job.kind] += math.ceil(len(job.cells) * seeds / job.width) * job.width
        kinds.setdefault(job.kind, job)
    work = {kind: blocks[kind] * job.work(episodes) for kind, job in kinds.items()}
    tried = [kinds[kind] for kind in sorted(work, key=work.__getitem__, reverse=True)[:_MOST_KINDS]]
    if platform != "cpu" and (workers.units > 1 or workers.device != Device.of()):
        return math.nan
    if platform == "cpu" and max(job.resources.block_bytes(job.width) for job in tried) > memory_budget():
        return math.nan
    with on_the_cpu() if platform == "cpu" else contextlib.nullcontext():
        compiling, playing = np.transpose([_time_block(job, sweep, platform) for job in tried])
    total = sum(seconds * blocks[job.kind] / job.width for job, seconds in zip(tried, playing, strict=True))
    total *= sum(work.values()) / sum(work[job.kind] for job in tried)
    at_once = workers.slots * workers.count
    return float(max(total / at_once, playing.max()) + compiling.mean() * math.ceil(len(kinds) / workers.slots))


def _time_block(job: Job, sweep: Sweep, platform: str) -> tuple[float, float]:
    """The seconds that a block of the job takes to compile, and to play. On a CPU they are those of one core."""
    clock, episodes = time.process_time if platform == "cpu" else time.perf_counter, sweep.request.episodes
    with job.context(), native.pinned():
        started, seeds = time.perf_counter(), sweep.request.seeds[: job.width]
        runs = [(*cell, seed) for cell in list(job.cells)[: job.width] for seed in seeds][: job.width]
        shared, batch = jax.device_put((job.shared, job.batch(runs, job.width)))
        compiled = Program.of(job, shared, batch, platform)
        carry, compiling, reached = compiled.begin(shared, batch), time.perf_counter() - started, 0

        def play(end: int, scored: int = 0) -> float:
            nonlocal carry, reached
            if (period := carry.period) is not None:  # The next plan is made here, wherever the last one ended.
                carry = carry.replace(period=period.replace(end=np.full(period.end.shape, reached)))
            bounds, started = np.array([reached] + [end] * program.stops(job.width)), clock()
            carry = jax.block_until_ready(
                compiled.advance(shared, batch, carry, bounds, np.int32(1), np.int32(scored))
            )[0]
            reached = end
            return clock() - started

        def each_turn(seconds: float, last: int) -> float:
            """The time of one turn of the loop, from ever longer calls that take about `seconds` and stop at `last`."""
            turns, first = 1, reached
            while (spent := play(min(job.after(first, turns), last))) < seconds / 2 and reached < last:
                turns, first = 3 * turns, reached
            return max(spent - empty, spent / 10) / max(job.turns(reached) - job.turns(first), 1)

        empty, plans = min(play(0), play(0)), job.plans(episodes)
        if job.options.leaps:  # A plan costs more as the data grow, so the sample is spread over the whole run.
            stations = sorted(
                {0, *(min(job.after(0, plans * n // _STATIONS), episodes) for n in range(_STATIONS)), episodes}
            )
            total = 0.0
            for first, last in itertools.pairwise(stations):
                reached = first
                total += each_turn(_SAMPLE_SECONDS / _STATIONS, last) * (job.turns(last) - job.turns(first))
            return compiling, total
        last = min(episodes, MOST_ONE_BY_ONE)
        if (rule := job.rule) is None or rule.rule == "doubling":
            total = each_turn(_SAMPLE_SECONDS, last) * job.work(episodes) / job.work(1)
        else:  # Each of the first episodes has a plan, and those that follow a late plan have none.
            total = plans * each_turn(_SAMPLE_SECONDS / 2, min(last, max(int(1 / (rule.growth - 1)), 1)))
            reached = max(reached, int(last / rule.growth))
            play(reached + 1)
            total += (episodes - plans) * each_turn(_SAMPLE_SECONDS / 2, max(last, reached + 1))
        return compiling, total + (play(reached, 1) * len(sweep.request.points) if job.options.rollouts else 0)


def _one_by_one(sweep: Sweep) -> dict[Job, float]:
    """The work of each job that does not leap, with the heaviest first."""
    episodes, seeds = sweep.request.episodes, len(sweep.request.seeds)
    work = {job: len(job.cells) * seeds * job.work(episodes) for job in sweep.jobs if not job.options.leaps}
    return dict(sorted(work.items(), key=lambda item: -item[1]))


def obstacle_in(sweep: Sweep) -> str:
    """A sentence on why the heaviest of the jobs that do not leap cannot, if there is one."""
    for cell in (cell for job in _one_by_one(sweep) for cell in job.cells.values()):
        return f"{cell.name} cannot leap: {obstacle_to_leaping(cell.parameters.agent, cell.shared.task)}."
    return ""


def check_duration(sweep: Sweep, workers: Workers, share: float = 1.0) -> None:
    """Warn if this `share` of the runs that do not leap would take days, and refuse those with too many episodes.

    A sweep is timed only if its size leaves that possible.
    """
    work, too_many = _one_by_one(sweep), (episodes := sweep.request.episodes) > MOST_ONE_BY_ONE
    if not work or not (too_many or share * sum(work.values()) * _MOST_SECONDS_PER_WORK > DAY * workers.slots):
        return
    jobs = [job for job in work if not too_many or job.kind == next(iter(work)).kind]
    seconds, reason = share * forecast(sweep, workers, jobs), obstacle_in(sweep)
    if too_many:
        slow = f", and these would take about {duration(seconds)}" if seconds > 0 else ""
        raise TooLargeError(
            f"episodes is {episodes:,}, but {reason} One by one, a run has at most {MOST_ONE_BY_ONE:,} episodes{slow}."
        )
    if seconds > DAY:
        message = f"this sweep will take about {duration(seconds)}, since {reason}"
        warnings.warn(message, RsjaxWarning, stacklevel=2)


@contextlib.contextmanager
def showing_progress(done: float, total: float, wanted: bool | None) -> Iterator[Callable[[float], None]]:
    """A function, safe for threads, that takes the work done since. It draws a bar, or writes lines to a file.

    The lines come ever less often. Unless they are `wanted`, a sweep of a few seconds has none.
    """
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    shape = "{percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"
    bar = tqdm(
        total=total, initial=done, bar_format=shape, miniters=0, smoothing=0.1, disable=not live or wanted is False
    )
    lock, started, (least, most) = threading.Lock(), time.monotonic(), _SECONDS_BETWEEN_LINES
    first, due = None, float(least)

    def write(words: str = "") -> None:
        if not live and wanted is not False:
            elapsed = duration(time.monotonic() - started)
            print(f"progress: {int(100 * done / total + 1e-6)}% after {elapsed}{words}", file=sys.stderr, flush=True)

    def advance(work: float) -> None:
        nonlocal done, first, due
        with lock:
            bar.update(work := min(work, total - done))
            done, elapsed = done + work, time.monotonic() - started
            first = first or (elapsed, done)  # The time until then was mostly that of compiling.
            if elapsed >= due and first[1] < done < total * (1 - 1e-9):
                write(f", about {duration((total - done) * (elapsed - first[0]) / (done - first[1]))} left")
                due = elapsed + min(max(least, elapsed / 4), most)

    with bar:
        yield advance
    if wanted or time.monotonic() - started > least:
        write()
