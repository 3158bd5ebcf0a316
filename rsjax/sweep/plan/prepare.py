"""From a request to jobs: every problem is planned, every agent prepared, and the cells are grouped by their shapes."""

import collections
import dataclasses
import itertools
import zlib
from collections.abc import Hashable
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
from rsjax.sweep.episode.setup import prepare_problem, set_up
from rsjax.sweep.episode.trial import check_agent, check_measure
from rsjax.sweep.names import REFERENCE_NAMES
from rsjax.sweep.plan.device import Device
from rsjax.sweep.plan.jobs import Job, PreparedSweep
from rsjax.sweep.plan.reference import references
from rsjax.sweep.plan.run_resources import RunResources
from rsjax.sweep.request.arguments import Request


def prepare_sweep(request: Request, device: Device | None = None) -> PreparedSweep:
    """Plan every problem, prepare every agent, and group the cells into jobs for `device`, by default this one."""
    native.advise([problem.mdp for problem in request.problems.values() if isinstance(problem.mdp, MDP)])
    jobs: dict[Hashable, Job] = {}
    kinds = _Kinds(request, device or Device.of())
    optimum, by_cell = np.full((*request.shape[1:3], 2), np.nan), {}
    for entry in request.entries:
        with attributed(f"agent {entry.name!r}"):
            check_agent(entry.agent)
    for index, (label, problem) in enumerate(request.problems.items()):
        rollouts = 0 if isinstance(problem.mdp, MDP) else request.rollouts
        with jax.enable_x64(True), attributed(f"problem {label!r}"), targeting(kinds.device.platform):
            common = to_host(prepare_problem(problem, [entry.agent for entry in request.entries], request.dtype))
        for (level, risk), (row, entry) in itertools.product(enumerate(request.risks), enumerate(request.entries)):
            make_room_to_compile()
            name, cell = f"agent {entry.name!r}, problem {label!r}, risk {risk.spec!r}", (row, index, level)
            with jax.enable_x64(True), attributed(f"problem {label!r}, risk {risk.spec!r}"):
                if row == 0:
                    check_measure(risk, problem.mdp, request.rollouts)
                if row == 0 and not rollouts:
                    plan = bellman.plan(problem.mdp, risk)
                    optimum[index, level] = plan.value, plan.upper if np.isfinite(plan.upper) else np.nan
            with jax.enable_x64(True), attributed(name):
                reference, upper = optimum[index, level]
                ready = set_up(common, entry.agent, risk, reference, request.episodes, upper)
                shared, by_cell[cell] = to_host(ready)
            parameters = _cast(by_cell[cell], request.dtype)
            prepared = jax.tree.leaves(shared.replace(world=None, task=None, push=None))
            shapes = _shapes(parameters), _shapes(shared)
            group = index, shapes, digest(*(np.asarray(leaf).tobytes() for leaf in prepared))
            if group not in jobs:
                salt = zlib.crc32(label.encode()) if request.labelled else None
                first = {"cells": {cell: parameters}, "names": {cell: name}}
                jobs[group] = kinds.job(shapes, rollouts, shared=_cast(shared, request.dtype), salt=salt, **first)
            jobs[group].cells[cell], jobs[group].names[cell] = parameters, name
    optima, sources = references(request)
    for name in REFERENCE_NAMES if np.isfinite(optima).any() else ():
        if any(name in job.resources.variables for job in jobs.values()):
            raise InputError(f"an agent has a diagnostic {name!r}, a name that the reference needs; rename it.")
    apart = list(jobs.values())
    joined = _join_instances(apart, kinds)
    return PreparedSweep(request, apart, joined, optimum, by_cell, (optima, sources), _chosen(request, apart, joined))


@dataclasses.dataclass
class _Kinds:
    """The programs of a sweep. Each is traced once, to size its runs."""

    request: Request
    device: Device
    sized: dict[Hashable, tuple[int, RunResources]] = dataclasses.field(default_factory=dict)

    def job(self, shapes: Hashable, rollouts: int, **fields: Any) -> Job:
        """The job with these `fields`, whose program is that of the other jobs with these `shapes`."""
        request, unsized = self.request, dict[str, Any].fromkeys(["kind", "resources", "options", "width"])
        job = Job(dtype=request.dtype, **unsized, **fields)
        cell = next(iter(job.cells))
        if shapes not in self.sized:
            parameters, own = job.inputs(cell)
            one_run, place = program.RunBatch(parameters, np.zeros(2, np.uint32), own), job.names[cell]
            with (
                jax.enable_x64(job.dtype == "float64"),
                attributed(f"{place}, every seed, episode 1"),
                targeting(self.device.platform),
            ):
                self.sized[shapes] = len(self.sized), RunResources.of(job.shared, one_run, rollouts)
        job.kind, job.resources = self.sized[shapes]
        job.options = program.ProgramOptions(job.resources.tiny, rollouts)
        preferred = request.entries[cell[0]].agent.block_size
        job.width = request.block_size or job.resources.block_size(self.device, preferred)
        return job


def _join_instances(jobs: list[Job], kinds: _Kinds) -> list[Job]:
    """One job for each family of jobs that have one kind and the same agents and risks, on several problems."""
    families = collections.defaultdict(list)
    for job in jobs:
        families[job.kind, tuple((row, level) for row, _, level in job.cells)].append(job)
    joined = []
    for first, *others in (family for family in families.values() if len(family) > 1):
        leaves = zip(*(jax.tree.leaves(job.shared) for job in (first, *others)), strict=True)
        differing = tuple(any(not np.array_equal(one, other) for other in rest) for one, *rest in leaves)
        instances = {cell: job for job in (first, *others) for cell in job.cells}
        fields = {
            "cells": {cell: job.cells[cell] for cell, job in instances.items()},
            "names": {cell: job.names[cell] for cell, job in instances.items()},
            **{"shared": first.shared, "salt": first.salt, "instances": instances, "differing": differing},
        }
        joined.append(kinds.job((first.kind, differing), first.options.rollouts, **fields))
    return joined


def _chosen(request: Request, apart: list[Job], joined: list[Job]) -> list[Job]:
    """Instances share blocks if the runs of one would fill at most half of a block.

    A `block_size` keeps them apart, since it promises a run's numbers digit for digit whatever else the sweep holds.
    """
    together = {}
    for job in joined if request.block_size is None else ():
        if 2 * len(next(iter(job.instances.values())).cells) * len(request.seeds) <= job.width:
            together |= dict.fromkeys(job.instances.values(), job)
    return list(dict.fromkeys(together.get(job, job) for job in apart))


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
