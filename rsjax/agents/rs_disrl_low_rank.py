"""RS-DisRL-Low-Rank-MDP: Algorithm 6."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from rsjax.agents.confidence import Comparison, ModelMLE
from rsjax.agents.protocol import Audit, Context, Decision, Task, Truth
from rsjax.agents.rs_disrl_m import RSDisRLM
from rsjax.core import Array, Index, Scalar
from rsjax.core.numerics import at_step, map_in_batches, member, once_on_host
from rsjax.mdp import MDP, Policy, TablePolicy, Trajectory
from rsjax.risk import RiskMeasure


class RSDisRLLowRank(RSDisRLM):
    """RS-DisRL-Low-Rank-MDP (Algorithm 6): plan as `RSDisRLM` does, and collect H exploring trajectories an iteration.

    The h-th follows the optimistic policy before step h and acts uniformly from then on. `cumulative_regret` counts the
    optimistic policy once an iteration, as the theorem does, and `cumulative_executed_regret` all H that were played.

    Attributes:
        estimator: "mle" or a `ModelEstimator`.
        radius: β: a number, or "tight" or "theory", which are both log(|Θ|/δ).
        delta: The probability with which a named radius may lose the truth.
    """

    _estimators: ClassVar = {"mle": ModelMLE}
    _other_estimators: ClassVar = ()

    def resolve(self, task: Task, risk: RiskMeasure, episodes: int) -> Self:
        likelihood = isinstance(self.estimator, str | ModelMLE)
        agent = self.replace(radius="tight") if likelihood and isinstance(self.radius, str) else self
        return RSDisRLM.resolve(agent, task, risk, episodes * task.horizon)

    def plan(self, context: Context, state: Any, key: jax.Array) -> Decision:
        """Optimistic planning, as in line 4 of Algorithm 1. The runner then executes every policy of Π_exp(π)."""
        decision = super().plan(context, state, key)
        policy = member(context.prepared.policies, jnp.asarray(decision.choice))
        return decision.replace(executed=explorations(policy, context.task.allowed))

    def update(self, context: Context, state: Any, decision: Decision, trajectory: Trajectory, key: jax.Array) -> Any:
        """Add the H trajectories to the likelihoods from which the next confidence set is made."""

        def take(state: Any, data: tuple[Trajectory, jax.Array]) -> tuple[Any, None]:
            return RSDisRLM.update(self, context, state, decision, *data), None

        return jax.lax.scan(take, state, (trajectory, jax.random.split(key, context.task.horizon)))[0]

    def prepare_audit(self, context: Context, truth: Truth) -> Comparison:
        gaps = _executed_regret(truth.mdp, truth.regret_of, context.prepared.policies)
        return super().prepare_audit(context, truth).replace(regrets={"cumulative_executed_regret": gaps})

    def audit(self, context: Context, state: Any, decision: Decision, truth: Truth) -> Audit:
        audit = super().audit(context, state, decision, truth)
        return audit.replace(latest={**(audit.latest or {}), "rollouts_per_iteration": context.task.horizon})


class Exploration(Policy):
    """π[1 : h − 1] ∘ U[h : H] of Appendix D.6: `policy` before step `first`, then uniform over a state's actions."""

    policy: TablePolicy
    allowed: Array
    first: Index

    def action_probs(self, step: Index, observation: Index, so_far: Scalar) -> jax.Array:
        exists = at_step(self.allowed, step)[observation]
        return jnp.where(step < self.first, self.policy.action_probs(step, observation, so_far), exists / exists.sum())


def explorations(policy: TablePolicy, allowed: Array) -> Exploration:
    """Π_exp(π): the H exploring policies, stacked."""
    return jax.vmap(lambda first: Exploration(policy, allowed, first))(jnp.arange(policy.horizon))


@once_on_host
@jax.jit
def _executed_regret(mdp: MDP, regret_of: Callable[[Policy], Array], policies: TablePolicy) -> jax.Array:
    """The regret of each model's H exploring policies, summed."""

    def regret(policy: TablePolicy) -> jax.Array:
        return jax.vmap(regret_of)(explorations(policy, mdp.allowed)).sum()

    return map_in_batches(regret, (policies,), mdp.horizon**2 * mdp.num_states * mdp.num_actions * mdp.lattice.size)
