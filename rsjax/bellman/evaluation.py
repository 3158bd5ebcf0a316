"""Exact policy evaluation."""

from typing import Any

import jax
import numpy as np

from rsjax.bellman.forward import run_forward
from rsjax.bellman.sizes import check_size
from rsjax.core.checks import is_traced
from rsjax.core.errors import InputError
from rsjax.core.memory import memory_budget
from rsjax.core.node import Leaf
from rsjax.core.numerics import float64_on_host
from rsjax.mdp import MDP, Distribution, Policy, TablePolicy
from rsjax.mdp.problem import ProblemLike, as_mdp
from rsjax.mdp.tabulate import tabulate
from rsjax.operators import forward_push, prepare_push


@float64_on_host
def evaluate(problem: ProblemLike, policy: Policy) -> Distribution:
    """The exact law of the return of `policy`, on the lattice and in the problem's own units (rewards or costs).

    It can be traced. Called directly, it checks the policy, works in float64, and uses the resolution at which the
    policy was planned.
    """
    mdp = as_planned(as_mdp(problem), policy)
    if is_traced(mdp, policy, jax.lax.full((), 0, np.int32)):
        probs: Leaf = forward_push(mdp, policy, prepare_push(mdp))
    else:
        check_size(mdp, None, memory_budget())
        probs = run_forward(mdp, tabulate(mdp, policy)).probs
    if not is_traced(probs) and abs(float(probs.sum()) - 1) > 1e-4:
        raise InputError(
            f"with probability {1 - float(probs.sum()):.3g} the policy takes an action that its state does not have; "
            "choose among mdp.allowed."
        )
    return Distribution(mdp.lattice.atoms, probs).in_sense(mdp.labels.sense)


def as_planned(mdp: MDP, policy: Policy) -> MDP:
    """`mdp` at the resolution to which the policy's rewards were rounded. A policy of other sizes is refused."""
    _check_fit(mdp, policy)
    lattice = policy.lattice if isinstance(policy, TablePolicy) else None
    if lattice is None or (lattice.exact and mdp.lattice.exact) or lattice.step == mdp.lattice.step or is_traced(mdp):
        return mdp
    return mdp.with_resolution(lattice.step)


def _check_fit(mdp: MDP, policy: Any) -> None:
    if not isinstance(policy, Policy):
        raise InputError(f"the policy is a {type(policy).__name__}; wrap a table of actions in TablePolicy.markov.")
    if isinstance(policy, TablePolicy):
        sizes = (policy.horizon, policy.blocks[0].shape[1], policy.num_actions)
        wanted = (mdp.horizon, mdp.num_states, mdp.num_actions)
        if sizes[:2] != wanted[:2] or sizes[2] > wanted[2] or (policy.randomised and sizes != wanted):
            raise InputError(f"the policy is for (steps, states, actions) = {sizes}, and the MDP has {wanted}.")
