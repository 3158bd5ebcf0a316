"""RS-DisRL-M (Algorithm 1) and its form for low-rank MDPs (Algorithm 6)."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from rsjax.agents.base import Audit, Context, Decision, Task, Truth
from rsjax.agents.confidence.estimator import ModelEstimator
from rsjax.agents.confidence.losses import summed
from rsjax.agents.confidence.meta import Comparison, ConfidenceAgent, cdf_errors, for_estimator, warn_if_far
from rsjax.agents.confidence.model_estimators import ModelLSR, ModelMLE
from rsjax.core.errors import InputError
from rsjax.core.node import Leaf
from rsjax.core.numerics import once_on_host
from rsjax.core.steps import at_step
from rsjax.hypotheses import optimal_plans
from rsjax.hypotheses.base import SAME
from rsjax.hypotheses.plans import copy_of, map_in_batches
from rsjax.mdp import MDP, Policy, TablePolicy, Trajectory
from rsjax.operators import forward_push
from rsjax.risk import RiskMeasure


class RSDisRLM(ConfidenceAgent):
    """RS-DisRL-M (Algorithm 1): play the optimal policy of the most optimistic model in the confidence set.

    The problem must carry `models`. Each model is planned once, so an episode is a masked maximum, a rollout and an
    update.

    Attributes:
        estimator: "mle" (Algorithm 5), "lsr" (Algorithm 4) or a `ModelEstimator`.
        radius: β: "tight", "theory" or a number.
        delta: The probability with which a named radius may lose the truth.
    """

    _estimators: ClassVar = {"mle": ModelMLE, "lsr": ModelLSR}
    _estimator_base: ClassVar = ModelEstimator
    _classes: ClassVar = ("models",)

    def prepare_audit(self, context: Context, truth: Truth) -> Comparison:
        distances = context.task.models.distance(truth.mdp)
        warn_if_far(
            distances.min(),
            "the model class lacks the truth: its nearest model is {} away in total variation at some state and "
            "action. The run goes on, with truth_in_set 0 and no guarantee of optimism.",
        )
        errors = cdf_errors(context.prepared.probs, truth.menu_probs)
        return Comparison(errors, distances.min() <= SAME, distances.argmin(), {})

    def _candidates(self, task: Task, risk: RiskMeasure) -> tuple[TablePolicy, Leaf, Leaf]:
        plans = optimal_plans(task.models, risk)
        return plans.policies, plans.values, plans.probs

    def _constraints(self, context: Context, state: Any) -> jax.Array:
        violation = self.estimator.violation(for_estimator(context), state, self.radius)
        if getattr(violation, "shape", None) != (len(context.task.models),) or violation.dtype == bool:
            raise InputError(
                f"{type(self.estimator).__name__}.violation returned {jax.tree.map(jax.typeof, violation)}; return one "
                f"number for each of the {len(context.task.models)} models, at most 0 for those in the set."
            )
        return violation

    def _inspect(self, task: Task, constraints: jax.Array, truth: Leaf) -> tuple[jax.Array, jax.Array]:
        return summed(constraints, of=lambda violation: (violation <= 0).astype(jnp.int32)), constraints[truth] <= 0


class Exploration(Policy):
    """π[1 : h − 1] ∘ U[h : H] of Appendix D.6: `policy` before step `first`, then uniform over a state's actions."""

    policy: TablePolicy
    allowed: Leaf
    first: Leaf

    def action_probs(self, step: Leaf, observation: Leaf, so_far: Leaf) -> jax.Array:
        exists = at_step(self.allowed, step)[observation]
        return jnp.where(step < self.first, self.policy.action_probs(step, observation, so_far), exists / exists.sum())


def explorations(policy: TablePolicy, allowed: Leaf) -> Exploration:
    """Π_exp(π): the H exploring policies, stacked."""
    return jax.vmap(lambda first: Exploration(policy, allowed, first))(jnp.arange(policy.horizon))


class RSDisRLLowRank(RSDisRLM):
    """RS-DisRL-Low-Rank-MDP (Algorithm 6): plan as `RSDisRLM` does, and collect H exploring trajectories an iteration.

    The h-th follows the optimistic policy before step h and acts uniformly from then on. `cumulative_regret` counts the
    optimistic policy once an iteration, as the theorem does, and `cumulative_executed_regret` all H that were played.

    Attributes:
        estimator: "mle" or a `ModelEstimator`.
        radius: β: a number, or "tight" or "theory", which are both log(N/δ).
        delta: The probability with which a named radius may lose the truth.
    """

    _estimators: ClassVar = {"mle": ModelMLE}

    def resolve(self, task: Task, risk: RiskMeasure, episodes: int) -> Self:
        likelihood = isinstance(self.estimator, str | ModelMLE)
        agent = self.replace(radius="tight") if likelihood and isinstance(self.radius, str) else self
        return RSDisRLM.resolve(agent, task, risk, episodes * task.horizon)

    def plan(self, context: Context, state: Any, key: jax.Array) -> Decision:
        decision = super().plan(context, state, key)
        policy = copy_of(context.prepared.policies, decision.choice)
        return decision.replace(executed=explorations(policy, context.task.allowed))

    def update(self, context: Context, state: Any, decision: Decision, trajectory: Trajectory, key: jax.Array) -> Any:
        def take(state: Any, data: tuple[Trajectory, jax.Array]) -> tuple[Any, None]:
            return RSDisRLM.update(self, context, state, decision, *data), None

        return jax.lax.scan(take, state, (trajectory, jax.random.split(key, context.task.horizon)))[0]

    def prepare_audit(self, context: Context, truth: Truth) -> Comparison:
        gaps = _executed_regret(truth.mdp, truth.risk, truth.optimum, context.prepared.policies)
        return super().prepare_audit(context, truth).replace(regrets={"cumulative_executed_regret": gaps})

    def audit(self, context: Context, state: Any, decision: Decision, truth: Truth) -> Audit:
        audit = super().audit(context, state, decision, truth)
        return audit.replace(latest={**(audit.latest or {}), "rollouts_per_iteration": context.task.horizon})


@once_on_host
@jax.jit
def _executed_regret(mdp: MDP, risk: RiskMeasure, optimum: Leaf, policies: TablePolicy) -> jax.Array:
    """[N]: the regret of the H exploring policies of each model, summed."""
    atoms = jnp.asarray(mdp.lattice.atoms)

    def regret(policy: TablePolicy) -> jax.Array:
        probs = jax.vmap(forward_push, (None, 0))(mdp, explorations(policy, mdp.allowed))
        return (optimum - jax.vmap(risk.value, (None, 0))(atoms, probs)).sum()

    return map_in_batches(regret, (policies,), mdp.horizon**2 * mdp.num_states * mdp.num_actions * mdp.lattice.size)
