"""Cutting a sweep into units for an executor, and playing one on a worker."""

import contextlib
import dataclasses
import errno
import itertools
import json
import socket
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Self

from rsjax.compilation_cache import healing_cache
from rsjax.core import InputError, TooLargeError
from rsjax.errors import ClusterError
from rsjax.sweep.plan.device import Device, Share
from rsjax.sweep.plan.jobs import Job
from rsjax.sweep.plan.resources import Estimate, Room, this_share
from rsjax.sweep.play.executors import PLUGIN_PREFIX, SHARE, Executor, Units, library
from rsjax.sweep.play.worker import WorkUnit, play_blocks
from rsjax.sweep.store.checkpoint import Checkpoint


@dataclasses.dataclass(frozen=True)
class Order:
    """Work for another process.

    Its files have the names of scratch files, so the next sweep in the folder clears them. That also stops the workers
    of a driver that was killed.
    """

    work: WorkUnit
    device: Device  # What the blocks were sized for.
    memory: int | str | None
    lease: Path  # The workers go on for as long as this file exists.

    @classmethod
    def of(cls, work: WorkUnit, device: Device, memory: int | str | None) -> Self:
        """An order with a lease of its own."""
        return cls(work, device, memory, work.folder / f".lease-{uuid.uuid4().hex}.partial.txt")

    def part(self, first: int, end: int) -> Self:
        """The order for these of its blocks."""
        return dataclasses.replace(self, work=dataclasses.replace(self.work, blocks=self.work.blocks[first:end]))

    @property
    def report(self) -> Path:
        """Where the worker leaves its faults."""
        return self.lease.with_suffix(".{}-{}-{}-{}.json".format(*self.work.blocks[0].runs[0]))

    def stands(self) -> bool:
        """Whether the driver still wants the work. NFS may answer `stat` from its cache, but not `open`."""
        try:
            self.lease.open("rb").close()
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return False
            raise
        return True


class _Resumable(Units):
    def __init__(self, parts: list[Order], needs: Estimate, saved: list[int]) -> None:
        super().__init__(map(library("cloudpickle", "dask").dumps, parts), needs)
        self._checkpoints = [[Checkpoint.of(part.work.folder, block) for block in part.work.blocks] for part in parts]
        self._saved = saved  # For each unit, the sum of its blocks' finished episodes.

    def advanced(self, index: int) -> bool:
        before = self._saved[index]
        self._saved[index] = sum(found.header().episode for found in self._checkpoints[index] if found.exists)
        return self._saved[index] > before


def distribute(
    order: Order,
    done: list[int],
    needs: Estimate,
    executor: Executor,
    warn: Callable[[str], object],
    progress: Callable[[int], object],
) -> None:
    """Cut the blocks, which have finished `done` episodes, into units of neighbours, and run those.

    As each unit ends, `warn` gets its warnings, and `progress` the episodes that it played.
    """
    for name, module in list(sys.modules.items()):
        if name.startswith(PLUGIN_PREFIX):
            library("cloudpickle", "dask").register_pickle_by_value(module)
    work = order.work
    cuts = list(itertools.pairwise(len(done) * index // needs.units for index in range(needs.units + 1)))
    parts = [order.part(*cut) for cut in cuts]
    units = _Resumable(parts, needs, [sum(done[first:end]) for first, end in cuts])
    left = [len(block.runs) * (int(work.points[-1]) - played) for block, played in zip(work.blocks, done, strict=True)]
    with contextlib.ExitStack() as stack:
        order.lease.touch()
        stack.callback(order.lease.unlink, missing_ok=True)
        ended = stack.enter_context(contextlib.closing(executor.map(_run_unit, units, work.folder)))
        stack.callback(order.lease.unlink, missing_ok=True)  # Before the engine is closed, which may wait for its work.
        for index in ended:
            if (path := parts[index].report).exists():
                report = json.loads(path.read_text(encoding="utf-8"))
                path.unlink()
                if report["error"]:
                    raise (TooLargeError if report["too_large"] else InputError)(report["error"])
                for text in report["warnings"]:
                    warn(text)
            progress(sum(left[slice(*cuts[index])]))


def _run_unit(unit: bytes) -> None:
    """Play a unit. A fault in a run goes into a file, since an engine would take it for a crash and try again."""
    order: Order = library("cloudpickle", "dask").loads(unit)
    texts, fault = list[str](), None
    try:
        with healing_cache():
            play_blocks(_fitted(order, texts.append), texts.append, wanted=order.stands)
    except InputError as error:
        fault = error
    if not order.stands():
        raise ClusterError(
            f"{socket.gethostname()} does not find {order.lease}. Either the driver has stopped, or this machine does "
            "not see the sweep's folder under that path."
        )
    if fault or texts:
        report = {"error": str(fault or ""), "too_large": isinstance(fault, TooLargeError), "warnings": texts}
        order.report.write_text(json.dumps(report), encoding="utf-8")


def _fitted(order: Order, warn: Callable[[str], object]) -> WorkUnit:
    """The work, with as many blocks at once as this worker really has room for."""
    work, here = order.work, this_share(order.memory, SHARE.get(Share()))
    if here.device.platform != order.device.platform:
        warn(
            f"blocks that were sized for a {order.device.platform.upper()} ran on a {here.device.platform.upper()}, "
            "which may be slow. Give every worker the same kind of device, or set block_size."
        )
    try:
        fitting = Room.of(here, len(work.points), (block.job for block in work.blocks)).fitting(work.blocks, Job.name)
    except TooLargeError as error:
        raise TooLargeError(f"on the worker {socket.gethostname()}, {error}") from None
    return dataclasses.replace(work, concurrency=min(fitting, here.slots))
