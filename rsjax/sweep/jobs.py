"""From a request to jobs: groups of runs that share one problem and one compiled program."""

import dataclasses
import itertools
import zlib
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from rsjax import bellman
from rsjax.core.errors import InputError
from rsjax.core.numerics import to_host
from rsjax.mdp import MDP
from rsjax.sweep import loop, program
from rsjax.sweep.fingerprint import digest
from rsjax.sweep.footprint import Footprint
from rsjax.sweep.request import Request

Cell = tuple[int, int, int]
"""The indices of an agent, a problem and a risk measure."""
Run = tuple[int, int, int, int]
"""A cell and a seed."""


@dataclasses.dataclass(eq=False)
class Job:
    """Cells whose runs can share a block. Its arrays are NumPy, in the sweep's precision.

    Attributes:
        kind: Jobs of one kind have the same shapes, and so the same program.
        salt: What is folded into each seed's key, for a labelled problem.
        width: The runs in each new block.
    """

    shared: loop.Shared
    settings: dict[Cell, loop.Setting]
    kind: int
    footprint: Footprint
    layout: program.Layout
    salt: int | None
    dtype: str
    width: int

    def lanes(self, runs: list[Run], width: int) -> program.Lanes:
        """The settings and keys of a block. Spare lanes repeat the last run."""
        padded = [*runs, *[runs[-1]] * (width - len(runs))]
        keys = np.array([(0, run[3]) for run in padded], np.uint32)  # The words of jax.random.key(seed).
        if self.salt is not None:
            keys = np.asarray(_salted(keys, np.uint32(self.salt)))
        return program.Lanes(jax.tree.map(lambda *xs: np.stack(xs), *(self.settings[run[:3]] for run in padded)), keys)


@dataclasses.dataclass(frozen=True)
class Block:
    """The unit of work: runs that advance together, independently of all others."""

    job: Job
    runs: list[Run]
    width: int


@dataclasses.dataclass(frozen=True)
class Groundwork:
    """What was worked out for a request before any episode.

    Attributes:
        optimum: [problems, risks, 2], the reference for regret and an upper bound on the optimum, in reward units.
        settings: Each cell's resolved agent and objective, in float64.
    """

    jobs: list[Job]
    optimum: np.ndarray
    settings: dict[Cell, loop.Setting]


@jax.jit
def _salted(keys: jax.Array, salt: jax.Array) -> jax.Array:
    typed = jax.random.wrap_key_data(keys, impl="threefry2x32")
    return jax.random.key_data(jax.vmap(jax.random.fold_in, (0, None))(typed, salt))


def lay_groundwork(request: Request) -> Groundwork:
    """Plan every problem, prepare every agent, and group the cells."""
    jobs: dict[Hashable, Job] = {}
    kinds: dict[Hashable, tuple[int, Footprint]] = {}
    optimum, settings = np.full((*request.shape[1:3], 2), np.nan), {}
    for index, (label, problem) in enumerate(request.problems.items()):
        rollouts = 0 if isinstance(problem.mdp, MDP) else request.rollouts
        with jax.enable_x64(True):
            common = to_host(loop.share(problem))
        for (level, risk), (row, entry) in itertools.product(enumerate(request.risks), enumerate(request.entries)):
            with jax.enable_x64(True):
                if row == 0 and not rollouts:
                    plan = bellman.plan(problem.mdp, risk)
                    optimum[index, level] = plan.value, plan.upper if np.isfinite(plan.upper) else np.nan
                ready = loop.set_up(common, entry.agent, risk, optimum[index, level, 0], request.episodes)
                shared, settings[row, index, level] = to_host(ready)
            setting = _cast(settings[row, index, level], request.dtype)
            prepared = jax.tree.leaves(shared.replace(world=None, task=None, push=None))
            group = index, _shapes(setting), _shapes(shared), digest(*(np.asarray(x).tobytes() for x in prepared))
            if group not in jobs:
                shared = _cast(shared, request.dtype)
                if (kind := group[1:3]) not in kinds:
                    with jax.enable_x64(request.dtype == "float64"):
                        lane = program.Lanes(setting, np.zeros(2, np.uint32))
                        kinds[kind] = len(kinds), Footprint.of(shared, lane, rollouts)
                number, footprint = kinds[kind]
                salt = zlib.crc32(label.encode()) if request.labelled else None
                layout = program.Layout(footprint.tiny, rollouts)
                width = request.block_size or footprint.block_size(jax.default_backend(), entry.agent.block_size)
                jobs[group] = Job(shared, {}, number, footprint, layout, salt, request.dtype, width)
            jobs[group].settings[row, index, level] = setting
    return Groundwork(list(jobs.values()), optimum, settings)


def new_blocks(request: Request, jobs: list[Job], done: set[Run]) -> list[Block]:
    """Blocks for the runs that are not in `done`."""
    blocks = []
    for job in jobs:
        runs = [run for cell in job.settings for seed in request.seeds if (run := (*cell, seed)) not in done]
        blocks += [Block(job, runs[first : first + job.width], job.width) for first in range(0, len(runs), job.width)]
    return blocks


def _cast(tree: Any, dtype: str) -> Any:
    """NumPy leaves of the sweep's precision."""

    def cast(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        if array.dtype.kind == "f":
            return array.astype(dtype, copy=False)
        if array.dtype == np.int64 and np.abs(array).max(initial=0) >= 2**31:
            raise InputError(f"the whole number {np.abs(array).max():,} does not fit in 32 bits; give it as a float.")
        return array.astype(np.int32) if array.dtype == np.int64 else array

    return jax.tree.map(cast, tree)


def _shapes(tree: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((np.shape(leaf), np.asarray(leaf).dtype.str) for leaf in leaves)
