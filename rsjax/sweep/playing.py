"""Playing the episodes that remain, here or in units that an executor sends to its workers, with a progress bar."""

import contextlib
import dataclasses
import errno
import itertools
import json
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from rsjax.core import InputError, RsjaxWarning, TooLargeError, check_flag, check_memory, check_number, memory_budget
from rsjax.errors import ClusterError
from rsjax.sweep.cells import Block
from rsjax.sweep.checkpoints import Checkpoint
from rsjax.sweep.devices import Share, Workers, this_share
from rsjax.sweep.executors import PLUGIN_PREFIX, SHARE, Executor, Units
from rsjax.sweep.resources import Estimate, estimate_blocks
from rsjax.sweep.worker import Work, play_blocks


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """The arguments of `run` that do not change its numbers."""

    out: str | Path | None
    memory: int | str | None = None
    executor: Executor | None = None
    checkpoint_seconds: float = 30.0
    keep_policies: bool = False
    progress: bool | None = None

    def __post_init__(self) -> None:
        memory_budget(self.memory)
        check_flag("keep_policies", self.keep_policies)
        check_number("checkpoint_seconds", self.checkpoint_seconds, at_least=0)
        if not isinstance(self.out, str | os.PathLike | None):
            raise InputError(f"out is {self.out!r}; give the path of a folder.")
        if self.executor is not None and (
            isinstance(self.executor, type) or not all(hasattr(self.executor, name) for name in ("map", "units"))
        ):
            raise InputError(
                f"executor is {self.executor!r}; give rsjax.sweep.Dask(address) or rsjax.sweep.Submitit()."
            )
        if self.out is None and (self.executor is not None or self.keep_policies):
            raise InputError("executor and keep_policies need a folder to write to; set out.")


def play(
    found: list[tuple[Block, int]], points: np.ndarray, folder: Path, options: RunOptions, workers: Workers
) -> dict[str, float]:
    """Play what remains after the episodes that each block has finished. Returns how many and how long it took."""
    episodes = int(points[-1])
    if not (pending := [(block, done) for block, done in found if done < episodes]):
        return {"played_episodes": 0, "wall_seconds": 0.0, "compile_seconds": 0.0}
    work = Work([block for block, _ in pending], points, folder, options.checkpoint_seconds)
    needs = estimate_blocks(work.blocks, points, workers)[1]
    if not any(done for _, done in found):
        advice = f"That is the free disk of {folder}. Record fewer episodes, or choose another folder."
        check_memory("this sweep's files", needs.disk, advice, budget=shutil.disk_usage(folder).free)
    left = [len(block.runs) * (episodes - done) for block, done in pending]
    total, started, compiling = episodes * sum(len(block.runs) for block, _ in found), time.monotonic(), 0.0
    shown = (sys.stderr.isatty() or "ipykernel" in sys.modules) if options.progress is None else options.progress
    bar = tqdm(total=total, initial=total - sum(left), unit=" episodes", unit_scale=True, disable=not shown)

    def advance(played: int) -> None:
        with bar.get_lock():
            bar.update(played)

    with bar, exit_on_sigterm():
        if options.executor is None:
            compiling = play_blocks(work, workers, _warn, advance)
        else:
            lease = folder / f".lease-{uuid.uuid4().hex}.partial.txt"
            order = Order(work, workers.device.platform, options.memory, lease)
            _distribute(order, needs, options.executor, lambda part: advance(sum(left[part])))
    return {"played_episodes": sum(left), "wall_seconds": time.monotonic() - started, "compile_seconds": compiling}


def _warn(text: str) -> None:
    warnings.warn(text, RsjaxWarning, stacklevel=2)


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that blocks save their progress as they do after Ctrl-C."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def stop(number: int, frame: object) -> None:
        # `timeout` and schedulers signal the process and then its group. The second must not interrupt the saving.
        signal.signal(signal.SIGTERM, lambda number, frame: None)
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@dataclasses.dataclass(frozen=True)
class Order:
    """Work for another process.

    Its files have the names of scratch files, so the next sweep in the folder clears them. That also stops the workers
    of a driver that was killed.
    """

    work: Work
    platform: str  # What the blocks were sized for.
    memory: int | str | None
    lease: Path  # The workers go on for as long as this file exists.

    def part(self, blocks: slice) -> "Order":
        """The order for these of its blocks."""
        return dataclasses.replace(self, work=dataclasses.replace(self.work, blocks=self.work.blocks[blocks]))

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """Those of its blocks."""
        return [Checkpoint.of(self.work.folder, block) for block in self.work.blocks]

    @property
    def report(self) -> Path:
        """Where the worker leaves its faults."""
        return self.lease.with_suffix(f".{self.checkpoints[0].folder.name}.json")

    def saved(self) -> int:
        """The sum of its blocks' finished episodes."""
        return sum(checkpoint.header().episode for checkpoint in self.checkpoints if checkpoint.exists)

    def stands(self) -> bool:
        """Whether the driver still wants the work. NFS may answer `stat` from its cache, but not `open`."""
        try:
            self.lease.open("rb").close()
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return False
            raise
        return True


def _distribute(order: Order, needs: Estimate, executor: Executor, ended: Callable[[slice], object]) -> None:
    """Cut the blocks into units of neighbours, and run those. As each unit ends, `ended` is told its blocks."""
    import cloudpickle

    for name, module in list(sys.modules.items()):
        if name.startswith(PLUGIN_PREFIX):
            cloudpickle.register_pickle_by_value(module)
    bounds = (len(order.work.blocks) * index // needs.units for index in range(needs.units + 1))
    cuts = list(itertools.starmap(slice, itertools.pairwise(bounds)))
    parts = [order.part(cut) for cut in cuts]
    saved = [part.saved() for part in parts]

    def advanced(index: int) -> bool:
        before, saved[index] = saved[index], parts[index].saved()
        return saved[index] > before

    units = Units(map(cloudpickle.dumps, parts), needs, advanced)
    with contextlib.ExitStack() as stack:
        order.lease.touch()
        stack.callback(order.lease.unlink, missing_ok=True)
        indices = stack.enter_context(contextlib.closing(executor.map(_run_unit, units, order.work.folder)))
        stack.callback(order.lease.unlink, missing_ok=True)  # Before the engine is closed, which may wait for its work.
        for index in indices:
            if (path := parts[index].report).exists():
                report = json.loads(path.read_text(encoding="utf-8"))
                path.unlink()
                for text in report["warnings"]:
                    _warn(text)
                if report["error"]:
                    raise (TooLargeError if report["too_large"] else InputError)(report["error"])
            ended(cuts[index])


def _run_unit(unit: bytes) -> None:
    """Play a unit. A fault in a run goes into a file, since an engine would take it for a crash and try again."""
    order: Order = pickle.loads(unit)
    here, texts, fault, too_large = this_share(order.memory, SHARE.get(Share())), list[str](), "", False
    if here.device.platform != order.platform:
        texts.append(
            f"blocks that were sized for a {order.platform.upper()} ran on a {here.device.platform.upper()}, which may "
            "be slow. Give every worker the same kind of device. A GPU needs rsjax's cuda extra, and no JAX_PLATFORMS."
        )
    try:
        play_blocks(order.work, here, texts.append, wanted=order.stands)
    except InputError as error:
        too_large = isinstance(error, TooLargeError)
        fault = f"on the worker {socket.gethostname()}, {error}" if too_large else str(error)
    if not order.stands():
        raise ClusterError(
            f"{socket.gethostname()} does not find {order.lease}. Either the driver has stopped, or this machine does "
            "not see the sweep's folder under that path."
        )
    if fault or texts:
        order.report.write_text(json.dumps({"error": fault, "too_large": too_large, "warnings": texts}), "utf-8")
