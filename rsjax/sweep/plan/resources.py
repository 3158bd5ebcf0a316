"""What a sweep needs in cores, memory and disk, worked out before it runs."""

import collections
import dataclasses
import itertools
import math
import os
import warnings
from typing import Any

import jax

from rsjax.core import RsjaxWarning, TooLargeError, format_bytes, memory_budget
from rsjax.sweep.plan.jobs import Block, Job, PreparedSweep
from rsjax.sweep.request.arguments import Request

RECORD_BUFFER_BYTES = 8 * 10**6  # A block saves early rather than hold more records than this.
_LEAST_VECTOR = 4  # With the run axis last, fewer runs than this cost as much as this many.


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A sweep's size. Memory counts arrays, and not Python, JAX and the compiler, which take about 1 GB more.

    Attributes:
        runs: The number of runs.
        episodes: The episodes of each.
        blocks: The number of independent units of work.
        fitting: How many blocks the memory budget can hold at once.
        concurrency: How many run at once on this machine.
        memory: Bytes at the peak, at most.
        results: Bytes of the results, once loaded.
        disk: Bytes of the results and the checkpoints.
    """

    runs: int
    episodes: int
    blocks: int
    fitting: int
    concurrency: int
    memory: int
    results: int
    disk: int

    def __str__(self) -> str:
        return (
            f"runs:   {self.runs:,} of {self.episodes:,} episodes, "
            f"in {self.blocks:,} blocks, {self.concurrency} at once\n"
            f"memory: {format_bytes(self.memory)} for arrays, and about 1 GB for Python and JAX\n"
            f"disk:   {format_bytes(self.disk)}"
        )


def fit_to_machine(sweep: PreparedSweep, memory: int | str | None) -> Estimate:
    """Give each job a block width that suits this machine's cores and `memory`, and estimate the whole sweep."""
    _spread_over_cores(sweep.request, sweep.jobs)
    _narrow_to_fit(sweep.request, sweep.jobs, memory_budget(memory))
    request, groups = sweep.request, []
    for job in sweep.jobs:  # Ten million runs would take seconds and gigabytes to list.
        runs = len(job.cells) * len(request.seeds)
        groups.append((Block(job, [(*next(iter(job.cells)), 0)], job.width), math.ceil(runs / job.width), runs))
    return _estimate(request, groups, memory_budget(memory))


def estimate_blocks(request: Request, blocks: list[Block], budget: int) -> Estimate:
    """The estimate for these blocks. Raises `TooLargeError` if one of them does not fit in `budget`."""
    return _estimate(request, [(block, 1, len(block.runs)) for block in blocks], budget)


def _estimate(request: Request, groups: list[tuple[Block, int, int]], budget: int) -> Estimate:
    """Each group is a block, how many there are like it, and how many runs those hold."""
    points, runs = request.num_points, math.prod(request.shape)
    blocks, count = [block for block, _, _ in groups], sum(copies for _, copies, _ in groups)
    jobs = {block.job for block in blocks}
    held = sum(job.resources.shared for job in jobs)

    def working_bytes(block: Block) -> int:
        return _working_bytes(request, block.job, block.width)

    largest = max(blocks, key=working_bytes)
    each = working_bytes(largest)
    if held + each > budget:
        row, index = largest.runs[0][:2]
        if held + _working_bytes(request, largest.job, 1) > budget:
            advice = "Give more memory, a coarser resolution or a shorter horizon."
        elif largest.width > largest.job.width:
            advice = "A block that has begun keeps its size, so give more memory to resume it."
        else:
            advice = "Give more memory, or a smaller block_size."
        raise TooLargeError(
            f"one run of {request.entries[row].name!r} on {list(request.problems)[index]!r} needs "
            f"{format_bytes(largest.job.resources.run)}, and a block of {largest.width} with the problems needs "
            f"{format_bytes(held + each)}; the memory budget is {format_bytes(budget)}. {advice}"
        )
    fitting = (budget - held) // each
    concurrency = min(len(slots()), count, fitting)
    names = {"cumulative_regret", *(name for job in jobs for name in job.resources.variables)}
    per_run = {job: 2 * _record_bytes(request, job) + job.resources.state for job in jobs}
    disk = sum(own * per_run[block.job] + 16_000 * copies for block, copies, own in groups)
    memory, results = held + concurrency * each, 8 * runs * points * len(names)
    return Estimate(runs, request.episodes, count, fitting, concurrency, memory, results, disk)


def _spread_over_cores(request: Request, jobs: list[Job]) -> None:
    """Narrow each job's blocks, so that they are about equally full and each kind of program has work for every core.

    The widths follow from the whole request, so a sweep that is resumed on the same machine has the same blocks.
    """
    if request.block_size is not None:
        return
    kinds = collections.Counter(job.kind for job in jobs)
    for job in jobs:
        runs, cores = len(job.cells) * len(request.seeds), math.ceil(len(slots()) / kinds[job.kind])
        width = math.ceil(runs / (cores * math.ceil(runs / job.width / cores)))
        # A few widths serve all sizes, so that the compilation cache serves a sweep with other seeds.
        unit = _LEAST_VECTOR if job.options.runs_last else 1 << max(width.bit_length() - 3, 0)
        job.width = min(job.width, unit * math.ceil(width / unit))


def _narrow_to_fit(request: Request, jobs: list[Job], budget: int) -> None:
    """Halve the width of each job whose usual block is over `budget`, unless the user has set it."""
    room, narrowed = budget - sum(job.resources.shared for job in jobs), []
    for job in jobs:
        if request.block_size is None and _working_bytes(request, job, 1) <= room:
            while _working_bytes(request, job, job.width) > room:
                job.width //= 2
                narrowed.append(job.width)
    if narrowed:
        warnings.warn(
            f"to fit the memory budget of {format_bytes(budget)}, blocks hold as few as {min(narrowed)} runs. They are "
            "slower, and may round differently from those of a larger budget. Set block_size to fix their size.",
            RsjaxWarning,
            stacklevel=2,
        )


def _record_bytes(request: Request, job: Job) -> int:
    return 8 * request.num_points * len(job.resources.variables)


def _working_bytes(request: Request, job: Job, width: int) -> int:
    records = min(width * _record_bytes(request, job), RECORD_BUFFER_BYTES)
    return job.resources.shared + width * job.resources.run + 3 * records


def slots() -> list[Any]:
    """A device for each block that can run at once. A CPU device serves several threads."""
    devices = jax.local_devices()
    if devices[0].platform != "cpu":
        return list(devices)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return list(itertools.islice(itertools.cycle(devices), max(cores, len(devices))))
