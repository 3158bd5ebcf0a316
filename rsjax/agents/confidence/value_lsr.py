"""V-Est-LSR: Algorithm 8."""

from typing import Any

import jax
import jax.numpy as jnp

from rsjax.agents.confidence.estimator import (
    ValueEstimator,
    candidates_last,
    log,
    log_constraints,
    log_members,
    visited_cell,
)
from rsjax.agents.confidence.once import once_an_episode
from rsjax.agents.protocol import Context, Task
from rsjax.core import Array, Index, Scalar, check_memory
from rsjax.core.numerics import add_up, once_on_host, total
from rsjax.hypotheses.base import MEMORY_SHARE
from rsjax.mdp import Trajectory
from rsjax.operators.statistics.least_squares import TableRegression, most_uncertain
from rsjax.risk import RiskMeasure


class ValueLSR(ValueEstimator):
    """V-Est-LSR (Algorithm 8): the candidates whose CDFs are near the least-squares one's, at the points seen so far.

    Each transition regresses F_h(x | s, y, a) on the next step's CDF at x − r, at the x where the present set disagrees
    most (Eq. 9). The constraint is that the squared distance from the least-squares candidate, Eq. (8), is at most γ.
    """

    def radius(self, name: str, task: Task, *, delta: Scalar, episodes: int) -> Array:
        """The radius 2 log(H|Π|J²/δ), by Lemma H.2 with σ = ½, or 16 log(HK²/δ) + log|Π| + log|F| as in Theorem 7.5."""
        if name == "tight":
            return 2 * (log_constraints(task) - log(delta))
        return 16 * log(float(task.horizon * episodes**2) / delta) + log_members(task)

    def prepare(self, task: Task, risk: RiskMeasure) -> list[Array]:
        """The CDFs of each step, [S, levels, A, X, J]."""
        pairs = zip(self.shapes(task), task.values.laws, strict=True)
        needed = 8.0 * sum(rules * targets * laws[0].size for (rules, targets, _), laws in pairs)
        advice = 'Use estimator="mle", or smaller classes.'
        check_memory("the regression counts of one run", needed, advice, share=MEMORY_SHARE)
        return _cdfs(task.values.laws)

    def init(self, context: Context) -> list[TableRegression]:
        return list(map(TableRegression.empty, self.shapes(context.task), context.prepared))

    def update(
        self, context: Context, state: list[TableRegression], trajectory: Trajectory, *, radius: Scalar, **unused: Any
    ) -> list[TableRegression]:
        _, x = _most_uncertain(trajectory, context, state, radius)
        return [self._regress(context, old, trajectory, step, x[step]) for step, old in enumerate(state)]

    def violation(self, context: Context, state: list[TableRegression], radius: Scalar) -> list[jax.Array]:
        return [step.distance - radius for step in state]  # Eq. (8)

    def set_width(
        self, context: Context, state: list[TableRegression], trajectory: Trajectory, *, choice: Index, radius: Scalar
    ) -> jax.Array:
        """The sum over the steps of the maximum in Eq. (9), for the policy played and the widest of its targets."""
        widths, _ = _most_uncertain(trajectory, context, state, radius)
        rules = self.next_rules(context.task, choice)
        return add_up(step[rule].max() for step, rule in zip(widths, rules, strict=True))

    def _regress(
        self, context: Context, old: TableRegression, trajectory: Trajectory, step: int, x: jax.Array
    ) -> TableRegression:
        table = context.prepared[step]
        following, at = self.targets(context.task, trajectory, step), x[..., None] - trajectory.shift[step]
        # The target is F_{h+1}(x − r), which is 0 below its support and 1 above.
        target = total(following * (jnp.minimum(at, following.shape[2] - 1) == jnp.arange(following.shape[2])), 2)
        return old.add(table, (*visited_cell(table, trajectory, step), x), target)


@once_an_episode
def _most_uncertain(
    trajectory: Trajectory, context: Context, state: list[TableRegression], radius: Scalar
) -> tuple[tuple[jax.Array, ...], ...]:
    """Eq. (9) at each step: the set's width and the x that has it, for each rule and candidate of the next step."""
    found = (
        most_uncertain(table[visited_cell(table, trajectory, step)], old.distance, radius)
        for step, (table, old) in enumerate(zip(context.prepared, state, strict=True))
    )
    return tuple(zip(*found, strict=True))


@once_on_host
def _cdfs(laws: tuple[Array, ...]) -> list[Array]:
    return [candidates_last(step.cumsum(-1)) for step in laws]
