"""Jobs, which are groups of runs that share one compiled program, and the blocks that they are cut into."""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import jax
import numpy as np

from rsjax.sweep.episode import program
from rsjax.sweep.episode.setup import PreparedProblem, RunParameters
from rsjax.sweep.plan.device import Device
from rsjax.sweep.plan.run_resources import RunResources
from rsjax.sweep.request.arguments import Request

Cell = tuple[int, int, int]  # The indices of an agent, a problem and a risk measure.
Run = tuple[int, int, int, int]  # A cell and a seed.


@dataclasses.dataclass(eq=False)
class Job:
    """The cells whose runs can share a block. Its arrays are NumPy, in the sweep's precision.

    A job has one problem, unless it joins the jobs of several instances. `shared` is then the first instance, and each
    run brings its own copy of the arrays in which they differ.
    """

    shared: PreparedProblem
    cells: dict[Cell, RunParameters]  # The parameters of each cell.
    kind: int  # Jobs of one kind have the same shapes, and so the same program.
    resources: RunResources
    options: program.ProgramOptions
    salt: int | None  # What is folded into each seed's key, for a labelled problem.
    dtype: str
    width: int  # The runs in each new block.
    names: dict[Cell, str] = dataclasses.field(default_factory=dict)  # How messages name each cell.
    instances: dict[Cell, "Job"] = dataclasses.field(default_factory=dict)  # In a joined job, each cell's own job.
    differing: tuple[bool, ...] = ()  # In a joined job, whether the instances differ in each leaf of `shared`.

    def name(self, run: Run) -> str:
        """How messages name a run."""
        return f"{self.names[run[:3]]}, seed {run[3]}"

    def batch(self, runs: list[Run], width: int) -> program.RunBatch:
        """The settings and keys of a block. Spare places repeat the last run."""
        padded, rows = [*runs, *[runs[-1]] * (width - len(runs))], dict[Cell, int]()
        row = np.array([rows.setdefault(run[:3], len(rows)) for run in padded])
        keys = np.zeros((width, 2), np.uint32)  # The words of jax.random.key(seed).
        keys[:, 1] = [run[3] for run in padded]
        if self.salt is not None:
            salts = np.array([self.instances.get(cell, self).salt for cell in rows], np.uint32)
            keys = np.asarray(_salted(keys, salts[row]))
        parameters, own = jax.tree.map(lambda *leaves: np.stack(leaves)[row], *map(self._inputs, rows))
        return program.RunBatch(parameters, keys, own)

    def _inputs(self, cell: Cell) -> tuple[RunParameters, tuple[np.ndarray | None, ...]]:
        """What each run of a cell brings to its block, apart from its key."""
        leaves = jax.tree.leaves(self.instances[cell].shared) if self.instances else []
        return self.cells[cell], tuple(x if own else None for x, own in zip(leaves, self.differing, strict=True))

    def for_runs(self, runs: list[Run]) -> "Job":
        """The job that plays a block of these runs. It holds no other instance, since it may be sent to a worker."""
        if not self.instances:
            return self
        instances = {run[:3]: self.instances[run[:3]] for run in runs}
        if len(set(instances.values())) == 1:
            return self.instances[runs[0][:3]]
        cells, names = {cell: self.cells[cell] for cell in instances}, {cell: self.names[cell] for cell in instances}
        return dataclasses.replace(self, cells=cells, names=names, instances=instances)


@dataclasses.dataclass(frozen=True)
class Places:
    """Where a folder keeps each agent, problem and risk measure of a request. A place is never given to another."""

    agents: Sequence[int]
    problems: Sequence[int]
    risks: Sequence[int]

    def stored(self, run: Run) -> Run:
        """How the folder names a run."""
        return self.agents[run[0]], self.problems[run[1]], self.risks[run[2]], run[3]

    def requested(self, run: Run) -> Run | None:
        """The run that the folder names so, or None if the request lacks its agent."""
        agent, problem, risk = (index.get(place) for index, place in zip(self._indices, run, strict=False))
        return None if agent is None or problem is None or risk is None else (agent, problem, risk, run[3])

    @functools.cached_property
    def _indices(self) -> list[dict[int, int]]:
        return [{place: index for index, place in enumerate(kind)} for kind in (self.agents, self.problems, self.risks)]


@dataclasses.dataclass(frozen=True)
class Block:
    """The unit of work: runs that advance together, independently of all others."""

    job: Job
    runs: list[Run]
    width: int
    places: Places

    @property
    def stored(self) -> list[Run]:
        """The runs as their checkpoint names them."""
        return [self.places.stored(run) for run in self.runs]


@dataclasses.dataclass(frozen=True)
class PreparedSweep:
    """A request, with all that was worked out for it before any episode. The later phases read only this."""

    request: Request
    device: Device  # What it was prepared for.
    problem_jobs: list[Job]  # These have one problem each.
    joined_jobs: list[Job]  # These join the instances of one shape.
    # [problems, risks, 2], a lower and an upper bound on the optimum, in reward units.
    optimum: np.ndarray
    common_error: np.ndarray  # [problems, risks], as in `Optimum`.
    parameters: dict[Cell, RunParameters]  # Each cell's resolved agent and objective, in float64.
    references: tuple[np.ndarray, np.ndarray]  # For problems with no table, the answer of `references`.
    jobs: list[Job]  # The jobs of either sort from which new blocks are cut. Each cell that is played is in one.
    places: Places

    def new_blocks(self, done: Collection[Run] = ()) -> list[Block]:
        """Blocks for the runs that are not in `done`."""
        blocks = []
        for job in self.jobs:
            runs = [run for cell in job.cells for seed in self.request.seeds if (run := (*cell, seed)) not in done]
            parts = (runs[first : first + job.width] for first in range(0, len(runs), job.width))
            blocks += [Block(job.for_runs(part), part, job.width, self.places) for part in parts]
        return blocks

    def job_for(self, runs: list[Run]) -> Job | None:
        """The job of a stored block, however new blocks are grouped. None if these runs cannot share a block."""
        job = self._widest_jobs.get(runs[0][:3])
        return job.for_runs(runs) if job is not None and all(run[:3] in job.cells for run in runs) else None

    @functools.cached_property
    def _widest_jobs(self) -> dict[Cell, Job]:
        return {cell: job for job in (*self.problem_jobs, *self.joined_jobs) for cell in job.cells}


@jax.jit
def _salted(keys: jax.Array, salts: jax.Array) -> jax.Array:
    typed = jax.random.wrap_key_data(keys, impl="threefry2x32")
    return jax.random.key_data(jax.vmap(jax.random.fold_in)(typed, salts))
