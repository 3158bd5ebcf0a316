"""What a sweep needs in cores, memory and disk, worked out before it runs."""

import collections
import dataclasses
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import psutil

from rsjax.core import RsjaxWarning, TooLargeError, format_bytes, memory_budget
from rsjax.sweep.plan.device import Device, Share, Workers
from rsjax.sweep.plan.jobs import Block, Job, PreparedSweep, Run
from rsjax.sweep.request.arguments import Request

RECORD_BUFFER_BYTES = 8 * 10**6
PROCESS_BYTES = 10**9  # What Python, JAX and the compiler take beside the arrays.
# A block is not spread over more accelerators if that leaves it both fewer runs and fewer bytes than these.
_FILLING_RUNS, _FILLING_BYTES = 4096, 10**9
_LEAST_VECTOR = 4  # With the run axis last, fewer runs than this cost as much as this many.


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A sweep's size. Memory counts arrays, and not Python, JAX and the compiler, which take about 1 GB more.

    Attributes:
        runs: The number of runs.
        episodes: The episodes of each.
        blocks: The number of independent units of work.
        fitting: How many blocks the memory budget can hold at once.
        concurrency: How many run at once on this machine, or on each of an executor's workers.
        memory: Bytes at the peak, at most, on this machine or on each worker.
        results: Bytes of the results, once loaded.
        disk: Bytes of the results and the checkpoints.
        device_memory: Bytes at the peak on each accelerator, which `memory` then leaves out.
        units: The jobs or tasks that an executor gets.
    """

    runs: int
    episodes: int
    blocks: int
    fitting: int
    concurrency: int
    memory: int
    results: int
    disk: int
    device_memory: int = 0
    units: int = 1

    def __str__(self) -> str:
        each = " in each unit" if self.units > 1 else ""
        on_device = f", {format_bytes(self.device_memory)} on each accelerator" if self.device_memory else ""
        return (
            f"runs:   {self.runs:,} of {self.episodes:,} episodes, "
            f"in {self.blocks:,} blocks, {self.concurrency} at once{each}\n"
            f"memory: {format_bytes(self.memory)} for arrays{each}{on_device}, and about 1 GB for Python and JAX\n"
            f"disk:   {format_bytes(self.disk)}"
        )


@dataclasses.dataclass(frozen=True)
class Room:
    """What one worker's memory holds of a set of jobs whose runs record at `points` episodes."""

    workers: Workers
    points: int
    held: int  # The bytes of all the jobs' problems, which stay on the host.

    @classmethod
    def of(cls, workers: Workers, points: int, jobs: Iterable[Job]) -> Self:
        """The room that is left beside the problems of `jobs`. Each instance counts once, however many jobs join it."""
        problems = {own for job in set(jobs) for own in job.instances.values() or [job]}
        return cls(workers, points, sum(job.resources.shared for job in problems))

    def on_device(self, job: Job, width: int) -> int:
        """The bytes of a running block that are in an accelerator's own memory."""
        return job.resources.block_bytes(width) if self.workers.device.memory else 0

    def on_host(self, job: Job, width: int) -> int:
        """The bytes of a running block that count against the budget. States and instances pass through the host."""
        records = 3 * min(width * _record_bytes(self.points, job), record_buffer_bytes(job, width))
        passing = width * (2 * job.resources.state + job.resources.own)
        return records + (passing if self.workers.device.memory else _array_bytes(job, width))

    def lack(self, job: Job, width: int) -> tuple[int, str] | None:
        """If such a block does not fit, the bytes that it needs, and the limit in words."""
        device, budget = self.workers.device, self.workers.budget
        if (needed := self.on_device(job, width)) > (device.memory or 0):
            return needed, f"the memory that JAX may use on the {device.kind} is {format_bytes(device.memory or 0)}"
        if (needed := self.held + self.on_host(job, width)) > budget:
            return needed, f"the memory budget is {format_bytes(budget)}"
        return None

    def fitting(self, blocks: list[Block], name: Callable[[Job, Run], str]) -> int:
        """How many of these blocks the budget holds at once. Raises `TooLargeError` if one of them does not fit."""
        for block in sorted(blocks, key=lambda block: -_array_bytes(block.job, block.width)):
            if lack := self.lack(block.job, block.width):
                if self.lack(block.job, 1):
                    advice = "Give more memory, a coarser resolution or a shorter horizon."
                elif block.width > block.job.width:
                    advice = "A block that has begun keeps its size, so give more memory to resume it."
                else:
                    advice = "Give more memory, or a smaller block_size."
                raise TooLargeError(
                    f"one run of {name(block.job, block.runs[0])} needs {format_bytes(block.job.resources.run)}, and a "
                    f"block of {block.width} with the problems needs {format_bytes(lack[0])}; {lack[1]}. {advice}"
                )
        return (self.workers.budget - self.held) // max(self.on_host(block.job, block.width) for block in blocks)


def fit_to_workers(sweep: PreparedSweep, workers: Workers) -> Estimate:
    """Give each job a block width that suits the workers' cores and memory, and estimate the whole sweep."""
    _spread_over_cores(sweep.request, sweep.jobs, workers)
    _narrow_to_fit(sweep.request, sweep.jobs, workers)
    request, groups = sweep.request, []
    for job in sweep.jobs:  # Ten million runs would take seconds and gigabytes to list.
        runs = len(job.cells) * len(request.seeds)
        sample = Block(job, [(*next(iter(job.cells)), 0)], job.width, sweep.places)
        groups.append((sample, math.ceil(runs / job.width), runs))
    return _estimate(request, groups, workers)


def estimate_blocks(request: Request, blocks: list[Block], workers: Workers) -> Estimate:
    """The estimate for these blocks. Raises `TooLargeError` if one of them does not fit a worker."""
    return _estimate(request, [(block, 1, len(block.runs)) for block in blocks], workers)


def _estimate(request: Request, groups: list[tuple[Block, int, int]], workers: Workers) -> Estimate:
    """Each group is a block, how many there are like it, and how many runs those hold."""
    points, runs, labels = request.num_points, math.prod(request.shape), list(request.problems)
    blocks, count = [block for block, _, _ in groups], sum(copies for _, copies, _ in groups)
    jobs = {block.job for block in blocks}
    room = Room.of(workers, points, jobs)
    fitting = room.fitting(blocks, lambda _, run: f"{request.entries[run[0]].name!r} on {labels[run[1]]!r}")
    each = max(room.on_host(block.job, block.width) for block in blocks)
    slots = workers.slots
    # A unit of fewer blocks than its worker has slots would leave some idle.
    units = min(workers.units, count if workers.divided or workers.guessed else math.ceil(count / slots))
    if workers.divided:  # Each unit holds the problems again.
        units = min(units, slots, workers.budget // (room.held + each))
        while units > 1 and budget_within(2 * memory_budget() // units, workers.budget // units) < room.held + each:
            units -= 1  # Each process needs room beside its arrays.
        slots, fitting = math.ceil(slots / units), (workers.budget // units - room.held) // each
    concurrency = min(slots, math.ceil(count / units), fitting)
    names = {"cumulative_regret", "regret_error", *(name for job in jobs for name in job.resources.variables)}
    per_run = {job: 2 * _record_bytes(points, job) + job.resources.state for job in jobs}
    disk = sum(own * per_run[block.job] + 16_000 * copies for block, copies, own in groups)
    memory, results = room.held + concurrency * each, 8 * runs * points * len(names)
    on_device = max(room.on_device(block.job, block.width) for block in blocks)
    return Estimate(runs, request.episodes, count, fitting, concurrency, memory, results, disk, on_device, units)


def _spread_over_cores(request: Request, jobs: list[Job], workers: Workers) -> None:
    """Narrow each job's blocks, so that they are about equally full and each kind of program has work for every core.

    The widths follow from the whole request, so a sweep that is resumed on the same workers has the same blocks.
    """
    if request.block_size is not None:
        return
    kinds = collections.Counter(job.kind for job in jobs)
    for job in jobs:
        runs, cores = len(job.cells) * len(request.seeds), math.ceil(workers.count * workers.slots / kinds[job.kind])
        if workers.device.platform != "cpu":
            filled = max(runs // _FILLING_RUNS, runs * job.resources.run // _FILLING_BYTES)
            cores = min(cores, max(filled, math.ceil(workers.slots / kinds[job.kind])))
        width = math.ceil(runs / (cores * math.ceil(runs / job.width / cores)))
        # A few widths serve all sizes, so that the compilation cache serves a sweep with other seeds.
        unit = _LEAST_VECTOR if job.options.runs_last else 1 << max(width.bit_length() - 3, 0)
        job.width = min(job.width, unit * math.ceil(width / unit))


def _narrow_to_fit(request: Request, jobs: list[Job], workers: Workers) -> None:
    """Halve the width of each job whose usual block is too large for a worker, unless the user has set it."""
    room, narrowed = Room.of(workers, request.num_points, jobs), []
    for job in jobs:
        if request.block_size is None and not room.lack(job, 1):
            while lack := room.lack(job, job.width):
                job.width //= 2
                narrowed.append((job.width, lack[1]))
    if narrowed:
        width, limit = min(narrowed)
        warnings.warn(
            f"{limit}, so blocks hold as few as {width} runs. They are slower, and may round differently from those "
            "of a larger budget. Set block_size to fix their size.",
            RsjaxWarning,
            stacklevel=2,
        )


def record_buffer_bytes(job: Job, width: int) -> int:
    """A block saves early rather than hold more records than this. A save writes the state too, so it holds as much."""
    return max(RECORD_BUFFER_BYTES, width * job.resources.state)


def _record_bytes(points: int, job: Job) -> int:
    return 8 * points * len(job.resources.variables)


def _array_bytes(job: Job, width: int) -> int:
    return job.resources.shared + width * job.resources.run


def this_machine(memory: int | str | None) -> Workers:
    """This process as the only worker."""
    return Workers(Device.of(), len(slots()), memory_budget(memory))


def this_share(memory: int | str | None, share: Share) -> Workers:
    """This process as a worker that has only a share of its machine. `memory` is the budget for the whole machine."""
    device, count = Device.of(), len(slots())
    if device.platform == "cpu":
        parts = count / share.of_allocation, (os.cpu_count() or 1) / share.of_machine
        count = math.ceil(min(*parts, share.cores or count))
    elif device.memory:
        device = dataclasses.replace(device, memory=device.memory // share.of_allocation)
    limit = min(2 * memory_budget() // share.of_allocation, psutil.virtual_memory().total // share.of_machine)
    wanted = None if memory is None else max(1, memory_budget(memory) // share.of_machine)
    return Workers(device, count, budget_within(min(share.limit or limit, limit), wanted))


def budget_within(limit: int, memory: int | str | None) -> int:
    """The budget of a process that is killed at `limit`: half of that, or `memory` as far as there is room for it."""
    return limit // 2 if memory is None else min(memory_budget(memory), max(limit // 2, limit - PROCESS_BYTES))


def slots() -> list[Any]:
    """A device for each block that can run at once. A CPU device serves several threads."""
    devices = jax.local_devices()
    if devices[0].platform != "cpu":
        return list(devices)
    return list(itertools.islice(itertools.cycle(devices), max(own_cores(), len(devices))))


def own_cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
