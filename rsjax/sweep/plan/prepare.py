"""From a request to jobs: every problem is planned, every agent prepared, and the cells are grouped by their shapes."""

import collections
import dataclasses
import functools
import zlib
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from rsjax import native
from rsjax.core import InputError, memory_budget
from rsjax.core.numerics import digest, to_host
from rsjax.core.user_code import attributed
from rsjax.core.xla.programs import make_room_to_compile
from rsjax.core.xla.target import targeting
from rsjax.mdp import MDP
from rsjax.sweep.episode import program
from rsjax.sweep.episode.setup import PreparedProblem, prepare_problem, set_up
from rsjax.sweep.episode.trial import check_agent, check_measure
from rsjax.sweep.names import REFERENCE_NAMES, reserved_by_tuning
from rsjax.sweep.plan.device import Device
from rsjax.sweep.plan.jobs import Cell, Job, Places, PreparedSweep
from rsjax.sweep.plan.reference import references
from rsjax.sweep.plan.run_resources import RunResources
from rsjax.sweep.request.arguments import Request

_KEY = np.zeros(2, np.uint32)  # Any key serves for a trace.
_MOST_COPIED_BYTES = 10**8  # A GPU reads this much in about the time that it takes to launch a dozen kernels.


def prepare_sweep(request: Request, device: Device | None = None, memory: int | None = None) -> PreparedSweep:
    """Plan every problem, prepare every agent, and group the cells into jobs for `device`, by default this one."""
    jobs: dict[Hashable, Job] = {}
    kinds = _Kinds(request, device or Device.of())
    with targeting(kinds.device.platform):
        native.advise([problem.mdp for problem in request.problems.values() if isinstance(problem.mdp, MDP)])
    bounds, common_error, by_cell = np.full((*request.shape[1:3], 2), np.nan), np.empty(request.shape[1:3]), {}
    for entry in request.entries:
        with attributed(f"agent {entry.name!r}"):
            check_agent(entry.agent)
    for index, (label, problem) in enumerate(request.problems.items()):
        with jax.enable_x64(True), attributed(f"problem {label!r}"), targeting(kinds.device.platform):
            common = to_host(prepare_problem(problem, [entry.agent for entry in request.entries], request.dtype))
        for level, risk in enumerate(request.risks):
            with jax.enable_x64(True), attributed(f"problem {label!r}, risk {risk.spec!r}"):
                check_measure(risk, problem.mdp, request.rollouts)
                referee, optimum = common.referee.for_measure(risk, request.originals[index].mdp, memory_budget(memory))
            upper = optimum.value + optimum.above
            bounds[index, level] = optimum.value - optimum.below, upper if np.isfinite(upper) else np.nan
            common_error[index, level] = optimum.common_error
            for row, entry in enumerate(request.entries):
                make_room_to_compile()
                name, cell = f"agent {entry.name!r}, problem {label!r}, risk {risk.spec!r}", (row, index, level)
                with jax.enable_x64(True), attributed(name):
                    ready = set_up(common.replace(referee=referee), entry.agent, risk, optimum, request.episodes)
                    shared, by_cell[cell] = to_host(ready)
                parameters = _cast(by_cell[cell], request.dtype)
                prepared = jax.tree.leaves(shared.replace(referee=referee.own_arrays, task=None))
                shapes = _shapes(parameters), _shapes(shared)
                group = index, shapes, digest(*(np.asarray(leaf).tobytes() for leaf in prepared))
                if group not in jobs:
                    one_run = program.RunBatch(parameters, _KEY)
                    jobs[group] = kinds.job(shapes, _cast(shared, request.dtype), one_run, cell, name)
                jobs[group].cells[cell], jobs[group].names[cell] = parameters, name
    optima, sources = references(request)
    for name in REFERENCE_NAMES if np.isfinite(optima).any() else ():
        if any(name in job.resources.variables for job in jobs.values()):
            raise InputError(f"an agent has a diagnostic {name!r}, a name that the reference needs; rename it.")
    for job in jobs.values() if request.choices is not None else ():
        for name in filter(reserved_by_tuning, job.resources.variables):
            raise InputError(f"an agent has a diagnostic {name!r}, a name that tuning needs; rename it.")
    apart = list(jobs.values())
    joined = _join_instances(apart, kinds)
    played = _played(request, _grouped(request, apart, joined))
    places = Places(range(len(request.entries)), range(len(request.problems)), range(len(request.risks)))
    return PreparedSweep(
        request, kinds.device, apart, joined, bounds, common_error, by_cell, (optima, sources), played, places
    )


@dataclasses.dataclass
class _Kinds:
    """The programs of a sweep. Each is traced once, to size its runs."""

    request: Request
    device: Device
    sized: dict[Hashable, tuple[int, RunResources]] = dataclasses.field(default_factory=dict)

    def job(self, shapes: Hashable, shared: PreparedProblem, one_run: program.RunBatch, cell: Cell, name: str) -> Job:
        """A job that has no cells yet, for runs like `one_run` of this `cell`. Equal `shapes` mean one program."""
        request, label = self.request, self.labels[cell[1]]
        rollouts = 0 if shared.task.tabular else request.rollouts
        if shapes not in self.sized:
            precision, place = jax.enable_x64(request.dtype == "float64"), attributed(f"{name}, every seed, episode 1")
            with precision, place, targeting(self.device.platform):
                self.sized[shapes] = len(self.sized), RunResources.of(shared, one_run, rollouts)
        kind, resources = self.sized[shapes]
        salt = zlib.crc32(label.encode()) if request.labelled else None
        width = request.block_size or resources.block_size(self.device, request.entries[cell[0]].agent.block_size)
        return Job(
            shared, {}, kind, resources, program.ProgramOptions(resources.tiny, rollouts), salt, request.dtype, width
        )

    @functools.cached_property
    def labels(self) -> list[str]:
        """The labels of the problems."""
        return list(self.request.problems)


def _join_instances(jobs: list[Job], kinds: _Kinds) -> list[Job]:
    """One job for each family of jobs that have one kind and the same agents and risks, on several problems."""
    families = collections.defaultdict(list)
    for job in jobs:
        families[job.kind, tuple((row, level) for row, _, level in job.cells)].append(job)
    joined = []
    for family in (family for family in families.values() if len(family) > 1):
        first, cell = family[0], next(iter(family[0].cells))
        leaves = zip(*(jax.tree.leaves(job.shared) for job in family), strict=True)
        own = tuple(None if all(np.array_equal(one, other) for other in rest) else one for one, *rest in leaves)
        differing, one_run = tuple(leaf is not None for leaf in own), program.RunBatch(first.cells[cell], _KEY, own)
        whole = kinds.job((first.kind, differing), first.shared, one_run, cell, first.names[cell])
        whole.differing = differing
        for job in family:
            whole.cells |= job.cells
            whole.names |= job.names
            whole.instances |= dict.fromkeys(job.cells, job)
        joined.append(whole)
    return joined


def _grouped(request: Request, apart: list[Job], joined: list[Job]) -> list[Job]:
    """Instances share blocks if the runs of one would fill at most half of a block, and their copies of it are small.

    A `block_size` keeps them apart, since it promises a run's numbers digit for digit whatever else the sweep holds.
    """
    together: dict[Job, Job] = {}
    for job in joined if request.block_size is None else ():
        runs = len(next(iter(job.instances.values())).cells) * len(request.seeds)
        if 2 * runs <= job.width and runs * job.resources.own <= _MOST_COPIED_BYTES:
            together |= dict.fromkeys(job.instances.values(), job)
    return list(dict.fromkeys(together.get(job, job) for job in apart))


def _played(request: Request, jobs: list[Job]) -> list[Job]:
    """The jobs, less the settings that tuning did not choose."""
    if request.choices is None:
        return jobs
    kept = [(job, {cell: own for cell, own in job.cells.items() if request.plays(*cell)}) for job in jobs]
    return [dataclasses.replace(job, cells=cells) for job, cells in kept if cells]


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
