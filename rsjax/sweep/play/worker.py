"""Running blocks on this machine: one thread for each CPU core or accelerator, each taking the next block."""

import contextlib
import dataclasses
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rsjax import native
from rsjax.core.numerics import member
from rsjax.core.xla.options import compile_for
from rsjax.core.xla.programs import make_room_to_compile
from rsjax.sweep.episode import program
from rsjax.sweep.episode.faults import Fault
from rsjax.sweep.plan.device import on_the_cpu
from rsjax.sweep.plan.jobs import Block
from rsjax.sweep.plan.resources import record_buffer_bytes, slots
from rsjax.sweep.store import locks
from rsjax.sweep.store.checkpoint import Checkpoint, CheckpointHeader

_CHUNK_SECONDS = 0.25
_CALLS_IN_A_CHUNK = 8  # A call copies the runs' state, so a chunk lasts at least as long as this many empty calls.


@dataclasses.dataclass(frozen=True)
class WorkUnit:
    """Blocks to bring up to the last of `points`, with all that another process needs to do so."""

    blocks: list[Block]
    points: np.ndarray
    folder: Path
    checkpoint_seconds: float
    concurrency: int  # The most blocks that the memory budget allows at once.


def play_blocks(
    work: WorkUnit,
    warn: Callable[[str], object],
    progress: Callable[[int], object] = int,
    wanted: Callable[[], bool] = lambda: True,
) -> float:
    """Run the blocks, calling `progress` with the episodes played. Returns the seconds spent compiling.

    A fault in a run is an `InputError`, and none of its episodes from then on is stored. `warn` gets the text of a
    warning, at most once for each agent and risk measure.

    If this is interrupted, or one block fails, the others save their progress first. So do all once `wanted`, which
    is asked between chunks, is false.
    """
    devices = slots()[: work.concurrency]
    free: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for device in devices:
        free.put(device)
    worker = _Worker(work, progress, wanted)

    def run(block: Block) -> None:
        device = free.get()
        # JAX keeps traces apart by context. In that of the set-up, it has the episode's trace already.
        placed = on_the_cpu() if device.platform == "cpu" else contextlib.nullcontext()
        try:
            with placed, jax.enable_x64(block.job.dtype == "float64"), native.pinned():
                worker.run(block, device)
        finally:
            free.put(device)

    # The first block of each kind goes ahead, so that different programs compile side by side.
    firsts = {id(block) for block in {block.job.kind: block for block in reversed(work.blocks)}.values()}
    with ThreadPoolExecutor(len(devices)) as pool:
        try:
            ordered = sorted(work.blocks, key=lambda block: id(block) not in firsts)
            for future in as_completed([pool.submit(run, block) for block in ordered]):
                future.result()
        finally:
            worker.stop.set()
            pool.shutdown(cancel_futures=True)
    for text in worker.warnings.values():
        warn(text)
    return worker.compile_seconds


class _Worker:
    def __init__(self, work: WorkUnit, progress: Callable[[int], object], wanted: Callable[[], bool]) -> None:
        self.work, self.progress, self.wanted = work, progress, wanted
        self.stop = threading.Event()
        self.compile_seconds = 0.0
        self.warnings: dict[tuple[int, int], str] = {}
        self._programs: dict[Any, Any] = {}
        self._locks: dict[Any, threading.Lock] = {}
        self._chunks: dict[Any, int] = {}
        self._empty_call: dict[Any, float] = {}  # In seconds, for the programs whose chunks have been slow.

    def run(self, block: Block, device: Any) -> None:
        if self._stopping():
            return
        checkpoint = Checkpoint.of(self.work.folder, block)
        checkpoint.folder.mkdir(parents=True, exist_ok=True)
        # An engine may take a worker for dead, and give its unit to another.
        if lock := locks.wait_for(checkpoint.folder / "lock", self._stopping):
            try:
                self._advance(block, device, checkpoint)
            finally:
                lock.release()

    def _stopping(self) -> bool:
        if not self.stop.is_set() and not self.wanted():
            self.stop.set()
        return self.stop.is_set()

    def _advance(self, block: Block, device: Any, checkpoint: Checkpoint) -> None:
        job, points, runs = block.job, self.work.points, len(block.runs)
        shared, batch = jax.device_put((job.shared, job.batch(block.runs, block.width)), device)
        key = job.kind, block.width, device
        begin, advance = self._compiled(key, job.options, shared, batch, device)
        if checkpoint.exists:
            header, carry = checkpoint.restore(begin.out_info)
            ends, backends, kinds, carry = header.ends, header.backends, header.devices, jax.device_put(carry, device)
        else:
            ends, backends, kinds, carry = [], [], [], begin(shared, batch)
        backends, kinds = sorted({*backends, native.backend()}), sorted({*kinds, device.device_kind})
        episode, last_save = ends[-1] if ends else 0, time.monotonic()
        stops: list[np.ndarray] = []
        rows: list[dict[str, np.ndarray]] = []
        while episode < points[-1] and (stops or not self._stopping()):
            started, chunk = time.monotonic(), self._chunks.get(key, 1)
            reached, bounds, count = _next_bounds(points, episode, chunk, program.stops(block.width))
            carry, records, faults = advance(shared, batch, carry, bounds, np.int32(count), np.int32(len(reached)))
            self._report(block, jax.device_get(faults))
            parts = {name: np.asarray(part)[: len(reached), :, :runs].astype(float) for name, part in records.items()}
            stops.append(reached)
            rows.append({name: (part[:, 0] - part[:, 1]).T for name, part in parts.items()})
            now, played = time.monotonic(), int(bounds[count]) - episode
            if now - started > _CHUNK_SECONDS and key not in self._empty_call:
                jax.block_until_ready(advance(shared, batch, carry, bounds, np.int32(0), np.int32(0)))
                self._empty_call[key] = time.monotonic() - now
            seconds = max(_CHUNK_SECONDS, _CALLS_IN_A_CHUNK * self._empty_call.get(key, 0))
            self._chunks[key] = max(1, min(8 * chunk, int(played * seconds / (now - started + 1e-6)), 10**8))
            episode += played
            self.progress(played * runs)
            full = 8 * runs * len(parts) * sum(map(len, stops)) >= record_buffer_bytes(job, block.width)
            if episode == points[-1] or full or self._stopping() or now - last_save >= self.work.checkpoint_seconds:
                ends = [*ends, episode]
                joined = {name: np.concatenate([row[name] for row in rows], 1) for name in parts}
                header = CheckpointHeader(block.stored, block.width, ends, backends, kinds)
                checkpoint.save(header, carry, np.concatenate(stops), joined)
                stops, rows, last_save = [], [], time.monotonic()

    def _report(self, block: Block, faults: Fault) -> None:
        if (row := faults.earliest()) is not None:  # A spare place repeats the last run, which comes before it.
            run = block.runs[min(row, len(block.runs) - 1)]
            self.warnings.setdefault((run[0], run[2]), member(faults, row).report(block.job.name(run)))

    def _compiled(
        self, key: Any, options: program.ProgramOptions, shared: Any, batch: program.RunBatch, device: Any
    ) -> tuple[Any, Any]:
        with self._locks.setdefault(key, threading.Lock()):
            if (compiled := self._programs.get(key)) is None:
                pass
                started = time.monotonic()
                begin = compile_for(program.begin.lower(shared, batch), device.platform)
                advance = program.lower(options, shared, batch, begin.out_info)
                compiled = self._programs[key] = begin, compile_for(advance, device.platform)
                self.compile_seconds += time.monotonic() - started
            return compiled


def _next_bounds(points: np.ndarray, episode: int, chunk: int, stops: int) -> tuple[np.ndarray, np.ndarray, int]:
    """The recorded episodes within the next chunk, the bounds for `program.advance`, and how many legs they make."""
    first, end = np.searchsorted(points, [episode, episode + chunk], side="right")
    reached = points[first : min(end, first + stops)]
    legs = reached if len(reached) else [episode + chunk]
    bounds = np.zeros(stops + 1, np.int32)
    bounds[: len(legs) + 1] = [episode, *legs]
    return reached, bounds, len(legs)
