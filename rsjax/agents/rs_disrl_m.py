"""RS-DisRL-M: Algorithm 1."""

from typing import Any, ClassVar

import jax

from rsjax.agents.confidence import Candidates, Comparison, ConfidenceAgent, ModelEstimator, ModelLSR, ModelMLE
from rsjax.agents.confidence.agent import cdf_errors, diagnostics, for_estimator, warn_if_far
from rsjax.agents.protocol import Audit, Context, Decision, Task, Truth
from rsjax.core import InputError
from rsjax.hypotheses import optimal_plans
from rsjax.hypotheses.base import SAME
from rsjax.mdp import Trajectory
from rsjax.mdp.policies.view import PolicyView
from rsjax.operators import Ranking, most_optimistic
from rsjax.operators.optimism import count_members
from rsjax.risk import RiskMeasure


class RSDisRLM(ConfidenceAgent):
    """RS-DisRL-M (Algorithm 1): play the optimal policy of the most optimistic model in the confidence set.

    The problem must carry `models`, the class Θ. Episode k has three steps:

        line 4:  (π^k, θ_k) = the argmax of ρ(Z_θ^π), over all policies π and the models θ in the set Θ̂_k;
        line 5:  execute π^k, and add its trajectory to the history;
        line 6:  Θ̂_{k+1} = M-Est(Θ, history, β).

    If the set is empty, the agent acts on the models that violate it least.

    Attributes:
        estimator: M-Est: "mle" (Algorithm 5), "lsr" (Algorithm 4) or a `ModelEstimator`.
        radius: β: "tight", "theory" or a number.
        delta: The probability with which a named radius may lose the truth.

    >>> import rsjax
    >>> problem, key = rsjax.envs.hidden_arm(gap=0.4), jax.random.key(0)
    >>> run = rsjax.simulate(problem, RSDisRLM(), rsjax.risk.CVaR(0.5), key, episodes=99)
    >>> int(run.diagnostics["set_size"][0]), int(run.diagnostics["set_size"][-1])
    (2, 1)
    """

    _estimators: ClassVar = {"mle": ModelMLE, "lsr": ModelLSR}
    _estimator_base: ClassVar = ModelEstimator
    _classes: ClassVar = ("models",)

    def prepare(self, task: Task, risk: RiskMeasure) -> Candidates:
        """Line 4's argmax over policies, for every model. It does not depend on the data, so it is done once."""
        plans = optimal_plans(task.models, risk)
        ranking = Ranking.of(plans.values, task.lattice.width)
        return Candidates(plans.policies, plans.values, plans.probs, ranking, self.estimator.prepare(task, risk))

    def init(self, context: Context, key: jax.Array) -> Any:
        """Line 2: before any data, the set is the whole class."""
        return self.estimator.init(for_estimator(context))

    def plan(self, context: Context, state: Any, key: jax.Array) -> Decision:
        """Line 4: choose the most optimistic model of the set. The runner then executes its policy, which is line 5."""
        violation = self.estimator.violation(for_estimator(context), state, self.radius)  # Θ̂_k = {θ: violation ≤ 0}
        self._check_violation(context.task, violation)
        theta = most_optimistic(context.prepared.ranking, violation)  # θ_k
        policy = PolicyView.of(context.prepared.policies, theta)  # π^k
        return Decision(policy, choice=theta, note=(theta, violation))

    def update(self, context: Context, state: Any, decision: Decision, trajectory: Trajectory, key: jax.Array) -> Any:
        """Line 6: add the episode to the estimator's statistics, from which `plan` reads the next set."""
        return self.estimator.update(
            for_estimator(context), state, trajectory, choice=decision.choice, radius=self.radius, key=key
        )

    def prepare_audit(self, context: Context, truth: Truth) -> Comparison:
        distances = context.task.models.distance(truth.mdp)
        warn_if_far(
            distances.min(),
            "the model class lacks the truth: its nearest model is {} away in total variation at some state and "
            "action. The run goes on, with truth_in_set 0 and no guarantee of optimism.",
        )
        errors = cdf_errors(context.prepared.probs, truth.menu_probs)
        return Comparison(errors, distances.min() <= SAME, distances.argmin(), {})

    def audit(self, context: Context, state: Any, decision: Decision, truth: Truth) -> Audit:
        """The size of the set, and the quantities of Conditions 6.2 and 6.3."""
        _, violation = decision.note
        holds_truth = violation[truth.prepared.true_index] <= 0
        width = self.estimator.width(
            for_estimator(context), state, truth.trajectory, choice=decision.choice, radius=self.radius
        )
        return diagnostics(context, decision, truth, count_members(violation), holds_truth, width)

    def _check_violation(self, task: Task, violation: Any) -> None:
        if getattr(violation, "shape", None) != (len(task.models),) or violation.dtype == bool:
            raise InputError(
                f"{type(self.estimator).__name__}.violation returned {jax.tree.map(jax.typeof, violation)}; return one "
                f"number for each of the {len(task.models)} models, at most 0 for those in the set."
            )
