"""M-Est on a finite class of models: by likelihood (Algorithm 5), and by least squares (Algorithm 4)."""

import math

import jax
import jax.numpy as jnp

from rsjax.agents.confidence.base import Estimator, log, once_an_episode
from rsjax.agents.protocol import Context, Task
from rsjax.bellman.distributional import NextCDFs
from rsjax.core import Array, Index, Node, PyTree, Scalar, check_memory, jit
from rsjax.core.numerics import once_on_host, total
from rsjax.hypotheses import ModelClass, optimal_plans
from rsjax.hypotheses.base import MEMORY_SHARE
from rsjax.mdp import Trajectory, Visits
from rsjax.operators.statistics.finite import Losses, ModelRegression, most_uncertain
from rsjax.operators.statistics.transitions import Transitions, sum_over
from rsjax.risk import RiskMeasure

_SAME_REWARDS = 1e-6  # Models agree on a reward's probability if they differ by no more.


class ModelEstimator(Estimator):
    """An estimator over ``context.task.models``. Its `violation` has one number for each model."""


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

    def update(self, context: Context, state: Losses, trajectory: Trajectory | Visits, **_: object) -> Losses:
        return state.add(-context.task.models.log_likelihood(trajectory, floor=state.log_floor))

    update_many = update

    def violation(self, context: Context, state: Losses, radius: Scalar) -> jax.Array:
        return state.violation(radius)


class _Tables(Node):
    """What `ModelLSR` prepares."""

    probs: Array  # [T, S, A, C, models], each model's probability of each outcome.
    mixing: Array  # [T, S, A, C], R(r | s, a, s′) where the models agree on it, else -1.
    cdfs: NextCDFs  # Of each model's optimal policy.


class ModelLSR(ModelEstimator):
    """M-Est-LSR (Algorithm 4): the models whose predictions are near the least-squares model's at each step.

    Let F be the CDF of the optimistic model's reward-to-go from the next step. Model θ predicts the expectation of
    F(x − r | s′, y + r) under P_θ(s′, r | s, a), and the target is that CDF at the next state that was seen. It is
    averaged over the reward wherever the models agree on its distribution (Section 6.1). The set keeps the models
    whose squared distance from the least-squares model, Eq. (1), is at most β. An episode's cost is linear in |Θ|.
    """

    def radius(self, name: str, task: Task, *, delta: Scalar, episodes: int) -> Array:
        """The radius 2 log(H|Θ|/δ), by Lemma H.2 with σ = ½, or 8 log(2H²|Θ|/δ) + 4√log(4HK²/δ) as in Theorem 6.5."""
        horizon, count = task.horizon, len(task.models)
        if name == "tight":
            return 2 * log(horizon * count / delta)
        return lsr_radius(horizon, log(count), delta, episodes)

    def prepare(self, task: Task, risk: RiskMeasure) -> _Tables:
        models = task.models
        what = f"the predictions of {len(models):,} models over {task.lattice.size:,} returns"
        needed = 8.0 * task.horizon * task.lattice.size * (len(models) + models.outcomes.shape[-1] + 1)
        check_memory(what, needed, 'Use estimator="mle", a coarser resolution or fewer steps.', share=MEMORY_SHARE)
        probs, mixing = _outcome_probs(models)
        return _Tables(probs, mixing, NextCDFs.of(models.mdps, optimal_plans(models, risk).policies))

    def init(self, context: Context) -> ModelRegression:
        return ModelRegression.empty(context.task.horizon, context.prepared.probs)

    def update(
        self, context: Context, state: PyTree, trajectory: Trajectory, *, choice: Index, radius: Scalar, **_: object
    ) -> ModelRegression:
        sample = _sample(trajectory, context, state, choice, radius)[0]
        return state.add(context.prepared.probs, Transitions.of(trajectory), *sample)

    def update_many(
        self, context: Context, state: PyTree, visits: Visits, *, choice: Index, radius: Scalar, **_: object
    ) -> ModelRegression:
        sums = sum_over(visits, lambda seen, _: state.terms(seen, *_sample(seen, context, state, choice, radius)[0]))
        return state.add_terms(context.prepared.probs, *sums)

    def needs_levels(self, context: Context) -> bool:
        cdfs = context.prepared.cdfs
        return cdfs.table.shape[-2] > 1 if cdfs.policies is None else not cdfs.policies.is_markov

    def violation(self, context: Context, state: ModelRegression, radius: Scalar) -> jax.Array:
        return state.distance.max(0) - radius  # Eq. (1), at every step

    def set_width(
        self, context: Context, state: ModelRegression, trajectory: Trajectory, *, choice: Index, radius: Scalar
    ) -> jax.Array:
        """The sum over the steps of the maximum in Eq. (2): the widest gap between two members' predictions."""
        return total(_sample(trajectory, context, state, choice, radius)[1])


def lsr_radius(horizon: int, log_count: Scalar, delta: Scalar, episodes: int) -> Array:
    """Theorem 6.5's radius 8 log(2H²N/δ) + 4√log(4HK²/δ), from log N."""
    return 8 * (log(2.0 * horizon**2 / delta) + log_count) + 4 * log(4.0 * horizon * episodes**2 / delta) ** 0.5


@once_an_episode
def _sample(
    data: Trajectory | Transitions, context: Context, state: ModelRegression, choice: Index, radius: Scalar
) -> tuple[tuple[Array, jax.Array, Array], jax.Array]:
    """Each step's regressor, predictions and mean target at the most uncertain x, and the set's width there."""
    tables, models, seen = context.prepared, context.task.models, Transitions.of(data)
    cdfs, targets = _regressors(models, tables, seen, choice)  # F̂ of Section 6.1, for every x
    predictions = state.predict(tables.probs[models._locate(seen)[0]], cdfs)
    steps, (widths, x) = jnp.arange(len(cdfs)), most_uncertain(predictions, state.distance, radius)  # Eq. (2)
    return (cdfs[steps, :, x], predictions[steps, x], targets[steps, x]), widths


def _regressors(models: ModelClass, tables: _Tables, seen: Transitions, choice: Index) -> tuple[Array, Array]:
    """F_{h+1}(x − r | s', y + r) at each listed outcome, [H, U, X], and the mean target F̂ of Section 6.1, [H, X]."""
    pair, outcome = models._locate(seen)
    listed = jnp.divmod(jnp.maximum(codes := models.outcomes[pair], 0), models.lattice.span)
    state, shift = (jnp.concatenate(each, 1) for each in zip(listed, (seen.next_state, seen.shift), strict=True))
    weights = jnp.where(listed[0][:, None] == seen.next_state[..., None], tables.mixing[pair][:, None], 0)
    shared = (total(weights, 2) > 0) & (outcome < codes.shape[1])
    wanted = jnp.concatenate([codes >= 0, ~shared & (seen.count > 0)], 1)
    cdfs, own = jnp.split(tables.cdfs.at(models.mdps, choice, seen.level, state, shift, wanted), [codes.shape[1]], 1)
    targets = jnp.where(shared[..., None], total(weights[..., None] * cdfs[:, None], 2), own)
    return cdfs, total(seen.share[..., None] * targets, 1)


@once_on_host
@jit
def _outcome_probs(models: ModelClass) -> tuple[Array, Array]:
    probs = jnp.exp(models.log_probs[..., :-1, :])
    state = models.outcomes // models.lattice.span
    together = (state[..., None] == state[..., None, :]).astype(probs.dtype)
    arrival = jnp.matmul(together, probs, precision="highest")
    given = probs / jnp.where(arrival > 0, arrival, 1)
    highest, lowest = given.max(-1), jnp.where(arrival > 0, given, 1).min(-1)
    differs = (together * (highest - lowest > _SAME_REWARDS)[..., None, :]).any(-1)
    return probs, jnp.where(differs, -1, highest)
