"""The planner for an expected utility."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from rsjax.bellman.penalties.responses import respond
from rsjax.bellman.planners.base import Plan, Planner
from rsjax.core import Array, check_shapes
from rsjax.core.numerics import once_on_host
from rsjax.mdp import MDP
from rsjax.risk import ExpectedUtility, RiskMeasure, parse


def huge_penalty(values: Array) -> float:
    """What stands for an infinite penalty in the precision of `values`. Penalties have to stay finite."""
    return 1e250 if values.dtype == jnp.float64 else 1e36


class UtilityPlanner(Planner):
    """E[u(Z)] is the expectation of a function of the final level, so one backward induction maximises it."""

    method = "a recursion over state and reward so far"
    traceable = True

    def plan(self, mdp: MDP, risk: ExpectedUtility) -> Plan:
        found = maximise_utility(mdp, risk.utility(mdp.lattice.atoms), risk)
        return found.replace(upper=found.value)

    def _leaning_to_the_mean(self, mdp: MDP, risk: Any, found: Plan, probs: np.ndarray, weight: float) -> Any:
        utility = np.asarray(risk.utility(mdp.lattice.atoms))
        size = np.abs(utility[probs > 0]) @ probs[probs > 0] or 1.0
        return maximise_utility(mdp, utility + weight * size * np.linspace(0, 1, len(utility)), risk).policy


@once_on_host
def maximise_utility(mdp: MDP, utility: Array, risk: RiskMeasure | str) -> Plan:
    """The policy that maximises E[u(Z)], and its value under `risk`. A `Planner` of your own can build on this.

    `utility` is u at each of the N returns ``mdp.lattice.atoms``. One backward induction over (state, reward so far)
    finds the policy, and avoids a return whose utility is NaN like one of −∞. The plan's `upper` is infinite:
    replace it if you know a bound. It can be traced.

    >>> from rsjax.envs import history_matters
    >>> mdp = history_matters()
    >>> round(float(maximise_utility(mdp, np.minimum(mdp.lattice.atoms - 5000, 0), "cvar:0.1").value))
    -1000
    """
    check_shapes(None, atoms=(mdp.lattice.atoms, "N"), utility=(utility := jnp.asarray(utility, float), "N"))
    huge = huge_penalty(utility)
    response, policy = respond(mdp, parse(risk), jnp.clip(jnp.where(jnp.isnan(utility), huge, -utility), -huge, huge))
    return Plan(response.value, response.value, np.float64(np.inf), policy)
