"""From a request to jobs: groups of runs that share one problem and one compiled program."""

import dataclasses
import itertools
import zlib
from collections.abc import Collection, Hashable
from typing import Any

import jax
import numpy as np

from rsjax import bellman, native
from rsjax.core import InputError
from rsjax.core.numerics import digest, to_host
from rsjax.core.user_code import attributed
from rsjax.core.xla.programs import make_room_to_compile
from rsjax.core.xla.target import targeting
from rsjax.mdp import MDP
from rsjax.sweep.episode import program
from rsjax.sweep.episode.setup import PreparedProblem, RunParameters, prepare_problem, set_up
from rsjax.sweep.episode.trial import check_agent, check_measure
from rsjax.sweep.names import REFERENCE_NAMES
from rsjax.sweep.plan.device import Device
from rsjax.sweep.plan.reference import references
from rsjax.sweep.plan.run_resources import RunResources
from rsjax.sweep.request.arguments import Request

Cell = tuple[int, int, int]  # The indices of an agent, a problem and a risk measure.
Run = tuple[int, int, int, int]  # A cell and a seed.


@dataclasses.dataclass(eq=False)
class Job:
    """The cells whose runs can share a block. Its arrays are NumPy, in the sweep's precision."""

    shared: PreparedProblem
    cells: dict[Cell, RunParameters]  # The parameters of each cell.
    kind: int  # Jobs of one kind have the same shapes, and so the same program.
    resources: RunResources
    options: program.ProgramOptions
    salt: int | None  # What is folded into each seed's key, for a labelled problem.
    dtype: str
    width: int  # The runs in each new block.
    names: dict[Cell, str] = dataclasses.field(default_factory=dict)  # How messages name each cell.

    def name(self, run: Run) -> str:
        """How messages name a run."""
        return f"{self.names[run[:3]]}, seed {run[3]}"

    def batch(self, runs: list[Run], width: int) -> program.RunBatch:
        """The settings and keys of a block. Spare places repeat the last run."""
        padded = [*runs, *[runs[-1]] * (width - len(runs))]
        keys = np.array([(0, run[3]) for run in padded], np.uint32)  # The words of jax.random.key(seed).
        if self.salt is not None:
            keys = np.asarray(_salted(keys, np.uint32(self.salt)))
        return program.RunBatch(jax.tree.map(lambda *xs: np.stack(xs), *(self.cells[run[:3]] for run in padded)), keys)


@dataclasses.dataclass(frozen=True)
class Block:
    """The unit of work: runs that advance together, independently of all others."""

    job: Job
    runs: list[Run]
    width: int


@dataclasses.dataclass(frozen=True)
class PreparedSweep:
    """A request, with all that was worked out for it before any episode. The later phases read only this."""

    request: Request
    jobs: list[Job]
    # [problems, risks, 2], the reference for regret and an upper bound on the optimum, in reward units.
    optimum: np.ndarray
    parameters: dict[Cell, RunParameters]  # Each cell's resolved agent and objective, in float64.
    references: tuple[np.ndarray, np.ndarray]  # For problems with no table, the answer of `references`.

    def new_blocks(self, done: Collection[Run] = ()) -> list[Block]:
        """Blocks for the runs that are not in `done`."""
        blocks = []
        for job in self.jobs:
            runs = [run for cell in job.cells for seed in self.request.seeds if (run := (*cell, seed)) not in done]
            blocks += [
                Block(job, runs[first : first + job.width], job.width) for first in range(0, len(runs), job.width)
            ]
        return blocks


@jax.jit
def _salted(keys: jax.Array, salt: jax.Array) -> jax.Array:
    typed = jax.random.wrap_key_data(keys, impl="threefry2x32")
    return jax.random.key_data(jax.vmap(jax.random.fold_in, (0, None))(typed, salt))


def prepare_sweep(request: Request, device: Device | None = None) -> PreparedSweep:
    """Plan every problem, prepare every agent, and group the cells into jobs for `device`, by default this one."""
    device = device or Device.of()
    native.advise([problem.mdp for problem in request.problems.values() if isinstance(problem.mdp, MDP)])
    jobs: dict[Hashable, Job] = {}
    kinds: dict[Hashable, tuple[int, RunResources]] = {}
    optimum, by_cell = np.full((*request.shape[1:3], 2), np.nan), {}
    for entry in request.entries:
        with attributed(f"agent {entry.name!r}"):
            check_agent(entry.agent)
    for index, (label, problem) in enumerate(request.problems.items()):
        rollouts = 0 if isinstance(problem.mdp, MDP) else request.rollouts
        with jax.enable_x64(True), attributed(f"problem {label!r}"), targeting(device.platform):
            common = to_host(prepare_problem(problem, [entry.agent for entry in request.entries], request.dtype))
        for (level, risk), (row, entry) in itertools.product(enumerate(request.risks), enumerate(request.entries)):
            make_room_to_compile()
            name = f"agent {entry.name!r}, problem {label!r}, risk {risk.spec!r}"
            with jax.enable_x64(True), attributed(f"problem {label!r}, risk {risk.spec!r}"):
                if row == 0:
                    check_measure(risk, problem.mdp, request.rollouts)
                if row == 0 and not rollouts:
                    plan = bellman.plan(problem.mdp, risk)
                    optimum[index, level] = plan.value, plan.upper if np.isfinite(plan.upper) else np.nan
            with jax.enable_x64(True), attributed(name):
                reference, upper = optimum[index, level]
                ready = set_up(common, entry.agent, risk, reference, request.episodes, upper)
                shared, by_cell[row, index, level] = to_host(ready)
            parameters = _cast(by_cell[row, index, level], request.dtype)
            prepared = jax.tree.leaves(shared.replace(world=None, task=None, push=None))
            group = index, _shapes(parameters), _shapes(shared), digest(*(np.asarray(x).tobytes() for x in prepared))
            if group not in jobs:
                shared = _cast(shared, request.dtype)
                if (kind := group[1:3]) not in kinds:
                    with jax.enable_x64(request.dtype == "float64"), attributed(f"{name}, every seed, episode 1"):
                        one_run = program.RunBatch(parameters, np.zeros(2, np.uint32))
                        with targeting(device.platform):
                            kinds[kind] = len(kinds), RunResources.of(shared, one_run, rollouts)
                number, resources = kinds[kind]
                salt = zlib.crc32(label.encode()) if request.labelled else None
                options = program.ProgramOptions(resources.tiny, rollouts)
                width = request.block_size or resources.block_size(device, entry.agent.block_size)
                jobs[group] = Job(shared, {}, number, resources, options, salt, request.dtype, width)
            jobs[group].cells[row, index, level] = parameters
            jobs[group].names[row, index, level] = name
    optima, sources = references(request)
    for name in REFERENCE_NAMES if np.isfinite(optima).any() else ():
        if any(name in job.resources.variables for job in jobs.values()):
            raise InputError(f"an agent has a diagnostic {name!r}, a name that the reference needs; rename it.")
    return PreparedSweep(request, list(jobs.values()), optimum, by_cell, (optima, sources))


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
