"""M-Est-LSR on a linear mixture."""

from typing import Any

import jax
import jax.numpy as jnp

from rsjax.agents.confidence.model_lsr import lsr_radius
from rsjax.agents.confidence.sets.base import InfiniteSet, optimism_audit, warn_if_outside
from rsjax.agents.protocol import Audit, Context, Decision, Task, Truth
from rsjax.bellman.extended import check_extended, extended_plan
from rsjax.core import Array, InputError, Scalar
from rsjax.core.numerics import total
from rsjax.hypotheses import LinearMixture
from rsjax.hypotheses.base import SAME
from rsjax.mdp import Trajectory
from rsjax.mdp.unrounded import on_its_lattice
from rsjax.operators.statistics.ellipsoid import MixtureFit, rescaled
from rsjax.risk import RiskMeasure


class Ellipsoid(InfiniteSet):
    """M-Est-LSR on a `LinearMixture`, which `RSDisRLM("lsr")` chooses for one.

    A target f of the outcome has the expectation θ·x, where x_j is that under base j. So Eq. (1) is the ellipsoid

        Θ̂ = {θ: ‖θ − θ̂‖² in the Λ norm ≤ β},    Λ = I + Σᵢ x̃ᵢx̃ᵢᵀ,

    around the least-squares fit θ̂, where x̃ is x less its mean. Line 4 is extended value iteration, which takes the
    best θ at each step, state, reward so far and action. The target is the next step's V, scaled to a range of 1.
    """

    def _theory_radius(self, task: Task, delta: Scalar, episodes: int) -> Array:
        """That of Theorem 6.5, where N models cover the class to within 1/K."""
        return lsr_radius(task.horizon, _mixture(task).log_covering(1 / episodes), delta, episodes)

    def prepare(self, task: Task, risk: RiskMeasure) -> None:
        _mixture(task)
        check_extended(risk)

    def init(self, context: Context) -> MixtureFit:
        return MixtureFit.empty(*context.task.models._shape)

    def members(
        self, context: Context, state: MixtureFit, key: jax.Array, *, radius: Scalar | str, delta: Scalar
    ) -> tuple[MixtureFit, jax.Array]:
        beta = state.tight_radius(delta) if isinstance(radius, str) else jnp.full_like(state.log_det.total, radius)
        return state, beta

    def most_optimistic(self, context: Context, members: tuple[MixtureFit, jax.Array], key: jax.Array) -> Decision:
        (fit, beta), task = members, context.task
        bases = task.models._weights(task.models.kernels)
        plan = extended_plan(task, bases, context.risk, lambda step, x: fit.extremes(step, x, beta)[0])
        return Decision(plan.policy, note=(plan, members))

    def update(
        self, context: Context, state: MixtureFit, decision: Decision, trajectory: Trajectory, key: jax.Array
    ) -> MixtureFit:
        return state.add(*_samples(context, decision, trajectory))

    def prepare_audit(self, context: Context, truth: Truth) -> tuple[Array, Array]:
        theta, distance = context.task.models._nearest(on_its_lattice(truth.mdp))
        warn_if_outside(distance)
        return theta, distance <= SAME

    def audit(self, context: Context, state: Any, decision: Decision, truth: Truth) -> Audit:
        (plan, (fit, beta)), (theta, realizable) = decision.note, truth.prepared
        assert truth.trajectory is not None
        x = _samples(context, decision, truth.trajectory)[0]
        lower, upper = jax.vmap(fit.extremes, (0, 0, None))(jnp.arange(len(x)), x, beta)
        holds_truth = (fit.distance(theta) <= beta).all() & realizable
        return optimism_audit(truth, plan.value, holds_truth, cumulative_width=total(upper - lower))


def _mixture(task: Task) -> LinearMixture:
    if not isinstance(task.models, LinearMixture):
        raise InputError(
            f"least squares on an infinite class needs hypotheses.linear_mixture, and the problem has {task.models!r}. "
            'Use estimator="mle".'
        )
    return task.models


def _samples(context: Context, decision: Decision, trajectory: Trajectory) -> tuple[jax.Array, jax.Array]:
    """Each base's prediction [H, d] of each step's target, and the target [H] at the outcome that was seen."""
    task, mixture = context.task, context.task.models
    row, state, action = place = mixture.listed._locate(trajectory)[0]
    listed = jnp.asarray(mixture.listed.outcomes)[place]
    seen = trajectory.observation[1:] * task.lattice.span + trajectory.shift
    codes = jnp.concatenate([jnp.where(listed < 0, listed[:, :1], listed), seen[:, None]], 1)
    f = decision.note[0].penalties(task, context.risk, trajectory.level[:-1], codes)
    # The range is over the outcomes that the bases allow, so it is known before the outcome is.
    f = rescaled(f, f[:, :-1].min(1, keepdims=True), f[:, :-1].max(1, keepdims=True))
    return total(jnp.asarray(mixture.kernels)[row, :, state, action] * f[:, None, :-1], 2), f[:, -1]
