"""The planner for each risk measure."""

import jax
import jax.numpy as jnp

from rsjax.bellman.markov import plan_markov
from rsjax.bellman.recursion import Windows, recurse
from rsjax.core.errors import InputError
from rsjax.core.node import Leaf, Node
from rsjax.core.numerics import first_maximum, float64_on_host
from rsjax.mdp import MDP, TablePolicy
from rsjax.mdp.problem import ProblemLike, as_mdp
from rsjax.risk import CVaR, Entropic, Mean, RiskMeasure


class Plan(Node):
    """A policy, its value, and bounds on the optimum, in reward units on the MDP's lattice."""

    value: Leaf
    lower: Leaf
    upper: Leaf
    policy: TablePolicy


@float64_on_host
def plan(problem: ProblemLike, risk: RiskMeasure) -> Plan:
    """The best policy for `risk`. It can be traced."""
    mdp = as_mdp(problem)
    if isinstance(risk, Mean | Entropic):
        value, policy = plan_markov(mdp, getattr(risk, "aversion", None), rounded=True)
    elif isinstance(risk, CVaR):
        value, policy = _plan_cvar(mdp, risk.tau)
    else:
        raise InputError(f"there is no planner for {risk!r}.")
    return Plan(value, value, value, policy)


@jax.jit
def _plan_cvar(mdp: MDP, tau: Leaf) -> tuple[jax.Array, TablePolicy]:
    lattice = mdp.lattice
    windows = Windows(tuple(levels - lattice.size for levels in lattice.levels), (0,) * (mdp.horizon + 1))
    shortfall, blocks, origins = recurse(mdp, windows, jnp.zeros(1), (-1.0, 0.0), scale=0.0)
    thresholds = jnp.arange(lattice.size, dtype=jnp.int32)[::-1]
    best, index = first_maximum(thresholds - shortfall / tau, scale=lattice.size)
    policy = TablePolicy(blocks, -thresholds[index] - origins, mdp.num_actions, lattice)
    return lattice.lowest + lattice.step * best, policy
