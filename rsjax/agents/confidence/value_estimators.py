"""V-Est-MLE (Algorithm 9) and V-Est-LSR (Algorithm 8).

Both keep statistics for each (step, rule of the next step, candidate of the next step), so policies that agree at a
step share them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.base import Context, Task
from rsjax.agents.confidence.estimator import ValueEstimator, log
from rsjax.agents.confidence.losses import Losses, spread
from rsjax.core.kernels import settle, total
from rsjax.core.node import Leaf, Node
from rsjax.core.numerics import first_maximum, once_on_host
from rsjax.hypotheses.base import check_memory
from rsjax.mdp import Trajectory
from rsjax.risk import RiskMeasure


class ValueMLE(ValueEstimator):
    """Algorithm 9: the candidates under which z = r + z', with z' drawn from the next step's, is nearly most likely.

    Each z' is drawn once, when its transition arrives.
    """

    def radius(self, name: str, task: Task, *, delta: Leaf, episodes: int) -> Leaf:
        """log(H|Π|J²/δ), by Ville's inequality, or log|F| + log|Π| + log(KH/δ) as in Theorem 7.6."""
        if name == "tight":
            return _log_constraints(task) - log(delta)
        return _log_members(task) + log(episodes * task.horizon / delta)

    def prepare(self, task: Task, risk: RiskMeasure) -> list[Leaf]:
        """The log-probabilities of each step, [S, levels, A, X, J]."""
        return _log_laws(task.values.laws)

    def init(self, context: Context) -> list[Losses]:
        return [Losses.zeros(*shape) for shape in self.shapes(context.task)]

    def update(
        self, context: Context, state: list[Losses], trajectory: Trajectory, *, key: jax.Array, **unused: Any
    ) -> list[Losses]:
        sizes = [rules * targets for rules, targets, _ in self.shapes(context.task)]
        draws = jnp.split(jax.random.uniform(key, (sum(sizes),), jnp.float32), np.cumsum(sizes[:-1], dtype=int))
        updated = []
        for step, (losses, table, draw) in enumerate(zip(state, context.prepared, draws, strict=True)):
            cdfs = self.targets(context.task, trajectory, step)
            whole = cdfs[..., -1:]
            below = (cdfs <= draw.reshape(whole.shape) * whole) & (cdfs < whole)
            z = settle(trajectory.shift[step] + total(below.astype(jnp.int32), 2))
            terms = table.at[*_cell(table, trajectory, step), z].get(mode="promise_in_bounds")
            updated.append(losses.add(-jnp.maximum(terms, losses.log_floor[..., None])))
        return updated

    def violation(self, context: Context, state: list[Losses], radius: Leaf) -> list[jax.Array]:
        return [losses.violation(radius) for losses in state]


class _Regression(Node):
    """The statistics of `ValueLSR` at one step.

    Attributes:
        losses: [G, J', J] squared errors.
        counts: [G, J', cells], how often each (state, level, action, x) was regressed on.
        distance: [G, J', J], Eq. (8) from the least-squares candidate.
    """

    losses: Losses
    counts: jax.Array
    distance: jax.Array


class ValueLSR(ValueEstimator):
    """Algorithm 8: the candidates whose CDFs, at the points regressed on so far, are near the least-squares one's.

    The target is the next step's CDF at x − r, and x is where the present set disagrees most (Eq. 9).
    """

    def radius(self, name: str, task: Task, *, delta: Leaf, episodes: int) -> Leaf:
        """2 log(H|Π|J²/δ), by Lemma H.2 with σ = ½, or 16 log(HK²/δ) + log|Π| + log|F| as in Theorem 7.5."""
        if name == "tight":
            return 2 * (_log_constraints(task) - log(delta))
        return 16 * log(float(task.horizon * episodes**2) / delta) + _log_members(task)

    def prepare(self, task: Task, risk: RiskMeasure) -> list[Leaf]:
        """The CDFs of each step, [S, levels, A, X, J]."""
        pairs = zip(self.shapes(task), task.values.laws, strict=True)
        needed = 8.0 * sum(rules * targets * laws[0].size for (rules, targets, _), laws in pairs)
        check_memory("the regression counts of one run", needed, 'Use estimator="mle", or smaller classes.')
        return _cdfs(task.values.laws)

    def init(self, context: Context) -> list[_Regression]:
        return [
            _Regression(Losses.zeros(*shape), jnp.zeros((*shape[:2], table[..., 0].size), jnp.int32), jnp.zeros(shape))
            for shape, table in zip(self.shapes(context.task), context.prepared, strict=True)
        ]

    def update(
        self, context: Context, state: list[_Regression], trajectory: Trajectory, *, radius: Leaf, **unused: Any
    ) -> list[_Regression]:
        return [self._regress(context, old, trajectory, step, radius) for step, old in enumerate(state)]

    def violation(self, context: Context, state: list[_Regression], radius: Leaf) -> list[jax.Array]:
        return [step.distance - radius for step in state]

    def _regress(
        self, context: Context, old: _Regression, trajectory: Trajectory, step: int, radius: Leaf
    ) -> _Regression:
        table = context.prepared[step]
        cell = _cell(table, trajectory, step)
        cdfs = settle(table[cell])

        # Eq. (9): the x at which the set of this rule and target disagrees most.
        x = settle(first_maximum(spread(cdfs, old.distance[:, :, None], radius), axis=2)[1])
        following, at = self.targets(context.task, trajectory, step), x[..., None] - trajectory.shift[step]
        target = total(following * (jnp.minimum(at, following.shape[2] - 1) == jnp.arange(following.shape[2])), 2)
        losses = old.losses.add((cdfs.at[x].get(mode="promise_in_bounds") - settle(target)[..., None]) ** 2)
        point = jnp.ravel_multi_index((*cell, x), table.shape[:-1], mode="clip")
        counts = old.counts + (point[..., None] == jnp.arange(old.counts.shape[-1]))

        # Eq. (8), expanded into products of matrices. Centring the CDFs keeps their terms small.
        flat = table.reshape(-1, table.shape[-1])
        flat = flat - flat.mean(1, keepdims=True)
        centre, weights = losses.best, counts.astype(flat.dtype)
        shifted = settle(weights @ flat**2 - 2 * (weights * flat.T.at[centre].get(mode="promise_in_bounds")) @ flat)
        return _Regression(losses, counts, shifted - jnp.take_along_axis(shifted, centre[..., None], -1))


def _cell(table: jax.Array, trajectory: Trajectory, step: int) -> tuple[Leaf, Leaf, Leaf]:
    level = trajectory.level[step] if table.shape[1] > 1 else 0
    return trajectory.observation[step], level, trajectory.action[step]


def _log_constraints(task: Task) -> float:
    """log(H|Π|J²)."""
    return np.log(float(task.horizon * len(task.policies) * max(task.values.counts) ** 2))


def _log_members(task: Task) -> float:
    """log|F| + log|Π|, where F is the set of chains."""
    return np.log([*task.values.counts, len(task.policies)]).sum()


@once_on_host
@jax.jit
def _log_laws(laws: tuple[Leaf, ...]) -> list[Leaf]:
    return [jnp.log(jnp.moveaxis(step, 0, -1)) for step in laws]


@once_on_host
@jax.jit
def _cdfs(laws: tuple[Leaf, ...]) -> list[Leaf]:
    return [jnp.moveaxis(step.cumsum(-1), 0, -1) for step in laws]
