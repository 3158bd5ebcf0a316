"""Searches over thresholds, for spectral measures and optimised certainty equivalents.

Both kinds of measure are a maximum, over thresholds, of an expected utility. For fixed thresholds one recursion finds
the best policy. The objective is not concave in the thresholds, so a bound has to cover all of them.

The bounds share one argument. For the optimal policy alone, the objective is concave in each threshold. If a cell
holds that policy's best thresholds, the tangent at the cell's lower end rises, so its height at the upper end is at
least the optimum. That height is an expected utility, and one recursion maximises it over policies. Its excess is
quadratic in the cell's size, so bisection closes the gap quickly.
"""

import heapq
import itertools
from collections.abc import Generator, Iterable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import isotonic_regression

from rsjax.bellman.responses import Found, Response, Search
from rsjax.mdp import Lattice
from rsjax.risk import OCE, SpectralMeasure
from rsjax.risk.cvar import FiniteMixture

_NOISE = 1e-12
"""Values that differ by this share of the largest return are equal."""
_OCE_GAP = 1e-9
_CELLS_A_ROUND = 2
HUGE_PENALTY = 1e250


class _Best:
    """The best response so far, and how many more a search may ask for."""

    def __init__(self, lattice: Lattice, budget: int) -> None:
        self.penalty, self.value, self.budget = np.zeros(lattice.size), -np.inf, budget
        self.noise = _NOISE * max(abs(lattice.lowest), abs(lattice.highest))

    def ask(self, penalties: list[np.ndarray]) -> Generator[list[np.ndarray], list[Response], list[Response]]:
        responses = yield penalties
        self.budget -= len(penalties)
        for penalty, response in zip(penalties, responses, strict=True):
            if response.value > self.value + self.noise:
                self.penalty, self.value = penalty, float(response.value)
        return responses

    def found(self, upper: float) -> Found:
        return Found(self.penalty, self.value, upper if upper > self.value + 4 * self.noise else self.value)


class _Cells(Protocol):
    """A way to cut the thresholds into cells."""

    def tangent(self, cell: Any) -> tuple[np.ndarray, float]:
        """A penalty and a constant: the cell's bound is the constant less the least expected penalty."""

    def split(self, cell: Any, value: float) -> Iterable[Any]:
        """Smaller cells that hold every point of this one that could beat `value`."""


def _branch_and_bound(best: _Best, cells: _Cells, root: Any, upper: float, gap: float) -> Search:
    """Split the cells with the highest bounds until none is more than `gap` above the best value."""
    order = itertools.count()
    queue, settled = [(-upper, next(order), root)], -np.inf
    while queue and best.budget > 0 and -queue[0][0] > best.value + gap:
        children: list[tuple[Any, float, np.ndarray, float]] = []
        while queue and len(children) < 2 * _CELLS_A_ROUND and -queue[0][0] > best.value + gap:
            ceiling, _, cell = heapq.heappop(queue)
            children += [(child, -ceiling, *cells.tangent(child)) for child in cells.split(cell, best.value)]
        responses = (yield from best.ask([child[2] for child in children])) if children else []
        for (cell, ceiling, _, constant), response in zip(children, responses, strict=True):
            bound = min(ceiling, constant - float(response.expected))
            if bound > best.value + gap:
                heapq.heappush(queue, (-bound, next(order), cell))
            else:
                settled = max(settled, bound)
    return best.found(max(settled, -queue[0][0]) if queue else settled)


def search_spectral(risk: SpectralMeasure, lattice: Lattice, shortfall: np.ndarray, budget: int) -> Search:
    """Alternate between policy and thresholds from several starts, then, for a finite mixture, branch and bound.

    `shortfall[b]` is the least expected shortfall below level b, in levels. The slopes of its convex hull are the cdf
    of the law whose CVaR at every tau is the optimal one. The measure of that law is the same mixture of the separate
    optima, and so bounds the optimum.
    """
    best, levels = _Best(lattice, budget), np.arange(lattice.size)
    slopes = isotonic_regression(np.diff(shortfall)).x if lattice.size > 1 else np.zeros(0)
    ideal = np.diff(np.clip(slopes, 0, 1), prepend=0, append=1)
    upper, first = map(np.asarray, _linearise(risk, lattice.atoms, ideal))
    starts = [first, levels[::-1] * 1.0]
    thresholds = np.unique(np.searchsorted(slopes, [0.02, 0.1, 0.3, 0.6]))
    later = [np.maximum(threshold - levels, 0.0) + 1e-6 * starts[1] for threshold in thresholds]
    exact = isinstance(risk, FiniteMixture)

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
            reached = [response.value for response in rising]
    if not exact:
        return best.found(float(upper))
    boxes = _Boxes(risk, lattice, shortfall)
    return (yield from _branch_and_bound(best, boxes, boxes.root, float(upper), 2 * best.noise))


@jax.jit
def _linearise(risk: SpectralMeasure, atoms: jax.Array, probs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The measure of a law, and the penalty that is its tangent there. The measure is convex in the cdf."""
    drops = risk.density(jnp.cumsum(probs)).at[-1].set(0)
    return risk.value(atoms, probs), jax.lax.cumsum(drops, reverse=True)


class _Boxes:
    """Boxes of the thresholds of a mixture of CVaRs: a pair of vectors, the first and last level of each."""

    def __init__(self, risk: SpectralMeasure, lattice: Lattice, shortfall: np.ndarray) -> None:
        taus, weights = map(np.asarray, risk.mixture())
        tails = (taus < 1) & (weights > 0)
        self.taus, merged = np.unique(taus[tails], return_inverse=True)
        self.weights, self.mean_weight = np.bincount(merged, weights[tails]), weights[taus == 1].sum()
        self.lattice, self.levels = lattice, np.arange(lattice.size)
        self.alone = self.weights[:, None] * (self.levels - shortfall / self.taus[:, None])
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

    def _narrow(self, first: np.ndarray, last: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray] | None:
        """The box without thresholds that are out of order, or whose separate optima cannot beat `level`."""
        first, last = np.maximum.accumulate(first), np.minimum.accumulate(last[::-1])[::-1]
        if (first > last).any():
            return None
        curves = [curve[low : high + 1] for curve, low, high in zip(self.alone, first, last, strict=True)]
        peaks = [curve.max() for curve in curves]
        if (slack := sum(peaks) + self.best_mean - level) <= 0:
            return None
        kept = [np.flatnonzero(curve >= peak - slack)[[0, -1]] for curve, peak in zip(curves, peaks, strict=True)]
        return first + [ends[0] for ends in kept], first + [ends[1] for ends in kept]


def search_oce(risk: OCE, lattice: Lattice, budget: int) -> Search:
    """Branch and bound over the threshold, which need not lie on the lattice."""
    best = _Best(lattice, budget)
    # No OCE exceeds the mean.
    (for_mean,) = yield from best.ask([lattice.highest - lattice.atoms])
    upper, gap = lattice.highest - float(for_mean.expected), max(_OCE_GAP * lattice.width, best.noise)
    root = (lattice.lowest - lattice.step, lattice.highest)
    return (yield from _branch_and_bound(best, _Intervals(risk, lattice.atoms), root, upper, gap))


class _Intervals:
    """Intervals (low, high] of an OCE's threshold."""

    def __init__(self, risk: OCE, atoms: np.ndarray) -> None:
        self.risk, self.atoms = risk, atoms

    def tangent(self, cell: tuple[float, float]) -> tuple[np.ndarray, float]:
        return np.asarray(_tangent_penalty(self.risk, self.atoms, *cell)), cell[1]

    def split(self, cell: tuple[float, float], value: float) -> Iterable[tuple[float, float]]:
        middle = (cell[0] + cell[1]) / 2
        return (cell[0], middle), (middle, cell[1])


@jax.jit
def _tangent_penalty(risk: OCE, atoms: jax.Array, low: float, high: float) -> jax.Array:
    utility, slope = jax.jvp(risk.utility, (atoms - low,), (jnp.ones_like(atoms),))
    # Any lower penalty keeps the bound valid: a slope that is not a number counts as 0.
    return jnp.minimum(jnp.where(jnp.isfinite(slope), slope, 0) * (high - low) - utility, HUGE_PENALTY)
