"""The planners that need one recursion: those of an expected utility, and of CVaR, mean-CVaR and VaR.

For the last three, that recursion serves every threshold b at once.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.bellman.planners.base import Plan, Planner, recursion_bytes
from rsjax.bellman.planners.penalties import Penalty, minimise
from rsjax.core import Array, Index, Scalar, check_shapes, has_few_bytes, is_traced, jit
from rsjax.core.numerics import once_on_host, to_host
from rsjax.mdp import MDP, Distribution, Lattice, TablePolicy
from rsjax.operators import forward_push
from rsjax.operators.host_push import push_on_host
from rsjax.operators.induction import maximise_threshold
from rsjax.operators.push import prepare_push
from rsjax.risk import ExpectedUtility, MeanCVaR, RiskMeasure, VaR, parse
from rsjax.risk.base import as_it_is_now, current_value


class Response(NamedTuple):
    """What the policy with the least expected penalty gets: that penalty, the return's distribution and its measure."""

    expected: Array
    probs: Array
    value: Scalar


def respond(mdp: MDP, risk: RiskMeasure, penalty: Array) -> tuple[Response, TablePolicy]:
    """The best response to a penalty of each of the N returns. It can be traced."""
    sizes = (jnp if is_traced(penalty) else np).abs(penalty)  # The least neighbouring pair is a safe scale for ties.
    found = minimise(mdp, Penalty(penalty, scale=(sizes[1:] + sizes[:-1]).min() if len(sizes) > 1 else 0.0))
    if is_traced(found):
        traced = forward_push(mdp, found.policy, prepare_push(mdp))
        return Response(found.expected[0], traced, risk.value(jnp.asarray(mdp.lattice.atoms), traced)), found.policy
    found = to_host(found)
    probs = push_on_host(mdp, found.policy).probs
    return Response(found.expected[0], probs, current_value(risk, Distribution(mdp.lattice.atoms, probs))), found.policy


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

    def _break_ties(self, mdp: MDP, risk: ExpectedUtility, found: Plan, probs: Array, weight: float) -> TablePolicy:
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
    with as_it_is_now(risk := parse(risk), len(utility)):
        response, policy = respond(mdp, risk, jnp.clip(jnp.where(jnp.isnan(utility), huge, -utility), -huge, huge))
    return Plan(response.value, response.value, np.float64(np.inf), policy)


class CVaRPlanner(Planner):
    """The optimal CVaR is the maximum over b of b − min_π E[(b − Z)⁺] / tau. Ties go to the largest b."""

    method = "a recursion over state and reward so far"
    traceable = True
    _most_work = _aimed_work = math.inf  # The default lattice is already sized for this planner.

    def plan(self, mdp: MDP, risk: RiskMeasure) -> Plan:
        found, origin = to_host(minimise(mdp, self.penalty(mdp, risk))), _origin(mdp.lattice)
        optimum, threshold = to_host(self._best_threshold(risk, found.expected, found.first + origin))
        value = mdp.lattice.step * (mdp.lattice.base[-1] + origin) + mdp.lattice.step * optimum
        return Plan(value, value, value, found.greedy(threshold + origin))

    def memory(self, mdp: MDP, risk: RiskMeasure, policies: int = 1) -> int:
        return recursion_bytes(mdp, self.penalty(mdp, risk), policies)

    def _break_ties(self, mdp: MDP, risk: Any, found: Plan, probs: Array, weight: float) -> TablePolicy | None:
        return MeanCVaRPlanner().plan(mdp, MeanCVaR(risk.tau, 1 - weight)).policy

    def penalty(self, mdp: MDP, risk: Any) -> Penalty:
        """The function of Z − b whose expectation the policy minimises."""
        return shortfall_penalty()

    @jit(brief=has_few_bytes)
    def _best_threshold(self, risk: Any, expected: jax.Array, first: Index) -> tuple[jax.Array, jax.Array]:
        return maximise_threshold(expected, first, risk.tau)


class MeanCVaRPlanner(CVaRPlanner):
    """The optimum is the maximum over b of b − min_π E[weight·(b − Z)⁺ / tau + (1 − weight)·(b − Z)]."""

    def penalty(self, mdp: MDP, risk: MeanCVaR) -> Penalty:
        return tail_penalty(risk.tau, risk.weight, mdp.lattice)

    def _break_ties(self, mdp: MDP, risk: MeanCVaR, found: Plan, probs: Array, weight: float) -> TablePolicy | None:
        return None if risk.weight < 1 - weight else super()._break_ties(mdp, risk, found, probs, weight)

    @jit(brief=has_few_bytes)
    def _best_threshold(self, risk: MeanCVaR, expected: jax.Array, first: Index) -> tuple[jax.Array, jax.Array]:
        return maximise_threshold(expected, first, 1.0)


class VaRPlanner(CVaRPlanner):
    """The optimal VaR is the largest b with min_π P(Z < b) ≤ tau."""

    def penalty(self, mdp: MDP, risk: VaR) -> Penalty:
        return Penalty(np.array([1.0, 0.0]), origin=-1, anchored=False)

    def _break_ties(self, mdp: MDP, risk: VaR, found: Plan, probs: Array, weight: float) -> TablePolicy:
        slope = weight / mdp.lattice.size
        penalty = Penalty(np.array([1 + slope, 0.0]), -slope, -slope, weight, origin=-1, anchored=False)
        return minimise(mdp, penalty).greedy(round((float(found.value) - mdp.lattice.lowest) / mdp.lattice.step))

    @jit(brief=has_few_bytes)
    def _best_threshold(self, risk: VaR, expected: jax.Array, first: Index) -> tuple[jax.Array, jax.Array]:
        thresholds = -first - jnp.arange(len(expected))
        threshold = jnp.where(risk._admits(expected), thresholds, thresholds[-1]).max()
        return threshold * 1.0, threshold.astype(jnp.int32)


def shortfall_penalty() -> Penalty:
    """The shortfall (b − Z)⁺, in levels."""
    return Penalty(np.zeros(1), left=-1.0, anchored=False)


def tail_penalty(tau: Scalar, weight: Scalar, lattice: Lattice) -> Penalty:
    """weight·(b − Z)⁺ / tau + (1 − weight)·(b − Z), in levels."""
    share = 1.0 - weight
    return Penalty(np.zeros(1), -share - weight / tau, -share, share * lattice.size, anchored=False)


def best_cvars(mdp: MDP, taus: Array) -> Array:
    """The optimal CVaR at each of `taus`."""
    found, step, origin = minimise(mdp, shortfall_penalty()), mdp.lattice.step, _origin(mdp.lattice)
    return step * (mdp.lattice.base[-1] + origin) + step * _best_levels(taus, found.expected, found.first + origin)


def _origin(lattice: Lattice) -> int:
    """The level of the return nearest to 0. Counted from there, a small value keeps its digits beside a huge loss."""
    return min(max(-lattice.base[-1], 0), lattice.size - 1)


@jit
def _best_levels(taus: jax.Array, shortfall: jax.Array, first: Index) -> jax.Array:
    thresholds = -first - jnp.arange(len(shortfall), dtype=shortfall.dtype)
    return jax.lax.map(lambda tau: (thresholds - shortfall * (1 / tau)).max(), taus.ravel()).reshape(taus.shape)
