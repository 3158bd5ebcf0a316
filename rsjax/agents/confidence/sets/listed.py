"""The confidence set of a finite class: the models that an estimator keeps."""

from typing import Any

import jax

from rsjax.agents.confidence.agent import Candidates, Comparison, cdf_errors, diagnostics, for_estimator
from rsjax.agents.confidence.estimator import ModelEstimator, width_of
from rsjax.agents.confidence.sets.base import ModelSet, warn_if_outside
from rsjax.agents.protocol import Audit, Context, Decision, Task, Truth
from rsjax.core import InputError, Scalar
from rsjax.hypotheses import optimal_plans
from rsjax.hypotheses.base import SAME
from rsjax.mdp import Trajectory
from rsjax.mdp.policies.view import view_of
from rsjax.operators import Ranking, most_optimistic
from rsjax.operators.optimism import count_members
from rsjax.risk import RiskMeasure


class ListedSet(ModelSet):
    """Θ̂ = {θ: the estimator's violation is at most 0}. If that is empty, the models that violate it least serve."""

    estimator: ModelEstimator
    radius: Scalar

    def prepare(self, task: Task, risk: RiskMeasure) -> Candidates:
        """Line 4's argmax over policies, for every model. It does not depend on the data, so it is done once."""
        plans = optimal_plans(task.models, risk)
        ranking = Ranking.of(plans.values, task.lattice.width)
        return Candidates(plans.played, plans.values, plans.probs, ranking, self.estimator.prepare(task, risk))

    def init(self, context: Context) -> Any:
        return self.estimator.init(for_estimator(context))

    def members(self, context: Context, state: Any, key: jax.Array, **unused: Any) -> jax.Array:
        violation, count = (
            self.estimator.violation(for_estimator(context), state, self.radius),
            len(context.task.models),
        )
        if getattr(violation, "shape", None) != (count,) or violation.dtype == bool:
            raise InputError(
                f"{type(self.estimator).__name__}.violation returned {jax.tree.map(jax.typeof, violation)}; return one "
                f"number for each of the {count} models, at most 0 for those in the set."
            )
        return violation

    def most_optimistic(self, context: Context, members: jax.Array, key: jax.Array) -> Decision:
        theta = most_optimistic(context.prepared.ranking, members)
        return Decision(view_of(context.prepared.policies, theta), choice=theta, note=(theta, members))

    def update(self, context: Context, state: Any, decision: Decision, trajectory: Trajectory, key: jax.Array) -> Any:
        assert decision.choice is not None
        return self.estimator.update(
            for_estimator(context), state, trajectory, choice=decision.choice, radius=self.radius, key=key
        )

    def prepare_audit(self, context: Context, truth: Truth) -> Comparison:
        distances = context.task.models.distance(truth.mdp)
        warn_if_outside(distances.min())
        errors = cdf_errors(context.prepared.probs, truth.menu_probs)
        return Comparison(errors, distances.min() <= SAME, distances.argmin(), {})

    def audit(self, context: Context, state: Any, decision: Decision, truth: Truth) -> Audit:
        theta, violation = decision.note
        holds_truth = violation[truth.prepared.true_index] <= 0
        width = width_of(self.estimator, for_estimator(context), state, truth.trajectory, theta, self.radius)
        return diagnostics(context, decision, truth, count_members(violation), holds_truth, width)
