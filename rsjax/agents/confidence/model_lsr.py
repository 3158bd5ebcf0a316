"""M-Est-LSR: Algorithm 4."""

from typing import Any

import jax
import jax.numpy as jnp

from rsjax.agents.confidence.estimator import ModelEstimator, log
from rsjax.agents.protocol import Context, Task
from rsjax.bellman.distributional import levels_in_use, next_cdfs, shifted_cdfs
from rsjax.core import Array, Index, Node, Scalar, check_memory
from rsjax.core.numerics import map_in_batches, once_on_host, total
from rsjax.hypotheses import ModelClass, optimal_plans
from rsjax.hypotheses.base import MEMORY_SHARE
from rsjax.mdp import TablePolicy, Trajectory
from rsjax.operators.statistics.least_squares import ModelRegression, most_uncertain
from rsjax.risk import RiskMeasure

_SAME_LAW = 1e-6


class _Tables(Node):
    """What `ModelLSR` prepares."""

    probs: Array  # [T, S, A, C, models], each model's probability of each outcome.
    mixing: Array  # [T, S, A, C], R(r | s, a, s′) where the models agree on that law, else -1.
    cdfs: Array  # For each model, the `next_cdfs` of its optimal policy.


class ModelLSR(ModelEstimator):
    """M-Est-LSR (Algorithm 4): the models whose predictions are near the least-squares model's at each step.

    Let F be the CDF of the optimistic model's reward-to-go from the next step. Model θ predicts the expectation of
    F(x − r | s′, y + r) under P_θ(s′, r | s, a), and the target is that CDF at the next state that was seen. It is
    averaged over the reward wherever the models agree on its law (Section 6.1). The set keeps the models whose
    squared distance from the least-squares model, Eq. (1), is at most β. An episode's cost is linear in |Θ|.
    """

    def radius(self, name: str, task: Task, *, delta: Scalar, episodes: int) -> Array:
        """The radius 2 log(H|Θ|/δ), by Lemma H.2 with σ = ½, or 8 log(2H²|Θ|/δ) + 4√log(4HK²/δ) as in Theorem 6.5."""
        horizon, count = task.horizon, len(task.models)
        if name == "tight":
            return 2 * log(horizon * count / delta)
        return 8 * log(2.0 * horizon**2 * count / delta) + 4 * log(4.0 * horizon * episodes**2 / delta) ** 0.5

    def prepare(self, task: Task, risk: RiskMeasure) -> _Tables:
        models, policies = task.models, optimal_plans(task.models, risk).policies
        what = f"the regression targets of {len(models):,} models over {task.lattice.size:,} returns"
        needed = (
            8.0
            * len(models)
            * task.horizon
            * task.num_states
            * levels_in_use(models.mdps, policies)
            * task.lattice.size
        )
        check_memory(what, needed, 'Use estimator="mle", a coarser resolution or fewer steps.', share=MEMORY_SHARE)
        return _make_tables(models, policies)

    def init(self, context: Context) -> ModelRegression:
        return ModelRegression.empty(context.task.horizon, context.prepared.probs)

    def update(
        self,
        context: Context,
        state: ModelRegression,
        trajectory: Trajectory,
        *,
        choice: Index,
        radius: Scalar,
        **unused: Any,
    ) -> ModelRegression:
        tables, models = context.prepared, context.task.models
        cdfs, targets = _regressors(models, tables, trajectory, choice)  # F̂ of Section 6.1, for every x
        predictions = state.predict(tables.probs[models._locate(trajectory)[0]], cdfs)
        steps, x = jnp.arange(len(cdfs)), most_uncertain(predictions, state.distance, radius)  # Eq. (2)
        return state.add(tables.probs, trajectory, cdfs[steps, :, x], predictions[steps, x], targets[steps, x])

    def violation(self, context: Context, state: ModelRegression, radius: Scalar) -> jax.Array:
        return state.distance.max(0) - radius  # Eq. (1), at every step


def _regressors(models: ModelClass, tables: _Tables, trajectory: Trajectory, choice: Index) -> tuple[Array, Array]:
    """F_{h+1}(x − r | s', y + r) at each listed outcome, [H, C, X], and the target F̂ of Section 6.1, [H, X]."""
    place, outcome = models._locate(trajectory)
    listed = jnp.divmod(jnp.maximum(models.outcomes[place], 0), models.lattice.span)
    seen = (trajectory.observation[1:], trajectory.shift)
    state, shift = (jnp.concatenate([each, one[:, None]], 1) for each, one in zip(listed, seen, strict=True))
    steps, level = jnp.arange(len(outcome))[:, None], trajectory.level[:-1, None]
    cdfs = shifted_cdfs(tables.cdfs, (choice, steps, state), level, shift, models.lattice)
    weights = jnp.where(state[:, :-1] == state[:, -1:], tables.mixing[place], 0)
    shared = (total(weights, 1) > 0) & (outcome < weights.shape[1])
    return cdfs[:, :-1], jnp.where(shared[:, None], total(weights[..., None] * cdfs[:, :-1], 1), cdfs[:, -1])


@once_on_host
@jax.jit
def _make_tables(models: ModelClass, policies: TablePolicy) -> _Tables:
    probs = jnp.exp(models.log_probs[..., :-1, :])
    state = models.outcomes // models.lattice.span
    together = (state[..., None] == state[..., None, :]).astype(probs.dtype)
    arrival = jnp.matmul(together, probs, precision="highest")
    given = probs / jnp.where(arrival > 0, arrival, 1)
    highest, lowest = given.max(-1), jnp.where(arrival > 0, given, 1).min(-1)
    differs = (together * (highest - lowest > _SAME_LAW)[..., None, :]).any(-1)
    entries = models.mdps.num_states * levels_in_use(models.mdps, policies) * models.lattice.size
    cdfs = map_in_batches(next_cdfs, (models.mdps, policies), entries)
    return _Tables(probs, jnp.where(differs, -1, highest), cdfs)
