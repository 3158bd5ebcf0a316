"""Planners for which one recursion serves every threshold b: those of CVaR, mean-CVaR and VaR."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.bellman.penalties.recursion import minimise
from rsjax.bellman.penalties.windows import Penalty
from rsjax.bellman.planners.base import Plan, Planner
from rsjax.bellman.resources import recursion_bytes
from rsjax.core import Array, Index
from rsjax.mdp import MDP, Lattice
from rsjax.operators.backward.induction import maximise_threshold
from rsjax.risk import MeanCVaR, VaR


class CVaRPlanner(Planner):
    """The optimal CVaR is the maximum over b of b − min_π E[(b − Z)⁺] / tau. Ties go to the largest b."""

    method = "a recursion over state and reward so far"
    traceable = True
    _affordable_work = (math.inf, math.inf)  # The default lattice is already sized for this planner.

    def plan(self, mdp: MDP, risk: Any) -> Plan:
        found = minimise(mdp, self.penalty(mdp, risk))
        origin = _origin(mdp.lattice)
        optimum, threshold = self._best_threshold(risk, found.expected, found.first + origin)
        value = mdp.lattice.step * (mdp.lattice.base[-1] + origin) + mdp.lattice.step * optimum
        return Plan(value, value, value, found.greedy(threshold + origin))

    def memory(self, mdp: MDP, risk: Any, policies: int = 1) -> int:
        return recursion_bytes(mdp, self.penalty(mdp, risk), policies)

    def _leaning_to_the_mean(self, mdp: MDP, risk: Any, found: Plan, probs: np.ndarray, weight: float) -> Any:
        if getattr(risk, "weight", 1) < 1 - weight:
            return None
        return MeanCVaRPlanner().plan(mdp, MeanCVaR(risk.tau, 1 - weight)).policy

    def penalty(self, mdp: MDP, risk: Any) -> Penalty:
        """The function of Z − b whose expectation the policy minimises."""
        return shortfall_penalty()

    @jax.jit
    def _best_threshold(self, risk: Any, expected: jax.Array, first: Index) -> tuple[jax.Array, jax.Array]:
        return maximise_threshold(expected, first, risk.tau)


class MeanCVaRPlanner(CVaRPlanner):
    """The optimum is the maximum over b of b − min_π E[weight·(b − Z)⁺ / tau + (1 − weight)·(b − Z)]."""

    def penalty(self, mdp: MDP, risk: MeanCVaR) -> Penalty:
        share = 1.0 - risk.weight
        slopes = {"left": -share - risk.weight / risk.tau, "right": -share}
        return shortfall_penalty().replace(**slopes, scale=share * mdp.lattice.size)

    @jax.jit
    def _best_threshold(self, risk: Any, expected: jax.Array, first: Index) -> tuple[jax.Array, jax.Array]:
        return maximise_threshold(expected, first, 1.0)


class VaRPlanner(CVaRPlanner):
    """The optimal VaR is the largest b with min_π P(Z < b) ≤ tau."""

    def penalty(self, mdp: MDP, risk: VaR) -> Penalty:
        return Penalty(np.array([1.0, 0.0]), origin=-1, anchored=False)

    def _leaning_to_the_mean(self, mdp: MDP, risk: Any, found: Plan, probs: np.ndarray, weight: float) -> Any:
        slope = weight / mdp.lattice.size
        penalty = Penalty(np.array([1 + slope, 0.0]), -slope, -slope, weight, origin=-1, anchored=False)
        return minimise(mdp, penalty).greedy(round((float(found.value) - mdp.lattice.lowest) / mdp.lattice.step))

    @jax.jit
    def _best_threshold(self, risk: Any, expected: jax.Array, first: Index) -> tuple[jax.Array, jax.Array]:
        thresholds = -first - jnp.arange(len(expected))
        threshold = jnp.where(risk._admits(expected), thresholds, thresholds[-1]).max()
        return threshold * 1.0, threshold.astype(jnp.int32)


def shortfall_penalty() -> Penalty:
    """The shortfall (b − Z)⁺, in levels."""
    return Penalty(np.zeros(1), left=-1.0, anchored=False)


def best_cvars(mdp: MDP, taus: Array) -> Array:
    """The optimal CVaR at each of `taus`."""
    found, step, origin = minimise(mdp, shortfall_penalty()), mdp.lattice.step, _origin(mdp.lattice)
    return step * (mdp.lattice.base[-1] + origin) + step * _best_levels(taus, found.expected, found.first + origin)


def _origin(lattice: Lattice) -> int:
    """The level of the return nearest to 0. Counted from there, a small value keeps its digits beside a huge loss."""
    return min(max(-lattice.base[-1], 0), lattice.size - 1)


@jax.jit
def _best_levels(taus: jax.Array, shortfall: jax.Array, first: Index) -> jax.Array:
    thresholds = -first - jnp.arange(len(shortfall), dtype=shortfall.dtype)
    return jax.lax.map(lambda tau: (thresholds - shortfall * (1 / tau)).max(), taus.ravel()).reshape(taus.shape)
