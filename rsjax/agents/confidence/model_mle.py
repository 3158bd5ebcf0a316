"""M-Est-MLE: Algorithm 5."""

import math
from typing import Any

import jax

from rsjax.agents.confidence.estimator import ModelEstimator, log
from rsjax.agents.protocol import Context, Task
from rsjax.core import Array, Scalar
from rsjax.mdp import Trajectory
from rsjax.operators.statistics.losses import Losses


class ModelMLE(ModelEstimator):
    """M-Est-MLE (Algorithm 5): the models whose log-likelihood is within the radius of the best model's.

    With ℓ(θ) = Σ log P_θ(s′, r | s, a) over all the steps seen, the set is {θ: ℓ(θ) ≥ max ℓ − β}.
    """

    def radius(self, name: str, task: Task, *, delta: Scalar, episodes: int) -> Array:
        """The radius log(|Θ|/δ), by Ville's inequality, or H log(eHK|Θ|/δ) as in Appendix D.1."""
        tight = log(len(task.models) / delta)
        return tight if name == "tight" else task.horizon * (tight + log(math.e * task.horizon * episodes))

    def init(self, context: Context) -> Losses:
        return Losses.zeros(len(context.task.models))

    def update(self, context: Context, state: Losses, trajectory: Trajectory, **unused: Any) -> Losses:
        return state.add(-context.task.models.log_likelihood(trajectory, floor=state.log_floor))

    def violation(self, context: Context, state: Losses, radius: Scalar) -> jax.Array:
        return state.violation(radius)
