"""The planners for spectral measures, which are mixtures of CVaRs with one threshold for each."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import isotonic_regression

from rsjax.bellman.penalties.recursion import minimise
from rsjax.bellman.penalties.responses import Search, batch_entries, respond
from rsjax.bellman.planners.base import Plan
from rsjax.bellman.planners.search import Incumbent, SearchPlanner, branch_and_bound
from rsjax.bellman.planners.thresholds import shortfall_penalty
from rsjax.core import Array, is_traced
from rsjax.core.numerics import map_in_batches, member
from rsjax.mdp import MDP, Lattice
from rsjax.risk import SpectralMeasure


class SpectralPlanner(SearchPlanner):
    """Alternates between the best policy for the thresholds and the best thresholds for the policy."""

    method = "a local search over thresholds, bounded by the separate CVaR optima"
    _exact = False

    def _searches(self, models: MDP, risk: SpectralMeasure, budget: int) -> list[Search]:
        shortfalls = [_shortfall(member(models, 0))] if len(models.start) == 1 else np.asarray(_shortfalls(models))
        return [_search(risk, models.lattice, np.asarray(curve), budget, self._exact) for curve in shortfalls]


class MixturePlanner(SpectralPlanner):
    """A finite mixture has finitely many thresholds, so branch and bound can close the gap that alternating leaves."""

    method = "branch and bound over thresholds"
    _exact = True

    def _leaning_to_the_mean(self, mdp: MDP, risk: Any, found: Plan, probs: np.ndarray, weight: float) -> Any:
        tangent = np.asarray(_linearise(risk, mdp.lattice.atoms, probs)[1])
        return respond(mdp, risk, tangent + weight * np.arange(len(probs))[::-1])[1]


def _shortfall(mdp: MDP) -> Array:
    """The least expected shortfall below each level."""
    found = minimise(mdp, shortfall_penalty())
    columns = -found.first - np.arange(mdp.lattice.size)
    expected = found.expected if is_traced(found) else np.asarray(found.expected)
    return expected[np.clip(columns, 0, len(expected) - 1)] - np.minimum(columns, 0)


@jax.jit
def _shortfalls(models: MDP) -> Array:
    return map_in_batches(_shortfall, (models,), batch_entries(models))


def _search(risk: SpectralMeasure, lattice: Lattice, shortfall: np.ndarray, budget: int, exact: bool) -> Search:
    """Alternate between policy and thresholds from several starts, then, if `exact`, branch and bound.

    `shortfall[b]` is the least expected shortfall below level b, in levels. The slopes of its convex hull are the cdf
    of the law whose CVaR at every tau is the optimal one. The measure of that law is the same mixture of the separate
    optima, and so bounds the optimum.
    """
    best, levels = Incumbent(lattice, budget), np.arange(lattice.size)
    slopes = isotonic_regression(np.diff(shortfall)).x if lattice.size > 1 else np.zeros(0)
    ideal = np.diff(np.clip(slopes, 0, 1), prepend=0, append=1)
    upper, first = map(np.asarray, _linearise(risk, lattice.atoms, ideal))
    starts = [first, levels[::-1] * 1.0]
    thresholds = np.unique(np.searchsorted(slopes, [0.02, 0.1, 0.3, 0.6]))
    later = [np.maximum(threshold - levels, 0.0) + 1e-6 * starts[1] for threshold in thresholds]

    seen: set[float] = set()
    for penalties in [starts[:1]] if exact else [starts[:1], starts[1:] + later]:
        reached = [-np.inf] * len(penalties)
        while penalties and best.budget > (budget // 2 if exact else 0) and best.value < upper - best.noise:
            responses, rising = (yield from best.ask(penalties)), []
            for response, before in zip(responses, reached, strict=True):
                if response.value > before + best.noise and float(response.value) not in seen:
                    seen.add(float(response.value))
                    rising.append(response)
            penalties = [np.asarray(_linearise(risk, lattice.atoms, response.probs)[1]) for response in rising]
            reached = [float(response.value) for response in rising]
    if not exact:
        return best.found(float(upper))
    boxes = _Boxes(risk, lattice, shortfall)
    return (yield from branch_and_bound(best, boxes, boxes.root, float(upper), 2 * best.noise))


@jax.jit
def _linearise(risk: SpectralMeasure, atoms: jax.Array, probs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The measure of a law, and the penalty that is its tangent there. The measure is convex in the cdf."""
    drops = risk.density(jnp.cumsum(probs)).at[-1].set(0)
    return risk.value(atoms, probs), jax.lax.cumsum(drops, reverse=True)


class _Boxes:
    """Boxes of the thresholds of a mixture of CVaRs: a pair of vectors, the first and last level of each."""

    def __init__(self, risk: SpectralMeasure, lattice: Lattice, shortfall: np.ndarray) -> None:
        taus, weights = map(np.asarray, risk.mixture())
        below_one = (taus < 1) & (weights > 0)
        self.taus, merged = np.unique(taus[below_one], return_inverse=True)
        self.weights, self.mean_weight = np.bincount(merged, weights[below_one]), weights[taus == 1].sum()
        self.lattice, self.levels = lattice, np.arange(lattice.size)
        self.separately = self.weights[:, None] * (self.levels - shortfall / self.taus[:, None])
        self.best_mean = self.mean_weight * (lattice.size - 1 - shortfall[-1])
        self.root = (np.zeros(len(self.taus), int), np.full(len(self.taus), lattice.size - 1))

    def tangent(self, cell: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, float]:
        first, last = cell
        penalty = self.mean_weight * self.levels[::-1]
        for low, high, slope in zip(first, last, self.weights / self.taus, strict=True):
            penalty[:low] += slope * (high - self.levels[:low])
        constant = self.weights @ last + self.mean_weight * self.levels[-1]
        return self.lattice.step * penalty, self.lattice.lowest + self.lattice.step * constant

    def split(self, cell: tuple[np.ndarray, np.ndarray], value: float) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        first, last = cell
        if (first == last).all():  # Its tangent is exact, so it comes here only through rounding.
            return
        axis = (self.weights * (last - first)).argmax()
        here, middle = np.arange(len(first)) == axis, (first[axis] + last[axis]) // 2
        for half in ((first, np.where(here, middle, last)), (np.where(here, middle + 1, first), last)):
            if (narrowed := self._narrow(*half, (value - self.lattice.lowest) / self.lattice.step)) is not None:
                yield narrowed

    def _narrow(self, first: np.ndarray, last: np.ndarray, value: float) -> tuple[np.ndarray, np.ndarray] | None:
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
