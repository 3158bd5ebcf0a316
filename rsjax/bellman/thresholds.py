"""Planners that need one recursion for all thresholds: CVaR, mean-CVaR and VaR."""

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.bellman.tiles import minimise
from rsjax.bellman.windows import Penalty
from rsjax.core.node import Leaf
from rsjax.mdp import MDP, TablePolicy
from rsjax.operators.induction import maximise_threshold
from rsjax.risk import CVaR, MeanCVaR, VaR

ThresholdMeasure = CVaR | MeanCVaR | VaR


def shortfall_penalty() -> Penalty:
    """(b − Z)⁺, in levels."""
    return Penalty(np.zeros(1), left=-1.0, anchored=False)


def threshold_penalty(mdp: MDP, risk: ThresholdMeasure) -> Penalty:
    """The function of Z − b whose expectation the policy minimises."""
    if isinstance(risk, CVaR):
        return shortfall_penalty()
    if isinstance(risk, VaR):
        return Penalty(np.array([1.0, 0.0]), origin=-1, anchored=False)
    share = 1.0 - risk.weight
    return shortfall_penalty().replace(
        left=-share - risk.weight / risk.tau, right=-share, scale=share * mdp.lattice.size
    )


def plan_threshold(mdp: MDP, risk: ThresholdMeasure) -> tuple[Leaf, TablePolicy]:
    """The optimal value and policy. Of thresholds that tie, the largest is taken."""
    found = minimise(mdp, threshold_penalty(mdp, risk))
    level, threshold = _best_threshold(risk, found.expected, found.first)
    return mdp.lattice.lowest + mdp.lattice.step * level, found.greedy(threshold)


@jax.jit
def _best_threshold(risk: ThresholdMeasure, expected: jax.Array, first: Leaf) -> tuple[jax.Array, jax.Array]:
    thresholds = -first - jnp.arange(len(expected))
    if isinstance(risk, VaR):
        threshold = jnp.where(risk.admits(expected), thresholds, thresholds[-1]).max()
        return threshold * 1.0, threshold.astype(jnp.int32)
    return maximise_threshold(expected, first, risk.tau if isinstance(risk, CVaR) else 1.0)


def best_cvars(mdp: MDP, taus: Leaf) -> Leaf:
    """The optimal CVaR at each of `taus`."""
    found = minimise(mdp, shortfall_penalty())
    return mdp.lattice.lowest + mdp.lattice.step * _best_levels(taus, found.expected, found.first)


@jax.jit
def _best_levels(taus: jax.Array, shortfall: jax.Array, first: Leaf) -> jax.Array:
    thresholds = -first - jnp.arange(len(shortfall), dtype=shortfall.dtype)
    return jax.lax.map(lambda tau: (thresholds - shortfall * (1 / tau)).max(), taus.ravel()).reshape(taus.shape)
