"""Extended value iteration: planning in a set of mixtures, with the best mixture chosen afresh at each backup.

Let x_j be the expected penalty of (s, y, a) under the j-th base, and let Θ̂ be the set. The backup is

    Q_h(s, y, a) = min over θ in Θ̂ of θ·x,    V_h(s, y) = min_a Q_h(s, y, a).

A single θ of Θ̂ is one of those choices, so the value is at least the optimal value of every member. With one base it
is ordinary planning. All of it can be traced and differentiated.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.bellman.planners.penalties import Penalty
from rsjax.bellman.planners.search import tangent_penalty
from rsjax.bellman.planners.thresholds import tail_penalty
from rsjax.core import Array, Index, InputError, Node, Scalar
from rsjax.core.numerics import at_step, resize, stages
from rsjax.mdp import TablePolicy, Task
from rsjax.mdp.reach import lattice_rewards
from rsjax.operators import Induction, OutcomeWeights, expectation
from rsjax.operators.induction import Greedy, StageWindows, greedy_minimum, maximise_threshold, run_induction
from rsjax.operators.markov import greedy_maximum, markov_induction, targets_of
from rsjax.risk import RiskMeasure, form_of
from rsjax.risk.entropic import certainty_equivalent

Least: TypeAlias = Callable[[Index, jax.Array], jax.Array]  # From a step and x [d, ...] to the least θ·x in the set.

_MOST_SPLITS = 32
_SETTLED = 1e-6  # The share of the range of returns to within which the best threshold of an OCE is sought.
_HUGE_PENALTY = 1e30


class ExtendedPlan(Node):
    """What extended value iteration finds."""

    value: jax.Array  # The optimistic value, in reward units.
    policy: TablePolicy
    # V_{h+1}: [H, S] values under the mean and entropic risk. Else [H, S, columns] penalties, of which column
    # u + shift follows column u of the policy's step h.
    following: jax.Array

    def penalties(self, task: Task, risk: RiskMeasure, level: Array, codes: Array) -> jax.Array:
        """[H, C]: the function of the outcome whose expectation each step minimised, at the levels [H] and `codes`."""
        steps, (state, shift) = jnp.arange(task.horizon)[:, None], jnp.divmod(codes, task.lattice.span)
        if (aversion := form_of(risk).aversion) is not None:
            totals = lattice_rewards(task.lattice, steps, shift) + self.following[steps, state]
            return _disutility(totals, aversion, 1)[0]
        last = np.concatenate([np.full(len(block), block.shape[2] - 1) for block in self.policy.blocks])
        return self.following[steps, state, jnp.clip(level + self.policy.offset, 0, last)[:, None] + shift]


class _Backup(NamedTuple):
    """The arguments of `extended_plan` that each step reads."""

    bases: OutcomeWeights
    least: Least | None
    exploring: Scalar | None = None

    def explore(self, best: Greedy, allowed: jax.Array) -> Greedy:
        """`best` with the same value, and the derivative that `exploring` asks for."""
        if self.exploring is None:
            return best
        allowed = allowed.reshape(allowed.shape + (1,) * (best.q.ndim - 2))
        gap = jnp.where(allowed, best.q - best.value[:, None], 0).sum(1) / allowed.sum(1)
        return best._replace(value=best.value + self.slope_of(gap))

    def slope_of(self, gap: jax.Array) -> Scalar:
        """Zero, with `exploring` times the derivative of `gap`."""
        return 0.0 if self.exploring is None else self.exploring * (gap - jax.lax.stop_gradient(gap))


def check_extended(risk: RiskMeasure) -> None:
    """Require a measure that `extended_plan` can optimise."""
    if (form := form_of(risk)).aversion is None and not form.is_oce:
        raise InputError(
            "an infinite class can be planned for the mean, CVaR, mean-CVaR, an OCE and entropic risk, and not for "
            f"{type(risk).__name__}. For that, list some of its members with mixture_models or grid_models."
        )


def extended_plan(
    task: Task, bases: OutcomeWeights, risk: RiskMeasure, least: Least | None = None, exploring: Scalar | None = None
) -> ExtendedPlan:
    """The best policy in a set of mixtures of `bases`, whose weights are [T, d, S, A, C]. With no `least`, d is 1.

    `exploring` changes only the value's derivative, to that of a policy that chooses its threshold and each action at
    random with this probability. The true derivative is blind to what the best policy avoids, and is often 0.
    """
    backup, form = _Backup(bases, least, exploring), form_of(risk)
    if form.aversion is not None:
        return _markov_plan(task, backup, form.aversion)
    if form.tail is not None:
        return _threshold_plan(task, backup, tail_penalty(*form.tail, task.lattice))
    fixed, fixed_risk = _Backup(jax.lax.stop_gradient(bases), least), jax.lax.stop_gradient(risk)
    point, gap = _best_point(lambda *ends: _tangent_plan(task, fixed, fixed_risk, *ends).value, task)
    found = _tangent_plan(task, backup, risk, point, point)
    return found.replace(value=found.value + gap)


def _disutility(values: jax.Array, aversion: Scalar, axis: int) -> tuple[jax.Array, jax.Array]:
    """(exp(−aversion·(values − origin)) − 1) / aversion, and the origin along `axis` from which nothing overflows."""
    origin = jnp.where(aversion < 0, values.max(axis, keepdims=True), values.min(axis, keepdims=True))
    rate = jnp.where(aversion == 0, 1, aversion)
    return jnp.where(aversion == 0, origin - values, jnp.expm1(-rate * (values - origin)) / rate), origin


def _markov_plan(task: Task, backup: _Backup, aversion: Scalar) -> ExtendedPlan:
    """The expectation of the exponential utility is linear in θ, and V_h(s) is its certainty equivalent."""

    def back_up(step: Index, following: jax.Array) -> Greedy:
        now = backup.bases.at(step)
        each = certainty_equivalent(targets_of(task, step, now, following), jnp.asarray(now.weight), aversion)
        q = each.max(0)
        if backup.least is not None:
            x, origin = _disutility(each, aversion, 0)
            found, rate = backup.least(step, x), jnp.where(aversion == 0, 1, aversion)
            found -= 8 * jnp.finfo(found.dtype).eps * abs(found)  # The logarithm can magnify rounding without bound.
            mixed = origin[0] - jnp.where(aversion == 0, found, jnp.log1p(rate * found) / rate)
            q = jnp.where(found > x.min(0), jnp.fmin(mixed, q), q)
        return backup.explore(greedy_maximum(task, step, q), at_step(task.allowed, step))._replace(q=following)

    found = markov_induction(task, back_up)
    return ExtendedPlan(certainty_equivalent(found.value, task.start, aversion), found.policy, jnp.asarray(found.q))


def _threshold_plan(task: Task, backup: _Backup, penalty: Penalty) -> ExtendedPlan:
    """The maximum over the lattice's thresholds b of b − min E[penalty(Z − b)]."""
    found, lattice = _induction(task, backup, penalty), task.lattice
    best, threshold = maximise_threshold(found.expected, found.first, 1.0)
    best += backup.slope_of(-found.expected.mean() - best)
    assert found.q is not None
    columns = max(block.shape[2] for block in found.q)
    following = jnp.concatenate([resize(block, columns) for block in found.q])
    return ExtendedPlan(lattice.lowest + lattice.step * best, found.greedy(threshold), following)


def _induction(task: Task, backup: _Backup, penalty: Penalty) -> Induction:
    """Backward induction for every threshold at once. In place of Q it keeps the values that each step read."""

    @functools.partial(jax.checkpoint, static_argnums=2)  # A derivative would otherwise store every outcome's values.
    def expected(now: OutcomeWeights, following: jax.Array, width: int) -> jax.Array:
        return jax.vmap(lambda weight: expectation(now.replace(weight=weight), following, width))(now.weight)

    def back_up(step: Index, following: jax.Array, width: int) -> Greedy:
        x, allowed = expected(backup.bases.at(step), following, width), at_step(task.allowed, step)
        q = x[0] if backup.least is None else backup.least(step, x)
        return backup.explore(greedy_minimum(q, allowed, penalty.scale), allowed)._replace(q=following)

    last = jnp.broadcast_to(penalty.values * 1.0, (task.num_states, len(penalty.values)))
    return run_induction(task, _window(task, penalty), last, back_up, (penalty.left, penalty.right))


def _window(task: Task, penalty: Penalty) -> StageWindows:
    """The positions that an episode can reach, and from which it may still end where the penalty bends."""
    (low, high), levels = task.return_levels, np.array(task.lattice.levels[:-1])
    first = np.maximum(penalty.origin - (task.lattice.size - levels), -high)
    widths = np.minimum(levels - 1 - low, penalty.origin + len(penalty.values) - 1) - first + 1
    by_stage = {stage: int(widths[stage.start : stage.stop].max()) for stage in stages(task.horizon)}
    return StageWindows((*first.tolist(), penalty.origin), by_stage, -high, high - low + 1)


def _tangent_plan(task: Task, backup: _Backup, risk: RiskMeasure, start: Scalar, end: Scalar) -> ExtendedPlan:
    """A bound on the OCE over the thresholds that lie between `start` and `end` points below one of the lattice's."""
    (low, high), step = task.return_levels, task.lattice.step
    positions = jnp.arange(-high, task.lattice.size - low, dtype=float)
    values = tangent_penalty(risk, step * positions, -step * end, -step * start)
    values = jnp.clip(values, -_HUGE_PENALTY * step, _HUGE_PENALTY * step) / step
    found = _threshold_plan(task, backup, Penalty(values, scale=1.0, origin=-high))
    return found.replace(value=found.value - step * start)


def _best_point(bound: Callable[[Scalar, Scalar], jax.Array], task: Task) -> tuple[jax.Array, jax.Array]:
    """The best point of [0, 1] that branch and bound finds, and the most by which another may be better.

    `bound` is at least the height of every point of an interval, and is exact for a single point.
    """

    def split(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        ends, bounds, count, point, height = state
        start, end = ends[top := bounds.argmax()]
        middle, rows = (start + end) / 2, jnp.stack([top, count])
        tried = jnp.where(count == 1, 0, middle)  # The best threshold is often on the lattice.
        parts = jnp.array([[start, middle], [middle, end], [tried, tried]])
        found = jax.lax.map(lambda part: bound(*part), parts)
        best = jnp.where(found[2] > height, tried, point), jnp.maximum(found[2], height)
        return ends.at[rows].set(parts[:2]), bounds.at[rows].set(found[:2]), count + 1, *best

    def unsettled(state: tuple[jax.Array, ...]) -> jax.Array:
        _, bounds, count, _, height = state
        return (bounds.max() - height > _SETTLED * task.lattice.width) & (count <= _MOST_SPLITS)

    ends, lowest = jnp.zeros((_MOST_SPLITS + 1, 2)).at[0, 1].set(1), jnp.asarray(-jnp.inf, float)
    ceilings = jnp.full(len(ends), lowest).at[0].set(jnp.inf)
    state: tuple[jax.Array, ...] = (ends, ceilings, jnp.asarray(1), ends[0, 0], lowest)
    _, bounds, _, point, height = jax.lax.while_loop(unsettled, split, state)
    return point, jnp.maximum(bounds.max() - height, 0)
