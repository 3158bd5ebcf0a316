"""The planner for an expected utility."""

import jax.numpy as jnp

from rsjax.bellman.penalties.responses import respond
from rsjax.bellman.planners.base import Plan, Planner
from rsjax.core import Array
from rsjax.mdp import MDP
from rsjax.risk import ExpectedUtility, RiskMeasure

HUGE_PENALTY = 1e250  # Penalties have to stay finite, so this stands for an infinite one.


class UtilityPlanner(Planner):
    """E[u(Z)] is the expectation of a function of the final level, so one backward induction maximises it."""

    method = "a recursion over state and reward so far"
    traceable = True

    def plan(self, mdp: MDP, risk: ExpectedUtility) -> Plan:
        return best_for_utility(mdp, risk, risk.utility(mdp.lattice.atoms))


def best_for_utility(mdp: MDP, risk: RiskMeasure, utility: Array) -> Plan:
    """The plan that maximises the expected utility. A return whose utility is NaN is avoided like one of −∞."""
    huge = HUGE_PENALTY if utility.dtype == jnp.float64 else 1e36
    response, policy = respond(mdp, risk, jnp.clip(jnp.where(jnp.isnan(utility), huge, -utility), -huge, huge))
    return Plan(response.value, response.value, response.value, policy)
