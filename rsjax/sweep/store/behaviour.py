"""What the users' own code in a sweep computes, so that a change is noticed wherever it was made.

Each part that holds such code is traced, and the trace shows any change of an operation or a constant. But another
version of JAX or rsjax may trace the same code in another way. Traces that differ then prove nothing. What decides is
the numbers that the code hands to JAX, and the part's values at some fixed probes.
"""

import dataclasses
import functools
import importlib.metadata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import rsjax.version
from rsjax import native
from rsjax.bellman.planners import planner_for
from rsjax.core import Array
from rsjax.core.captured import user_parts
from rsjax.core.numerics import digest, new_views
from rsjax.core.xla.target import for_cpu
from rsjax.features.pairs import PairFeatures
from rsjax.mdp import MDP, Environment, rollout
from rsjax.risk import RiskMeasure
from rsjax.sweep.episode import loop
from rsjax.sweep.episode.environment_trial import AtRandom
from rsjax.sweep.episode.setup import PreparedProblem, RunParameters
from rsjax.sweep.plan.jobs import Cell, Job, PreparedSweep
from rsjax.sweep.store.traces import Digest, Numbers

PREPARED = "prepared"
_PROBES = 5  # A part has changed if most of its probes have. Rounding may break a tie another way in one or two.
_PROBE_EPISODES = (*range(12), 30, 100, 1000, 10**4, 10**5, 10**6)  # The late ones meet schedules.
_PROBE_ATOMS = 33
_PROBE_TOLERANCE = {"float32": 1e-3, "float64": 1e-7}


@dataclasses.dataclass
class Part:
    """A risk measure, an environment, features or an agent that holds users' code.

    Attributes:
        dtype: The precision in which it is traced.
        calls: Functions of some arguments and a key, with those arguments. Together they use all of its code.
            Each gives a tuple, whose first item is what the probes compare.
        prepared: The numbers that its code has given on the host.
        platform: The platform for which the arguments were prepared.
        probed: For an agent, the name of the setting whose arguments these are.
    """

    dtype: str
    calls: list[tuple[Callable[..., Any], Any]] = dataclasses.field(default_factory=list)
    prepared: list[Any] = dataclasses.field(default_factory=list)
    platform: str = "cpu"
    probed: str | None = None

    def record(self, stored: dict[str, Any] | None = None) -> dict[str, Any]:
        """What a manifest keeps. `stored` is an earlier record, in which `change` has found none."""
        if stored is not None and stored["toolchain"] == _toolchain(self.platform):
            return stored
        return {
            "toolchain": _toolchain(self.platform),
            "operations": self._digest.operations,
            "constants": self._digest.constants.values,
            "sketches": self._digest.sketches.values,
            "own": self._digest.own,
            "probes": [probe.values for probe in self._probes],
            "probed": self.probed,
        }

    def change(self, stored: dict[str, Any], path: str) -> str | None:
        """In words, how the part at `path` differs from its `stored` record, or None if it does not."""
        change = self._change_of_trace(stored, code := f"the code of {path}")
        if change and stored["toolchain"] == _toolchain(self.platform):
            return change
        if not change and not self._digest.opaque:
            return None
        if numbers := self._digest.replaced_number(stored["own"]):
            return _replacement(code, *numbers)
        changed = [probe.first_change(old) for probe, old in zip(self._probes, stored["probes"], strict=True)]
        return f"{code} now gives other values" if 2 * sum(map(bool, changed)) > _PROBES else None

    def _change_of_trace(self, stored: dict[str, Any], code: str) -> str | None:
        if self._digest.operations != stored["operations"]:
            return f"{code}, or something that it reads, has changed what it computes"
        if numbers := self._digest.constants.first_change(stored["constants"]):
            return _replacement(code, *numbers)
        if self._digest.sketches.first_change(stored["sketches"]):
            return f"an array that {code} reads or prepares has changed"
        return None

    @functools.cached_property
    def _traces(self) -> list[Any]:
        with jax.enable_x64(self.dtype == "float64"):
            return [jax.jit(function).trace(new_views(arguments), _key(0)) for function, arguments in self.calls]

    @functools.cached_property
    def _digest(self) -> Digest:
        described = Digest()
        described.add([[trace.jaxpr for trace in self._traces], jax.tree.leaves(self.prepared)])
        return described

    @functools.cached_property
    def _probes(self) -> list[Numbers]:
        probes, tolerance = [Numbers() for _ in range(_PROBES)], _PROBE_TOLERANCE[self.dtype]
        with jax.enable_x64(self.dtype == "float64"):
            for trace, (_, arguments) in zip(self._traces, self.calls, strict=True):
                # It runs for a moment, so it is compiled without optimisations.
                program = trace.lower().compile({"xla_backend_optimization_level": 0})
                for index, probe in enumerate(probes):
                    for leaf in jax.tree.leaves(program(new_views(arguments), _key(index))[0]):
                        flat = np.nan_to_num(np.asarray(leaf, np.float64).ravel(), nan=0, posinf=0, neginf=0)
                        flat = flat.clip(-1e290, 1e290)
                        size, noise = abs(flat).sum(), 1e-3 * tolerance
                        probe.add([size, flat @ np.cos(np.arange(flat.size))], tolerance * size + noise)
        return probes


def _replacement(code: str, old: float, new: float) -> str:
    digits = 6 if f"{old:.6g}" != f"{new:.6g}" else 12
    return f"a number in {code} was {old:.{digits}g} and is now {new:.{digits}g}"


class UserCode:
    """The parts of a sweep that hold users' code.

    `problems` and `risks` are their places in the folder. A part is described on the first so many of those, as
    `covers` says, and so stays comparable when the sweep gains others.
    """

    def __init__(self, sweep: PreparedSweep, problems: Sequence[int], risks: Sequence[int]) -> None:
        self._sweep, self._request = sweep, sweep.request
        self._problems, self._risks = np.argsort(problems).tolist(), np.argsort(risks).tolist()
        self._jobs = {cell: job for job in sweep.problem_jobs for cell in job.cells}
        self._rows = {entry.name: row for row, entry in enumerate(sweep.request.entries)}
        self._programs: dict[Any, Part] = {}

    def cells(self, row: int, covers: Sequence[int]) -> list[Cell]:
        """An agent's cells, in the folder's order."""
        return [(row, problem, risk) for problem in self._problems[: covers[0]] for risk in self._risks[: covers[1]]]

    def of_agent(self, row: int, covers: Sequence[int], probed: str | None = None) -> dict[str, Part]:
        """An agent's program, and the numbers that it prepares.

        The settings of a grid share one program, which is traced and probed for one of them: by choice, `probed`.
        """
        own = user_parts(self._request.entries[row].agent)
        if not (cells := [cell for cell in self.cells(row, covers) if own or cell[1] in self._with_own_classes]):
            return {}
        firsts = {self._jobs[cell].kind: cell for cell in reversed(cells)}
        kinds = tuple(dict.fromkeys(self._jobs[cell].kind for cell in cells))
        other = self._rows.get(probed or "", row)
        if any(self._jobs[other, *cell[1:]].kind != kind for kind, cell in firsts.items()):
            other = row
        dtype, platform = self._request.dtype, self._sweep.device.platform
        if (key := (kinds, tuple(covers), None if probed is None else other)) not in self._programs:
            shown = [(other, *firsts[kind][1:]) for kind in kinds]
            calls: list[Any] = [(_learn, (self._jobs[cell].shared, self._jobs[cell].cells[cell])) for cell in shown]
            self._programs[key] = Part(dtype, calls, [], platform, self._request.entries[other].name)
        prepared = [_prepared(self._jobs[cell], self._jobs[cell].cells[cell]) for cell in cells]
        return {"": self._programs[key], PREPARED: Part(dtype, [], prepared, platform)}

    def path_of(self, agent: str) -> str:
        """How a message names an agent's code, which may include that of a problem's hypothesis class."""
        return agent + "".join(f" on problems.{label}" for label in list(self._with_own_classes.values())[:1])

    def of_problem(self, index: int) -> dict[str, Part]:
        """An environment and its features."""
        job, parts = self._jobs[0, index, 0], {}
        if not isinstance(world := job.shared.world, Environment):
            return {}
        if user_parts(world):
            parts[""] = Part(job.dtype, [], [world, world.horizon, world.num_actions, job.shared.task.return_range])
            if self._first_instances[jax.tree.structure(world)] == index:  # Instances differ only in their fields.
                parts[""].calls.append((_wander, world))
        if user_parts(features := job.shared.task.features):
            parts[".features"] = Part(job.dtype, [(_feature_values, (world, features))], [features])
        return parts

    def of_risk(self, index: int, covers: Sequence[int]) -> dict[str, Part]:
        """A risk measure and its planner."""
        risk, problems = self._request.risks[index], self._problems[: covers[0]]
        if not (own_planner := user_parts(planner_for(risk))) and not user_parts(risk):
            return {}
        tasks = [self._jobs[0, problem, 0].shared.task for problem in problems]
        ranges = np.array([task.return_range for task in tasks], np.float64)
        low, high = float(ranges.min()), float(ranges.max())
        atoms = np.linspace(np.nan_to_num(low, neginf=-1e6), np.nan_to_num(high, posinf=1e6), _PROBE_ATOMS)
        dtype = "float64" if any(task.tabular for task in tasks) else self._request.dtype
        optima = self._sweep.optimum[problems, index] if own_planner else None
        return {"": Part(dtype, [(_measure, (risk, atoms))], [risk, risk.monetary, risk.lipschitz(low, high), optima])}

    @functools.cached_property
    def _with_own_classes(self) -> dict[int, str]:
        """The problems with a hypothesis class of the user's own, which shows only in what the agents do with it."""
        listed = enumerate(self._request.problems.items())
        return {index: label for index, (label, one) in listed if isinstance(one.mdp, MDP) and user_parts(one)}

    @functools.cached_property
    def _first_instances(self) -> dict[Any, int]:
        return {jax.tree.structure(self._jobs[0, index, 0].shared.world): index for index in reversed(self._problems)}


def _prepared(job: Job, parameters: RunParameters) -> list[Any]:
    """What an agent's `resolve`, `objective`, `prepare`, `menu` and `prepare_audit` have given."""
    shared = job.shared
    return [
        parameters.agent,
        parameters.objective.spec,
        shared.prepared,
        shared.menu and (shared.menu.regret if shared.menu.probs is None else shared.menu.probs),
        shared.audit,
    ]


def _measure(arguments: tuple[RiskMeasure, Array], key: Array) -> tuple[Any, ...]:
    """The measure of random laws on all of the returns, on the upper ones, and on the lower ones."""
    risk, atoms = arguments
    weights, half = jax.random.uniform(_typed(key), atoms.shape), np.arange(_PROBE_ATOMS) > _PROBE_ATOMS // 2
    laws = jnp.stack([weights, weights * half, weights * ~half])
    return (list(jax.lax.map(lambda law: risk.value(jnp.asarray(atoms), law / law.sum()), laws)),)


def _wander(world: Environment, key: Array) -> tuple[Any, ...]:
    """Some episodes of random actions."""
    keys = jax.random.split(_typed(key), len(_PROBE_EPISODES))
    played = jax.vmap(rollout, (None, None, 0))(world, AtRandom(world.num_actions), keys)
    return ([played.observation, played.reward, played.terminated],)


def _feature_values(arguments: tuple[Environment, PairFeatures], key: Array) -> tuple[Any, ...]:
    """The features of the first and the last observation of some episodes, and of some between."""
    world, features = arguments
    seen = _wander(world, key)[0][0][:, np.linspace(0, world.horizon, _PROBES).astype(int)]
    points = jax.vmap(jax.vmap(features.point))(seen)
    return (points if features.one_hot else jax.vmap(jax.vmap(features.source))(points),)


def _learn(arguments: tuple[PreparedProblem, RunParameters], key: Array) -> tuple[Any, ...]:
    """The agent's state and regret after some episodes, and the actions of the policy that it then hands over."""
    (shared, parameters), key = arguments, _typed(key)

    def play(carry: loop.Carry, episode: jax.Array) -> tuple[loop.Carry, None]:
        return loop.play_episode(shared, parameters, carry, key, episode), None

    episodes = jnp.array(_PROBE_EPISODES, jnp.int32)
    carry = jax.lax.scan(play, loop.begin(shared, parameters, key), episodes)[0]
    last = rollout(shared.world, loop.final_policy(shared, parameters, carry, key, episodes[-1] + 1), key)
    regret = carry.summed.get("cumulative_regret")
    return (carry.state, None if regret is None else regret.total, last.action), carry


def _key(index: int) -> np.ndarray:
    return np.array([1, index], np.uint32)


def _typed(key: Array) -> jax.Array:
    return jax.random.wrap_key_data(jnp.asarray(key), impl="threefry2x32")


def _toolchain(platform: str = "cpu") -> str:
    """A hash of all that decides a trace, apart from the users' code."""
    return digest(_installed(), repr((native.backend(), for_cpu(), platform)).encode())


@functools.cache
def _installed() -> bytes:
    versions = [importlib.metadata.version(name) for name in ("jax", "jaxlib", "numpy", "flax", "optax", "chex")]
    sources = sorted(Path(rsjax.version.__file__).parent.rglob("*.py"))
    return digest(repr(versions).encode(), *(source.read_bytes() for source in sources)).encode()
