"""What a sweep needs, worked out before it runs."""

import collections
import dataclasses
import math
import warnings
from typing import Self

from rsjax.core.errors import RsjaxWarning, TooLargeError
from rsjax.core.memory import format_bytes
from rsjax.sweep.jobs import Block, Job
from rsjax.sweep.request import Request
from rsjax.sweep.worker import RECORD_BUFFER_BYTES, slots

_LEAST_VECTOR = 4
"""With the run axis last, fewer runs than this cost as much as this many."""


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

    @classmethod
    def of(cls, request: Request, blocks: list[Block], budget: int) -> Self:
        """The estimate for these blocks. Raises `TooLargeError` if one of them does not fit in `budget`."""
        points, runs = len(request.points), math.prod(request.shape)
        jobs = {block.job for block in blocks}
        held = sum(job.footprint.shared for job in jobs)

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
                f"{format_bytes(largest.job.footprint.run)}, and a block of {largest.width} with the problems needs "
                f"{format_bytes(held + each)}; the memory budget is {format_bytes(budget)}. {advice}"
            )
        fitting = (budget - held) // each
        concurrency = min(len(slots()), len(blocks), fitting)
        names = {"cumulative_regret", *(name for job in jobs for name in job.footprint.variables)}
        disk = sum(
            len(block.runs) * (2 * _record_bytes(request, block.job) + block.job.footprint.state) + 16_000
            for block in blocks
        )
        memory = held + concurrency * each
        return cls(
            runs, request.episodes, len(blocks), fitting, concurrency, memory, 8 * runs * points * len(names), disk
        )

    def __str__(self) -> str:
        return (
            f"runs:   {self.runs:,} of {self.episodes:,} episodes, "
            f"in {self.blocks:,} blocks, {self.concurrency} at once\n"
            f"memory: {format_bytes(self.memory)} for arrays, and about 1 GB for Python and JAX\n"
            f"disk:   {format_bytes(self.disk)}"
        )


def spread_over_cores(request: Request, jobs: list[Job]) -> None:
    """Narrow each job's blocks, so that they are about equally full and each kind of program has work for every core.

    The widths follow from the whole request, so a sweep that is resumed on the same machine has the same blocks.
    """
    if request.block_size is not None:
        return
    kinds = collections.Counter(job.kind for job in jobs)
    for job in jobs:
        runs, cores = len(job.settings) * len(request.seeds), math.ceil(len(slots()) / kinds[job.kind])
        width = math.ceil(runs / (cores * math.ceil(runs / job.width / cores)))
        # A few widths serve all sizes, so that the compilation cache serves a sweep with other seeds.
        unit = _LEAST_VECTOR if job.layout.runs_last else 1 << max(width.bit_length() - 3, 0)
        job.width = min(job.width, unit * math.ceil(width / unit))


def narrow_to_fit(request: Request, jobs: list[Job], budget: int) -> None:
    """Halve the width of each job whose usual block is over `budget`, unless the user has set it."""
    room, narrowed = budget - sum(job.footprint.shared for job in jobs), []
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
    return 8 * len(request.points) * len(job.footprint.variables)


def _working_bytes(request: Request, job: Job, width: int) -> int:
    records = min(width * _record_bytes(request, job), RECORD_BUFFER_BYTES)
    return job.footprint.shared + width * job.footprint.run + 3 * records
