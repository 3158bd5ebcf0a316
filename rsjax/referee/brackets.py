"""Bounds on a risk measure from the cells of a counter, and the choice of that counter's marks.

A *bracket* takes the mass, the mean, the variance and the range of the return in each cell, and gives a lower bound,
an estimate and an upper bound. The marks decide how narrow it is, and never whether it holds.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, is_traced
from rsjax.mdp import MDP
from rsjax.operators.cells import Cells
from rsjax.risk import CVaR, RiskMeasure, form_of

# The shares of a cell's mass between which its extreme distributions are cut into pieces.
_CUTS = 0, 0.004, 0.03, 0.15, 0.33, 0.5, 0.67, 0.85, 0.97, 0.996, 1
_THRESHOLDS = -3, -1, 0, 1, 3, 10  # In standard deviations below the mean of the cell that holds the VaR.

STRIDES = (64, 32, 16, 8, 4, 1)  # A score is first tried on every 64th mark.
PILOTS = 33
_BEYOND = 0.03, 0.07, 0.15, 0.3, 0.6, 1.2, 3, 10  # Marks outside the pilots' range, in widths of it.
_MOST_EVEN_MARKS, _GROWTH = 512, 0.16  # Of the coarsest counter. Beyond its even marks, each gap grows by this share.
_MOST_CELLS, _MOST_MARKS = 5 * 10**6, 2 * 10**7  # Of a finer counter: (state, mark) and (step, mark).


class Moments(NamedTuple):
    """The return in each cell, as [K, 1] arrays. It lies from `down` under its mean to `up` over it."""

    mass: jax.Array
    mean: jax.Array
    deviation: jax.Array
    down: jax.Array
    up: jax.Array

    @classmethod
    def of(cls, cells: Cells, marks: Array) -> Self:
        """The moments of cells that end at these marks, with a total mass of 1."""
        held = cells.mass > 0
        first, second = (
            jnp.where(held, part / jnp.where(held, cells.mass, 1), 0) for part in (cells.first, cells.second)
        )
        down, up = (jnp.where(held, jnp.maximum(end, 0), 0) for end in (cells.below + first, cells.above - first))
        # The range bounds the variance too, which serves where rounding or overflow has spoiled the difference.
        deviation = jnp.fmin(jnp.sqrt(jnp.maximum(second - first**2, 0)), jnp.sqrt(down) * jnp.sqrt(up))
        return cls(*jnp.stack([cells.mass / cells.mass.sum(), marks + first, deviation, down, up])[..., None])

    def value(self, risk: RiskMeasure, offsets: Array, shares: Array) -> jax.Array:
        """The measure if these shares [K, n] of each cell's mass lie so far from its mean."""
        atoms, probs = jnp.broadcast_arrays(self.mean + offsets, self.mass * shares)
        return risk.value(*jax.lax.sort((atoms.ravel(), probs.ravel()), is_stable=False))

    def estimate(self, risk: RiskMeasure) -> jax.Array:
        """The measure if each cell's mass lies one standard deviation to either side of its mean."""
        return self.value(risk, self.deviation * np.array([-1, 1]), np.array(0.5))

    def at_ends(self) -> tuple[jax.Array, jax.Array]:
        """The most mass that a cell can have at its least return, and at its greatest, by Cantelli's inequality."""
        varies, deviation = self.deviation > 0, jnp.where(self.deviation > 0, self.deviation, 1)
        least, most = (jnp.where(varies, 1 / (1 + (end / deviation) ** 2), 0.5) for end in (self.down, self.up))
        return jnp.maximum(least, 1e-30), jnp.maximum(most, 1e-30)


Bracket: TypeAlias = Callable[[Any, Moments], tuple[jax.Array, jax.Array, jax.Array]]


def of_cvars(risk: CVaR, cells: Moments) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A mixture of CVaRs, with no sorting.

    The mean of any share tau of the episodes is at least the CVaR. For any b, the CVaR is at least b − E(b − Z)⁺ / tau,
    and in a cell with mean m and variance v, E(b − Z)⁺ is at most (√(v + (b − m)²) + b − m) / 2 (Scarf, 1958). The
    cell's range improves on that towards both of its ends.
    """
    (mass, mean, deviation, down, up), (at_least, at_most) = cells, cells.at_ends()
    before = jnp.cumulative_sum(mass[:-1], axis=0, include_initial=True)

    def one(tau: jax.Array) -> jax.Array:
        taken = jnp.where(tau < 1, jnp.clip(tau - before, 0, mass), mass)
        upper, cell = (taken * mean).sum() / tau, jnp.where(taken > 0, jnp.arange(len(mass))[:, None], 0).max()
        thresholds = mean[cell] - deviation[cell] * np.array(_THRESHOLDS)
        gap = thresholds - mean
        most = (jnp.hypot(deviation, gap) + gap) / 2
        most = jnp.where((gap + down) * 2 * (1 - at_least) <= down, at_least * jnp.maximum(gap + down, 0), most)
        most = jnp.where((up - gap) * 2 * (1 - at_most) <= up, gap + at_most * jnp.maximum(up - gap, 0), most)
        likely = (jnp.maximum(gap - deviation, 0) + jnp.maximum(gap + deviation, 0)) / 2
        lower, estimate = ((thresholds - (mass * shortfall).sum(0) / tau).max() for shortfall in (most, likely))
        return jnp.where(tau < 1, jnp.stack([jnp.minimum(lower, upper), estimate, upper]), upper)

    taus, weights = risk.mixture()
    lower, estimate, upper = weights @ jax.vmap(one)(taus)
    return lower, estimate, upper


def in_convex_order(risk: RiskMeasure, cells: Moments) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A measure that a mean-preserving spread can only lower, or only raise.

    Each cell's distribution is a spread of its mean. In turn, the one whose shortfalls are the bounds of `of_cvars` is
    a spread of it. That one has mass at both ends of the range, and between them the quantile (2u − 1) / 2√(u(1 − u))
    in standard deviations. Each piece of it is spread further, to its own two ends.
    """
    at_least, at_most = cells.at_ends()
    cuts = np.array(_CUTS)
    under, over = jnp.clip(cuts, at_least, 1 - at_most), jnp.clip(1 - cuts, at_most, 1 - at_least)
    under, over = jnp.maximum(under, 1e-30), jnp.maximum(over, 1e-30)
    root = jnp.sqrt(under * over)
    offsets = jnp.clip(cells.deviation * (under - over) / (2 * root), -cells.down, cells.up)
    pieces = jnp.diff(under) / (root[:, :-1] + root[:, 1:])
    shares = root * (jnp.pad(pieces, [(0, 0), (1, 0)]) + jnp.pad(pieces, [(0, 0), (0, 1)]))
    spread = cells.value(risk, jnp.hstack([-cells.down, offsets, cells.up]), jnp.hstack([at_least, shares, at_most]))
    plain = cells.value(risk, np.zeros(1), np.ones(1))
    return jnp.minimum(spread, plain), cells.estimate(risk), jnp.maximum(spread, plain)


def in_stochastic_order(risk: RiskMeasure, cells: Moments) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A measure for which more reward is never worse.

    By Cantelli's inequality, a cell's u-quantile is at most √((1 − u) / u) standard deviations below its mean, and
    likewise above it.
    """
    cuts = np.array(_CUTS[:-1])
    reach, shares = cells.deviation * np.sqrt((1 - cuts) / np.maximum(cuts, 1e-30)), np.diff(_CUTS)
    lower, upper = (
        cells.value(risk, offsets, shares)
        for offsets in (-jnp.minimum(reach, cells.down), jnp.minimum(reach, cells.up))
    )
    return lower, cells.estimate(risk), upper


def bracket_for(risk: RiskMeasure, mdp: MDP) -> Bracket | None:
    """The narrowest bracket that is proved for a measure, if there is any."""
    form = form_of(risk)
    if form.is_mixture:
        return of_cvars
    if form.convex_order:
        return in_convex_order
    return in_stochastic_order if form.is_monotone(mdp.lattice.lowest, mdp.lattice.highest) else None


def spaced_marks(mdp: MDP, usual: np.ndarray, widest: np.ndarray, spacing: float) -> tuple[np.ndarray, tuple[int, ...]]:
    """[H + 1, K] marks, and the strides at which to try them.

    At the first stride they are `spacing` apart within the `usual` range of each step, and ever further apart out to
    the `widest`. Where episodes can end early, every step has the same marks, so that an ended episode keeps its own.
    """
    if is_traced(mdp) or np.any(mdp.terminal):
        usual, widest = (np.broadcast_to([ends.min(), ends.max()], ends.shape) for ends in (usual, widest))
    spacing = max(spacing, np.ptp(usual, axis=1).max() / _MOST_EVEN_MARKS, 1e-6 * np.abs(usual).max())
    first = spacing * np.floor(usual[:, :1] / spacing)
    even = math.ceil(np.ptp(usual, axis=1).max() / spacing) + 1
    reach = np.array([(first - widest[:, :1]).max(), (widest[:, 1:] - first).max() - even * spacing]).clip(0)
    left, right = np.ceil(np.log1p(_GROWTH * reach / spacing) / _GROWTH).astype(int).tolist()
    count = _rounded_up(left + even + right)
    most = min(_MOST_CELLS / mdp.num_states, _MOST_MARKS / mdp.horizon)
    finest = min(stride for stride in STRIDES if stride == STRIDES[0] or count * STRIDES[0] / stride <= most)
    index = np.arange(count * STRIDES[0] // finest + 1) * finest / STRIDES[0] - left
    beyond = index - (within := index.clip(0, count - left - right))
    marks = first + spacing * (within + np.sign(beyond) * np.expm1(_GROWTH * np.abs(beyond)) / _GROWTH)
    marks[0] = 0
    return marks, tuple(stride // finest for stride in STRIDES if stride >= finest)


def own_marks(so_far: Array, between: int, static: Array) -> jax.Array:
    """[H + 1, N] marks where one policy's episodes go, from the rewards so far [PILOTS, H + 1] of some of them.

    Each eighth of these episodes gets `between` even gaps, so the policy is told its reward so far on its own scale,
    however far that is from the best policy's. A sum that many episodes share is a mark.
    """
    knots = jnp.sort(so_far.T, stable=False)[:, :: PILOTS // 8]
    inner = knots[:, :-1, None] + jnp.diff(knots)[..., None] * (np.arange(between) / between)
    first, last = knots[:, :1], knots[:, -1:]
    beyond = jnp.maximum(last - first, 1e-4 * jnp.abs(last)) * np.array(_BEYOND)
    marks = jnp.hstack([first - beyond[:, ::-1], inner.reshape(len(knots), -1), last, last + beyond])
    return marks.clip(static[:, :1], static[:, -1:])


def _rounded_up(count: int) -> int:
    """Similar problems then have the same shapes, and share one compiled program."""
    return count + -count % (1 << max(count.bit_length() - 2, 0))
