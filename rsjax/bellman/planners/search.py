"""The planners that search: over thresholds, for spectral measures and OCEs, and by gradient ascent for any other.

A spectral measure or an optimised certainty equivalent (OCE) is a maximum, over thresholds, of an expected utility. For
fixed thresholds one recursion finds the best policy. The objective is not concave in the thresholds, so a bound has to
cover all of them.

The bounds share one argument. For the optimal policy alone, the objective is concave in each threshold. If a cell
holds that policy's best thresholds, the tangent at the cell's lower end rises, so its height at the upper end is at
least the optimum. That height is an expected utility, and one recursion maximises it over policies. Its excess is
quadratic in the cell's size, so bisection closes the gap quickly.

A search is a generator that yields penalties and is sent the best responses to them. The searches of a whole stack of
models then advance together, through one compiled program.
"""

import copy
import dataclasses
import heapq
import itertools
import math
import operator
import time
from collections.abc import Generator, Iterable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from rsjax.bellman.planners.base import (
    Plan,
    Planner,
    batch_entries,
    batch_size,
    model_bytes,
    pass_work,
    recursion_bytes,
)
from rsjax.bellman.planners.entropic import optimal_entropic
from rsjax.bellman.planners.penalties import is_large, minimise
from rsjax.bellman.planners.thresholds import Response, huge_penalty, respond, shortfall_penalty
from rsjax.core import Array, Scalar, is_traced, jit
from rsjax.core.numerics import as_stack, at_step, map_in_batches, member, stages, to_device, to_host
from rsjax.mdp import MDP, Lattice, TablePolicy
from rsjax.operators import forward_push
from rsjax.operators.push import prepare_push
from rsjax.risk import OCE, RiskMeasure, SpectralMeasure
from rsjax.risk.spectral import FiniteMixture

_OUT_OF_RECURSIONS = "the search used all its recursions. A coarser resolution allows more"
_NOISE = 1e-12  # Values that differ by this share of the largest return are equal.
_OCE_GAP = 1e-9  # The share of the range of returns to which an OCE's bracket is narrowed.
_CELLS_A_ROUND = 4
_SEARCH_WORK, _FEWEST_RECURSIONS, _MOST_RECURSIONS = 6e10, 24, 4000
_STEP_WORK, _UNTILED_SLOWDOWN = 1e6, 4
_SEARCH_VECTORS = 32  # A search keeps at most this many further vectors over the returns.
_START_QUANTILES = (0.02, 0.1, 0.3, 0.6)  # A local search also starts from the shortfall below each of these.
_ITERATIONS, _LEARNING_RATE, _START_LOGIT = 300, 0.3, 2.0
# Ascents start from the uniform policy, and near the entropic optima at these aversions over the returns' width.
_START_AVERSIONS = (0.0, 30.0, -30.0)

_Steps: TypeAlias = Generator[list[np.ndarray], list[Response], None]
_Box: TypeAlias = tuple[np.ndarray, np.ndarray]
_Blocks: TypeAlias = tuple[jax.Array, ...]


class _Search:
    """One model's search: the best response so far, a bound on the optimum, and how many recursions are left."""

    def __init__(self, lattice: Lattice, risk: Any, recursions: int) -> None:
        self.lattice, self.risk, self.recursions = lattice, risk, recursions
        self.penalty, self.value, self.upper = np.zeros(lattice.size), -np.inf, np.inf
        self.noise = _NOISE * max(abs(lattice.lowest), abs(lattice.highest))
        self.climbed: set[float] = set()  # The values from which `alternate` has gone on.

    def ask(self, penalties: list[np.ndarray]) -> Generator[list[np.ndarray], list[Response], list[Response]]:
        responses = yield penalties
        self.recursions -= len(penalties)
        for penalty, response in zip(penalties, responses, strict=True):
            if response.value > self.value + self.noise:
                self.penalty, self.value = penalty, float(response.value)
        return responses

    def bound_separately(self, shortfall: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Bound a spectral measure by the mixture of the separate CVaR optima, and return their cdf and its tangent.

        `shortfall[b]` is the least expected shortfall below level b, in levels. The slopes of its convex hull are the
        cdf of the distribution whose CVaR at every tau is the optimal one.
        """
        cdf = scipy.optimize.isotonic_regression(np.diff(shortfall)).x if self.lattice.size > 1 else np.zeros(0)
        upper, tangent = _linearise(self.risk, self.lattice.atoms, np.diff(np.clip(cdf, 0, 1), prepend=0, append=1))
        self.upper = float(upper)
        return cdf, np.asarray(tangent)

    def alternate(self, penalties: list[np.ndarray], reserve: int = 0) -> _Steps:
        """From each penalty, take its best policy and that policy's tangent in turn, while `reserve` is not touched."""
        reached = [-np.inf] * len(penalties)
        while penalties and self.recursions > reserve and self.value < self.upper - self.noise:
            responses, rising = (yield from self.ask(penalties)), []
            for response, before in zip(responses, reached, strict=True):
                if response.value > before + self.noise and float(response.value) not in self.climbed:
                    self.climbed.add(float(response.value))
                    rising.append(response)
            penalties = [np.asarray(_linearise(self.risk, self.lattice.atoms, each.probs)[1]) for each in rising]
            reached = [float(response.value) for response in rising]

    def branch_and_bound(self, cells: "_Boxes | _Intervals", gap: float) -> _Steps:
        """Split the cells with the highest bounds until none is more than `gap` above the best value.

        ``cells.tangent`` gives a penalty and a constant, and a cell's bound is the constant less the least expected
        penalty. ``cells.split`` gives smaller cells, which hold every point that could beat a value.
        """
        order, settled = itertools.count(), -np.inf
        queue: list[tuple[float, int, Any]] = [(-self.upper, next(order), cells.root)]
        while queue and self.recursions > 0 and -queue[0][0] > self.value + gap:
            children: list[tuple[Any, float, np.ndarray, float]] = []
            while queue and len(children) < _CELLS_A_ROUND and -queue[0][0] > self.value + gap:
                ceiling, _, cell = heapq.heappop(queue)
                parts: Iterable[Any] = cells.split(cell, self.value)
                children += [(child, -ceiling, *cells.tangent(child)) for child in parts]
            responses = (yield from self.ask([child[2] for child in children])) if children else []
            for (cell, ceiling, _, constant), response in zip(children, responses, strict=True):
                bound = min(ceiling, constant - float(response.expected))
                if bound > self.value + gap:
                    heapq.heappush(queue, (-bound, next(order), cell))
                else:
                    settled = max(settled, bound)
        self.upper = max(settled, -queue[0][0]) if queue else settled


class SearchPlanner(Planner):
    """A planner that asks for many best responses. A subclass gives the steps of the search."""

    _most_work, _aimed_work, _deadline = 3e9, 3e8, math.inf

    def _until(self, deadline: float) -> Planner:
        vars(hurried := copy.copy(self))["_deadline"] = deadline
        return hurried

    def plan(self, mdp: MDP, risk: RiskMeasure) -> Plan:
        return member(self._plan_stack(as_stack(mdp), risk), 0)

    def memory(self, mdp: MDP, risk: RiskMeasure, policies: int = 1) -> int:
        return recursion_bytes(mdp, None, policies + 1) + 8 * _SEARCH_VECTORS * mdp.lattice.size

    def _start(self, models: MDP, searches: list[_Search]) -> Iterable[_Steps]:
        """The steps of each model's search."""
        raise NotImplementedError

    def _plan_stack(self, models: MDP, risk: RiskMeasure) -> Plan:
        recursions = most_recursions(member(models, 0))
        searches = [_Search(models.lattice, risk, recursions) for _ in models.start]
        steps, alone = list(self._start(models, searches)), len(searches) == 1
        size = 1 if alone else min(batch_size(models), 2 * len(searches))
        models = member(models, 0) if alone else to_device(models)

        def batches(asked: list[tuple[int, np.ndarray]]) -> Iterator[tuple[Response, TablePolicy]]:
            for batch in (asked[start : start + size] for start in range(0, len(asked), size)):
                if alone:
                    yield as_stack(respond(models, risk, batch[0][1]))
                    continue
                indices, penalties = map(np.array, zip(*batch, *batch[:1] * (size - len(batch)), strict=True))
                answer = to_host(_respond_batch(models, risk, indices, penalties))
                yield jax.tree.map(operator.itemgetter(slice(len(batch))), answer)

        waiting = dict(enumerate(map(next, steps)))
        while waiting:
            asked = [(index, penalty) for index, penalties in waiting.items() for penalty in penalties]
            rows = (row for part, _ in batches(asked) for row in zip(*map(np.asarray, part), strict=True))
            for index, penalties in list(waiting.items()):
                searches[index].recursions *= time.monotonic() < self._deadline
                try:
                    waiting[index] = steps[index].send([Response(*next(rows)) for _ in penalties])
                except StopIteration:
                    del waiting[index]

        parts = [policy for _, policy in batches([(index, search.penalty) for index, search in enumerate(searches)])]
        policies = parts[0] if len(parts) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
        value, upper = np.array([search.value for search in searches]), np.array([search.upper for search in searches])
        return Plan(value, value, np.where(upper > value + 4 * searches[0].noise, upper, value), policies)


def most_recursions(mdp: MDP) -> int:
    """How many recursions a search may ask for. It counts work, not time, so results are reproducible."""
    work = _STEP_WORK * mdp.horizon + pass_work(mdp) * (1 if is_large(mdp) else _UNTILED_SLOWDOWN)
    return int(np.clip(_SEARCH_WORK / work, _FEWEST_RECURSIONS, _MOST_RECURSIONS))


@jit
def _respond_batch(models: MDP, risk: RiskMeasure, indices: Array, penalties: Array) -> tuple[Response, TablePolicy]:
    return jax.vmap(lambda index, penalty: respond(member(models, index), risk, penalty))(indices, penalties)


class SpectralPlanner(SearchPlanner):
    """Alternates between the best policy for the thresholds and the best thresholds for the policy."""

    method = "a local search over thresholds, bounded by the separate CVaR optima"
    _why_open = "the search is local, and its bound is loose where different tails need different policies"

    def _start(self, models: MDP, searches: list[_Search]) -> Iterable[_Steps]:
        shortfalls = [_shortfall(member(models, 0))] if len(searches) == 1 else np.asarray(_shortfalls(models))
        return map(self._steps, searches, map(np.asarray, shortfalls))

    def _steps(self, search: _Search, shortfall: np.ndarray) -> _Steps:
        (cdf, tangent), levels = search.bound_separately(shortfall), np.arange(search.lattice.size)
        yield from search.alternate([tangent])
        for_mean, thresholds = levels[::-1] * 1.0, np.unique(np.searchsorted(cdf, _START_QUANTILES))
        yield from search.alternate([for_mean, *(np.maximum(b - levels, 0.0) + 1e-6 * for_mean for b in thresholds)])


class MixturePlanner(SpectralPlanner):
    """A finite mixture has finitely many thresholds, so branch and bound can close the gap that alternating leaves."""

    method = "branch and bound over thresholds"
    _why_open = _OUT_OF_RECURSIONS

    def _steps(self, search: _Search, shortfall: np.ndarray) -> _Steps:
        yield from search.alternate([search.bound_separately(shortfall)[1]], reserve=search.recursions // 2)
        yield from search.branch_and_bound(_Boxes(search.risk, search.lattice, shortfall), 2 * search.noise)

    def _break_ties(self, mdp: MDP, risk: SpectralMeasure, found: Plan, probs: Array, weight: float) -> TablePolicy:
        tangent = np.asarray(_linearise(risk, mdp.lattice.atoms, probs)[1])
        return respond(mdp, risk, tangent + weight * np.arange(len(probs))[::-1])[1]


def _shortfall(mdp: MDP) -> Array:
    """The least expected shortfall below each level."""
    found = minimise(mdp, shortfall_penalty())
    columns = -found.first - np.arange(mdp.lattice.size)
    expected = found.expected if is_traced(found) else np.asarray(found.expected)
    return expected[np.clip(columns, 0, len(expected) - 1)] - np.minimum(columns, 0)


@jit
def _shortfalls(models: MDP) -> Array:
    return map_in_batches(_shortfall, (models,), batch_entries(models))


@jit
def _linearise(risk: SpectralMeasure, atoms: jax.Array, probs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The measure of a distribution, and the penalty that is its tangent there. The measure is convex in the cdf."""
    drops = risk.density(jnp.cumsum(probs)).at[-1].set(0)
    return risk.value(atoms, probs), jax.lax.cumsum(drops, reverse=True)


class _Boxes:
    """Boxes of the thresholds of a mixture of CVaRs: a pair of vectors, the first and last level of each."""

    def __init__(self, risk: FiniteMixture, lattice: Lattice, shortfall: np.ndarray) -> None:
        taus, weights = map(np.asarray, risk.mixture())
        below_one = (taus < 1) & (weights > 0)
        self.taus, merged = np.unique(taus[below_one], return_inverse=True)
        self.weights, self.mean_weight = np.bincount(merged, weights[below_one]), weights[taus == 1].sum()
        self.lattice, self.levels = lattice, np.arange(lattice.size)
        self.separately = self.weights[:, None] * (self.levels - shortfall / self.taus[:, None])
        self.best_mean = self.mean_weight * (lattice.size - 1 - shortfall[-1])
        self.root = (np.zeros(len(self.taus), int), np.full(len(self.taus), lattice.size - 1))

    def tangent(self, cell: _Box) -> tuple[np.ndarray, float]:
        first, last = cell
        penalty = self.mean_weight * self.levels[::-1]
        for low, high, slope in zip(first, last, self.weights / self.taus, strict=True):
            penalty[:low] += slope * (high - self.levels[:low])
        constant = self.weights @ last + self.mean_weight * self.levels[-1]
        return self.lattice.step * penalty, self.lattice.lowest + self.lattice.step * constant

    def split(self, cell: _Box, value: float) -> Iterable[_Box]:
        first, last = cell
        if (first == last).all():  # Its tangent is exact, so it comes here only through rounding.
            return
        axis = (self.weights * (last - first)).argmax()
        here, middle = np.arange(len(first)) == axis, (first[axis] + last[axis]) // 2
        for half in ((first, np.where(here, middle, last)), (np.where(here, middle + 1, first), last)):
            if (narrowed := self._narrow(*half, (value - self.lattice.lowest) / self.lattice.step)) is not None:
                yield narrowed

    def _narrow(self, first: np.ndarray, last: np.ndarray, value: float) -> _Box | None:
        """The box without thresholds that are out of order, or whose separate optima cannot beat `value`."""
        first, last = np.maximum.accumulate(first), np.minimum.accumulate(last[::-1])[::-1]
        if (first > last).any():
            return None
        curves = [curve[low : high + 1] for curve, low, high in zip(self.separately, first, last, strict=True)]
        peaks = [curve.max() for curve in curves]
        if (slack := sum(peaks) + self.best_mean - value) <= 0:
            return None
        kept = [np.flatnonzero(curve >= peak - slack)[[0, -1]] for curve, peak in zip(curves, peaks, strict=True)]
        return first + [ends[0] for ends in kept], first + [ends[1] for ends in kept]


class OCEPlanner(SearchPlanner):
    """The optimum is the maximum over b of b + max_π E[u(Z − b)]. The threshold b need not lie on the lattice."""

    method = "branch and bound over thresholds"
    _why_open = _OUT_OF_RECURSIONS

    def _start(self, models: MDP, searches: list[_Search]) -> Iterable[_Steps]:
        return map(self._steps, searches)

    def _steps(self, search: _Search) -> _Steps:
        lattice = search.lattice
        (for_mean,) = yield from search.ask([lattice.highest - lattice.atoms])
        search.upper = lattice.highest - float(for_mean.expected)  # No OCE exceeds the mean.
        cells = _Intervals(search.risk, lattice.atoms, root=(lattice.lowest - lattice.step, lattice.highest))
        yield from search.branch_and_bound(cells, max(_OCE_GAP * lattice.width, search.noise))


@dataclasses.dataclass
class _Intervals:
    """Intervals (low, high] of an OCE's threshold."""

    risk: OCE
    atoms: np.ndarray
    root: tuple[float, float]

    def tangent(self, cell: tuple[float, float]) -> tuple[np.ndarray, float]:
        return np.asarray(tangent_penalty(self.risk, self.atoms, *cell)), cell[1]

    def split(self, cell: tuple[float, float], value: float) -> Iterable[tuple[float, float]]:
        middle = (cell[0] + cell[1]) / 2
        return (cell[0], middle), (middle, cell[1])


@jit
def tangent_penalty(risk: OCE, atoms: jax.Array, low: Scalar, high: Scalar) -> jax.Array:
    """A penalty with b + E[u(Z − b)] ≤ high − E[penalty] on (low, high], or else ≤ its own value at b = low."""
    utility, slope = jax.jvp(risk.utility, (atoms - low,), (jnp.ones_like(atoms),))
    # Any lower penalty keeps the bound valid: a slope that is not a number counts as 0.
    return jnp.minimum(jnp.where(jnp.isfinite(slope), slope, 0) * (high - low) - utility, huge_penalty(utility))


class GradientPlanner(Planner):
    """Gradient ascent on a softmax policy, through the exact evaluation of its return's distribution."""

    method = "gradient ascent, which finds a local optimum and gives no bound on the best"
    traceable = _randomises = True
    _most_work, _aimed_work = 2e7, 1e6

    def plan(self, mdp: MDP, risk: RiskMeasure) -> Plan:
        value, policy = _ascend(mdp, risk)
        return Plan(value, value, np.float64(np.inf), policy)

    def memory(self, mdp: MDP, risk: RiskMeasure, policies: int = 1) -> int:
        columns = sum(len(stage) * mdp.lattice.levels[stage[-1]] for stage in stages(mdp.horizon))
        return model_bytes(mdp) + 8 * mdp.num_states * mdp.num_actions * columns * (16 + 4 * mdp.num_outcomes)


@jit
def _ascend(mdp: MDP, risk: RiskMeasure) -> tuple[jax.Array, TablePolicy]:
    """The best policy seen. Each ascent's first and last policies are tried in their deterministic forms."""
    import optax  # It is slow to import.

    lattice, prepared, parts = mdp.lattice, prepare_push(mdp), stages(mdp.horizon)
    allowed = [jax.vmap(lambda step: at_step(mdp.allowed, step))(np.array(stage))[:, :, None] for stage in parts]
    optimiser = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, _ITERATIONS, 0.003), b2=0.99, eps=1e-15)

    def policy_of(logits: _Blocks, certain: jax.Array) -> TablePolicy:
        masked = [jnp.where(mask, block, -jnp.inf) for block, mask in zip(logits, allowed, strict=True)]
        blocks = tuple(jnp.where(certain, jax.nn.one_hot(b.argmax(-1), b.shape[-1]), jax.nn.softmax(b)) for b in masked)
        return TablePolicy(blocks, jnp.zeros(mdp.horizon, jnp.int32), mdp.num_actions, lattice)

    def objective(logits: _Blocks, certain: jax.Array) -> tuple[jax.Array, TablePolicy]:
        policy = policy_of(logits, certain)
        return risk.value(jnp.asarray(lattice.atoms), forward_push(mdp, policy, prepared)), policy

    def start(aversion: jax.Array, logit: jax.Array) -> _Blocks:
        actions = optimal_entropic(mdp, aversion / (lattice.width or 1), True)[1].blocks[0]
        table = logit * jax.nn.one_hot(actions, mdp.num_actions)
        return tuple(jnp.repeat(table[stage.start : stage.stop], lattice.levels[stage[-1]], 2) for stage in parts)

    def ascend(best: tuple[jax.Array, TablePolicy], origin: tuple[jax.Array, jax.Array]) -> tuple[tuple, None]:
        def climb(index: jax.Array, state: tuple) -> tuple:
            logits, moments, best = state
            tried, slopes = jax.value_and_grad(objective, has_aux=True)(logits, (index == 0) | (index == _ITERATIONS))
            better = (tried[0] > best[0]) | jnp.isnan(best[0])
            downhill = jax.tree.map(lambda slope: jnp.where(jnp.isfinite(slope), -slope, 0), slopes)
            updates, moments = optimiser.update(downhill, moments)
            best = jax.tree.map(lambda new, old: jnp.where(better, new, old), tried, best)
            return optax.apply_updates(logits, updates), moments, best

        logits = start(*origin)
        return jax.lax.fori_loop(0, _ITERATIONS + 1, climb, (logits, optimiser.init(logits), best))[2], None

    shapes = [(len(stage), mdp.num_states, lattice.levels[stage[-1]], mdp.num_actions) for stage in parts]
    nothing = jnp.full((), jnp.nan, float), policy_of(tuple(map(jnp.zeros, shapes)), jnp.asarray(False))
    origins = jnp.array([0.0, *_START_AVERSIONS]), jnp.array([0.0] + [_START_LOGIT] * len(_START_AVERSIONS))
    return jax.lax.scan(ascend, nothing, origins)[0]
