"""M-Est-MLE (Algorithm 5) and M-Est-LSR (Algorithm 4)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.base import Context, Task
from rsjax.agents.confidence.estimator import ModelEstimator, log
from rsjax.agents.confidence.losses import Losses, spread
from rsjax.core.kernels import matmul, settle, total
from rsjax.core.node import Leaf, Node
from rsjax.core.numerics import Sum, first_maximum, once_on_host
from rsjax.core.steps import at_step, backward
from rsjax.hypotheses import ModelClass, optimal_plans
from rsjax.hypotheses.base import check_memory
from rsjax.hypotheses.plans import map_in_batches
from rsjax.mdp import MDP, Lattice, TablePolicy, Trajectory
from rsjax.risk import RiskMeasure

_SAME_LAW = 1e-6


class ModelMLE(ModelEstimator):
    """Algorithm 5: the models whose log-likelihood is within the radius of the best model's."""

    def radius(self, name: str, task: Task, *, delta: Leaf, episodes: int) -> Leaf:
        """log(N/δ), by Ville's inequality, or H log(eHKN/δ) as in Appendix D.1."""
        tight = log(len(task.models) / delta)
        return tight if name == "tight" else task.horizon * (tight + log(math.e * task.horizon * episodes))

    def init(self, context: Context) -> Losses:
        return Losses.zeros(len(context.task.models))

    def update(self, context: Context, state: Losses, trajectory: Trajectory, **unused: Any) -> Losses:
        return state.add(-context.task.models.log_likelihood(trajectory, floor=state.log_floor))

    def violation(self, context: Context, state: Losses, radius: Leaf) -> jax.Array:
        return state.violation(radius)


class _Tables(Node):
    """What `ModelLSR` prepares.

    Attributes:
        probs: [T, S, A, U, N], each model's probability of each outcome.
        mixing: [T, S, A, U], R(r | s, a, s') where the models agree on that law, else -1.
        cdfs: [N, H, S, levels, M − 1 + X], F_{h+1}(x | s, y) of each model's optimal policy in that model.
    """

    probs: Leaf
    mixing: Leaf
    cdfs: Leaf


class _Regression(Node):
    """The statistics of `ModelLSR`. A prediction is ⟨P_θ(· | s, a), φ⟩, where φ holds F at each of the U outcomes.

    Attributes:
        losses: [H, N] squared errors.
        gram: [H, S, A, U, U + 1], the sums of φφᵀ and, in the last column, of φ times the target.
        distance: [H, N], Eq. (1) from the step's least-squares model.
    """

    losses: Losses
    gram: Sum
    distance: jax.Array


class ModelLSR(ModelEstimator):
    """Algorithm 4: at every step, the models whose predictions of past targets are near the least-squares model's.

    A target is the CDF of the optimistic model's reward-to-go at the observed next state, mixed over R(r | s, a, s')
    wherever the models agree on that law, and read at the x of Eq. (2). The cost of an episode is linear in N.
    """

    def radius(self, name: str, task: Task, *, delta: Leaf, episodes: int) -> Leaf:
        """2 log(HN/δ), by Lemma H.2 with σ = ½, or 8 log(2H²N/δ) + 4√log(4HK²/δ) as in Theorem 6.5."""
        horizon, count = task.horizon, len(task.models)
        if name == "tight":
            return 2 * log(horizon * count / delta)
        return 8 * log(2.0 * horizon**2 * count / delta) + 4 * log(4.0 * horizon * episodes**2 / delta) ** 0.5

    def prepare(self, task: Task, risk: RiskMeasure) -> _Tables:
        models, policies = task.models, optimal_plans(task.models, risk).policies
        levels, values = _table_shape(models.mdps, policies)
        check_memory(
            f"the regression targets of {len(models):,} models over {task.lattice.size:,} returns",
            8.0 * len(models) * task.horizon * task.num_states * levels * values,
            'Use estimator="mle", a coarser resolution or a shorter horizon.',
        )
        return _make_tables(models, policies)

    def init(self, context: Context) -> _Regression:
        _, states, actions, outcomes, count = context.prepared.probs.shape
        horizon = context.task.horizon
        gram = Sum.of(jnp.zeros((horizon, states, actions, outcomes, outcomes + 1)))
        return _Regression(Losses.zeros(horizon, count), gram, jnp.zeros((horizon, count)))

    def update(
        self, context: Context, state: _Regression, trajectory: Trajectory, *, choice: Leaf, radius: Leaf, **unused: Any
    ) -> _Regression:
        tables, models = context.prepared, context.task.models
        place, _ = models.locate(trajectory)
        probs = settle(tables.probs[place])
        cdfs, targets = settle(_regressors(models, tables, trajectory, choice))

        # Eq. (2): the x at which the step's confidence set disagrees most.
        predictions = settle(matmul(jnp.swapaxes(cdfs, 1, 2), probs))
        x = settle(first_maximum(spread(predictions, state.distance[:, None], radius), axis=1)[1])
        steps = jnp.arange(len(x))
        predicted, target = predictions[steps, x], targets[steps, x]
        losses = state.losses.add((predicted - target[:, None]) ** 2)

        # A constant added to φ and to the target changes no residual, and this one keeps the sums small.
        row = jnp.concatenate([cdfs[steps, :, x], target[:, None]], 1) - predicted[:, choice, None]
        cell = (steps, *place[1:])
        added = jax.tree.map(lambda sums: sums[cell], state.gram).add(row[:, :-1, None] * row[:, None])
        gram = jax.tree.map(lambda sums, new: sums.at[cell].set(new, unique_indices=True), state.gram, added)
        return _Regression(losses, gram, _distances(tables.probs, losses, gram.total))

    def violation(self, context: Context, state: _Regression, radius: Leaf) -> jax.Array:
        return state.distance.max(0) - radius


def _regressors(models: ModelClass, tables: _Tables, trajectory: Trajectory, choice: Leaf) -> tuple[Leaf, Leaf]:
    """F_{h+1}(x − r | s', y + r) at each listed outcome, [H, U, X], and the target F̂ of Section 6.1, [H, X]."""
    place, outcome = models.locate(trajectory)
    listed = jnp.divmod(jnp.maximum(models.outcomes[place], 0), models.lattice.span)
    seen = (trajectory.observation[1:], trajectory.shift)
    state, shift = (jnp.concatenate([each, one[:, None]], 1) for each, one in zip(listed, seen, strict=True))
    steps, level = jnp.arange(len(outcome))[:, None], trajectory.level[:-1, None]
    cdfs = _read(tables.cdfs, (choice, steps, state), level, shift, models.lattice)
    weights = jnp.where(state[:, :-1] == state[:, -1:], tables.mixing[place], 0)
    shared = (total(weights, 1) > 0) & (outcome < weights.shape[1])
    return cdfs[:, :-1], jnp.where(shared[:, None], total(weights[..., None] * cdfs[:, :-1], 1), cdfs[:, -1])


def _read(table: jax.Array, leading: tuple[Leaf, ...], level: Leaf, shift: Leaf, lattice: Lattice) -> jax.Array:
    """F(x − r | ..., y + r) for every x, from a table [..., levels, M − 1 + X] whose rows begin with M − 1 zeros."""
    corners = jnp.broadcast_arrays(*leading, jnp.minimum(level + shift, table.shape[-2] - 1), lattice.span - 1 - shift)
    sizes = (1,) * (table.ndim - 1) + (lattice.size,)

    def row(*corner: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(table, corner, sizes, allow_negative_indices=False).ravel()

    return jnp.vectorize(row, signature=",".join(["()"] * table.ndim) + "->(x)")(
        *(c.astype(jnp.int32) for c in corners)
    )


def _distances(probs: jax.Array, losses: Losses, gram: jax.Array) -> jax.Array:
    """Eq. (1) for every model, without a term for each pair of models or each past episode.

    With c the least-squares model and e = Σ (target − prediction of c) φ, the distance of θ from c is
    loss(θ) − loss(c) + 2⟨P_θ − P_c, e⟩.
    """
    steps, centre = jnp.arange(len(gram)), losses.best
    fitted = settle(probs[steps % len(probs), ..., centre])
    residual = (gram[..., -1] - total(gram[..., :-1] * fitted[..., None], 3)).reshape(len(gram), -1)
    flat = probs.reshape(len(probs), -1, probs.shape[-1])
    pull = residual @ flat[0] if len(probs) == 1 else jnp.einsum("hu,hun->hn", residual, flat)
    shifted = settle(losses.excess + 2 * pull)
    return shifted - shifted[steps, centre, None]


def _table_shape(mdp: MDP, policies: TablePolicy) -> tuple[int, int]:
    return 1 if policies.is_markov else mdp.lattice.levels[-2], mdp.lattice.size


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
    entries = models.mdps.num_states * int(np.prod(_table_shape(models.mdps, policies)))
    cdfs = map_in_batches(_next_cdfs, (models.mdps, policies), entries)
    return _Tables(probs, jnp.where(differs, -1, highest), cdfs)


def _next_cdfs(mdp: MDP, policy: TablePolicy) -> jax.Array:
    """[H, S, levels, M − 1 + X]: at each step h, the CDF of the reward-to-go from step h + 1 (Definition 5.1).

    Unlike `rsjax.bellman.reward_to_go`, this keeps one level for a Markov policy and scans the steps.
    """
    levels, values = _table_shape(mdp, policy)
    state, level = jnp.arange(mdp.num_states)[:, None], jnp.arange(levels)
    parts = [jax.vmap(lambda h, s=stage: policy.rule(s, h, levels))(jnp.asarray(stage)) for stage in policy.stages()]
    rules = jnp.concatenate(parts)

    def back(following: jax.Array, step: Leaf, _: range) -> tuple[jax.Array, jax.Array]:
        rule = rules[step]
        padded = jnp.pad(following, [(0, 0), (0, 0), (mdp.lattice.span - 1, 0)])

        def add(index: jax.Array, cdf: jax.Array) -> jax.Array:
            action, outcome = jnp.divmod(index, mdp.num_outcomes)
            taken, weight = (jnp.full(rule.shape[:2], action), rule[..., action]) if policy.randomised else (rule, 1)
            to, shift, chance = (
                at_step(table, step)[state, taken, outcome] for table in (mdp.next_state, mdp.shift, mdp.probability)
            )
            return cdf + (weight * chance)[..., None] * _read(padded, (to,), level, shift, mdp.lattice)

        count = mdp.num_outcomes * (mdp.num_actions if policy.randomised else 1)
        return jax.lax.fori_loop(0, count, add, jnp.zeros_like(following)), padded

    ended = jnp.ones((mdp.num_states, levels, values))
    return backward(back, ended, [range(mdp.horizon)])[1][0]
