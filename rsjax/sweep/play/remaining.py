"""Playing the episodes that remain, here or through an executor, with a progress bar."""

import contextlib
import dataclasses
import os
import shutil
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from tqdm.auto import tqdm

from rsjax.core import InputError, RsjaxWarning, check_memory, check_number, memory_budget
from rsjax.sweep.plan.device import Workers
from rsjax.sweep.plan.jobs import Block, PreparedSweep
from rsjax.sweep.plan.resources import estimate_blocks
from rsjax.sweep.play.executors import Executor
from rsjax.sweep.play.units import Order, distribute
from rsjax.sweep.play.worker import WorkUnit, play_blocks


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
    folder: Path, sweep: PreparedSweep, found: list[tuple[Block, int]], options: RunOptions, workers: Workers
) -> dict[str, float]:
    """Play what remains after the episodes that each block has finished. Returns how many and how long it took."""
    request = sweep.request
    pending = [(block, done) for block, done in found if done < request.episodes]
    if not pending:
        return {"played_episodes": 0, "wall_seconds": 0.0, "compile_seconds": 0.0}
    needs = estimate_blocks(request, [block for block, _ in pending], workers)
    if not any(done for _, done in found):
        advice = f"That is the free disk of {folder}. Record fewer episodes, or choose another folder."
        check_memory("this sweep's files", needs.disk, advice, budget=shutil.disk_usage(folder).free)
    left = sum(len(block.runs) * (request.episodes - done) for block, done in pending)
    work = WorkUnit([block for block, _ in pending], request.points, folder, options.checkpoint_seconds, needs.fitting)
    total, started, compiling = needs.runs * needs.episodes, time.monotonic(), 0.0
    shown = (sys.stderr.isatty() or "ipykernel" in sys.modules) if options.progress is None else options.progress
    with tqdm(total=total, initial=total - left, unit=" episodes", unit_scale=True, disable=not shown) as bar:
        lock = threading.Lock()

        def advance(episodes: int) -> None:
            with lock:
                bar.update(episodes)

        if options.executor is None:
            compiling = play_blocks(work, _warn, advance)
        else:
            order = Order.of(work, workers.device, options.memory)
            distribute(order, [done for _, done in pending], needs, options.executor, _warn, advance)
    return {"played_episodes": left, "wall_seconds": time.monotonic() - started, "compile_seconds": compiling}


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
