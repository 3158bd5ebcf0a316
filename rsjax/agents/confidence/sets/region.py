"""M-Est-MLE on an infinite class."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from rsjax.agents.confidence.agent import cdf_errors
from rsjax.agents.confidence.estimator import log
from rsjax.agents.confidence.sets.base import InfiniteSet, optimism_audit, warn_if_outside
from rsjax.agents.protocol import Audit, Context, Decision, Task, Truth
from rsjax.bellman.extended import check_extended, extended_plan
from rsjax.core import Array, Node, Scalar, check_count, static
from rsjax.hypotheses.base import SAME
from rsjax.mdp import TablePolicy, Trajectory
from rsjax.mdp.unrounded import on_its_lattice
from rsjax.operators import forward_push
from rsjax.operators.climb import climb
from rsjax.operators.statistics.likelihood import Likelihood, log_likelihood
from rsjax.risk import RiskMeasure

_TRIED_POINTS = 16  # The fit starts from the last one, and from the likeliest of this many random points.


class RegionState(Node):
    """What `LikelihoodRegion` carries. Points are those of the class's unit cube."""

    counts: jax.Array  # [T, S, A, U], how often each of the class's outcomes has been seen.
    estimate: jax.Array  # The last maximum of the likelihood.
    chosen: jax.Array  # The last optimistic point.


class LikelihoodRegion(InfiniteSet):
    """M-Est-MLE on an infinite class, which `RSDisRLM("mle")` chooses for one.

    With ℓ(θ) = Σ log P_θ(s′, r | s, a) over all the steps seen, the set is Θ̂ = {θ: ℓ(θ) ≥ max ℓ − β}. Line 4 climbs
    the optimal value of P_θ within the set. That search is local, so it may miss the most optimistic model: the
    diagnostic `optimistic` says in each episode whether its value was at least the true optimum.

    Attributes:
        starts: The number of points from which it climbs: the maximum of ℓ, the last answer, and random ones.
        steps: The steps of gradient ascent from each.
    """

    starts: int = static(default=3)
    steps: int = static(default=2)

    def __post_init__(self) -> None:
        vars(self).update(starts=check_count("starts", self.starts), steps=check_count("steps", self.steps))

    def _theory_radius(self, task: Task, delta: Scalar, episodes: int) -> Array:
        """H log(eHKN/δ) as in Appendix D.1, where N brackets of width 1/K cover the class."""
        log_count = task.models.log_bracketing(1 / episodes)
        return task.horizon * (log(math.e * task.horizon * episodes / delta) + log_count)

    def prepare(self, task: Task, risk: RiskMeasure) -> None:
        check_extended(risk)

    def init(self, context: Context) -> RegionState:
        models = context.task.models
        centre = jnp.full(models.dimension, 0.5, float)
        return RegionState(jnp.zeros(jax.eval_shape(models.probabilities, centre).shape, jnp.int32), centre, centre)

    def members(
        self, context: Context, state: RegionState, key: jax.Array, *, radius: Scalar | str, delta: Scalar
    ) -> tuple[RegionState, jax.Array]:
        """The statistics with the new maximum of ℓ, and the least ℓ in the set."""
        likelihood = Likelihood(context.task.models.probabilities, state.counts.astype(float))
        tried = jax.random.uniform(jax.random.fold_in(key, 0), (_TRIED_POINTS, len(state.estimate)))
        estimate, best = likelihood.maximise(
            jnp.stack([state.estimate, tried[jax.lax.map(likelihood, tried).argmax()]])
        )
        # By Ville's inequality the truth's likelihood never falls below δ times the mean under a prior.
        floor = likelihood.evidence(estimate) + jnp.log(delta) if isinstance(radius, str) else best - radius
        return state.replace(estimate=estimate), floor

    def most_optimistic(self, context: Context, members: tuple[RegionState, jax.Array], key: jax.Array) -> Decision:
        (state, floor), models = members, context.task.models

        def plan_at(point: jax.Array, exploring: jax.Array) -> tuple[jax.Array, TablePolicy]:
            model = models._weights(models.probabilities(point)[:, None])
            plan = extended_plan(context.task, model, context.risk, exploring=exploring)
            return plan.value, plan.policy

        likelihood = Likelihood(models.probabilities, state.counts.astype(float))
        known, key = jnp.stack([state.estimate, state.chosen]), jax.random.fold_in(key, 1)
        point, value, policy = climb(plan_at, likelihood, floor, known, key, starts=self.starts, steps=self.steps)
        believed = forward_push(models._mdp(point), policy)
        return Decision(policy, note=(value, believed, state.replace(chosen=point), floor))

    def update(
        self, context: Context, state: RegionState, decision: Decision, trajectory: Trajectory, key: jax.Array
    ) -> RegionState:
        """An outcome that no model allows says nothing of θ, and is not counted."""
        (_, *pair), outcome = context.task.models.listed._locate(trajectory)
        rows = jnp.arange(len(outcome)) % len(state.counts)
        return decision.note[2].replace(counts=state.counts.at[rows, *pair, outcome].add(1, mode="drop"))

    def prepare_audit(self, context: Context, truth: Truth) -> tuple[Array, Array]:
        probs, distance = context.task.models._likeliest(on_its_lattice(truth.mdp))
        warn_if_outside(distance)
        return probs, distance <= SAME

    def audit(self, context: Context, state: Any, decision: Decision, truth: Truth) -> Audit:
        (value, believed, planned, floor), (probs, realizable) = decision.note, truth.prepared
        assert truth.probs is not None
        holds_truth = (log_likelihood(planned.counts.astype(float), probs) >= floor) & realizable
        return optimism_audit(
            truth, value, holds_truth, cumulative_cdf_error=cdf_errors(believed, truth.probs[None])[0]
        )
