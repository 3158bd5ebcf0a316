"""V-Est-MLE: Algorithm 9."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.confidence.estimator import (
    ValueEstimator,
    candidates_last,
    log,
    log_constraints,
    log_members,
    visited_cell,
)
from rsjax.agents.protocol import Context, Task
from rsjax.core import Array, Scalar
from rsjax.core.numerics import once_on_host, take_rows
from rsjax.mdp import Trajectory
from rsjax.mdp.rollout import inverse_cdf
from rsjax.operators.statistics.losses import Losses
from rsjax.risk import RiskMeasure


class ValueMLE(ValueEstimator):
    """V-Est-MLE (Algorithm 9): the candidates under which the sampled targets are nearly most likely.

    When a transition arrives, z′ is drawn once from the next step's candidate under the policy, and z = r + z′. With
    ℓ(f) = Σ log f(z | s, y, a) over the transitions of the step, the constraint is ℓ(f) ≥ max ℓ − γ.
    """

    def radius(self, name: str, task: Task, *, delta: Scalar, episodes: int) -> Array:
        """The radius log(H|Π|J²/δ), by Ville's inequality, or log|F| + log|Π| + log(KH/δ) as in Theorem 7.6."""
        if name == "tight":
            return log_constraints(task) - log(delta)
        return log_members(task) + log(episodes * task.horizon / delta)

    def prepare(self, task: Task, risk: RiskMeasure) -> list[Array]:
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
            cdfs = jnp.moveaxis(self.targets(context.task, trajectory, step), -1, 0)
            z = trajectory.shift[step] + inverse_cdf(cdfs, draw.reshape(cdfs.shape[1:]))
            terms = take_rows(table, *visited_cell(table, trajectory, step), z)  # log f(z | s, y, a)
            updated.append(losses.add(-jnp.maximum(terms, losses.log_floor[..., None])))
        return updated

    def violation(self, context: Context, state: list[Losses], radius: Scalar) -> list[jax.Array]:
        return [losses.violation(radius) for losses in state]


@once_on_host
def _log_laws(laws: tuple[Array, ...]) -> list[Array]:
    with np.errstate(divide="ignore"):
        return [log(candidates_last(step)) for step in laws]
