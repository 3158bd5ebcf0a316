"""Exact policy evaluation."""

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.bellman.resources import check_fits, evaluation_bytes
from rsjax.core import Array, InputError, is_traced, memory_budget
from rsjax.core.numerics import float64_on_host
from rsjax.mdp import MDP, Distribution, Policy, ProblemLike, TablePolicy, as_mdp
from rsjax.mdp.policies.validity import check_form, check_policy, reached_flaw
from rsjax.operators import forward_push, prepare_push
from rsjax.operators.forward.host import push_on_host


@float64_on_host
def evaluate(problem: ProblemLike, policy: Policy) -> Distribution:
    """The exact law of the return of `policy`, on the lattice and in the problem's own units (rewards or costs).

    This is the law of Z^π of Section 4, found by `rsjax.operators.forward_push`. It can be traced. Called directly, it
    checks the policy, works in float64, and uses the resolution at which the policy was planned.

    >>> from rsjax.mdp import from_arrays
    >>> coin = from_arrays([[[1.0]]], [0, 1], reward_probs=[[[0.5, 0.5]]], horizon=2)
    >>> evaluate(coin, TablePolicy.markov([[0], [0]])).probs
    array([0.25, 0.5 , 0.25])
    """
    mdp = as_planned(as_mdp(problem), policy)
    if is_traced(mdp, policy, jax.lax.full((), 0, np.int32)):
        probs: Array = jnp.where(reached_flaw(mdp, policy) > 0, jnp.nan, forward_push(mdp, policy, prepare_push(mdp)))
    else:
        check_fits(mdp, evaluation_bytes, memory_budget())
        probs = push_on_host(mdp, check_policy(mdp, policy)).probs
    if not is_traced(probs) and abs(float(probs.sum()) - 1) > 1e-4:
        raise InputError(
            f"with probability {1 - float(probs.sum()):.3g} the policy takes an action that its state does not have; "
            "choose among mdp.allowed."
        )
    return Distribution(mdp.lattice.atoms, probs).in_sense(mdp.labels.sense)


def as_planned(mdp: MDP, policy: Policy) -> MDP:
    """`mdp` at the resolution to which the policy's rewards were rounded. A policy of other sizes is refused."""
    check_form(mdp, policy)
    lattice = policy.lattice if isinstance(policy, TablePolicy) else None
    if lattice is None or (lattice.exact and mdp.lattice.exact) or lattice.step == mdp.lattice.step or is_traced(mdp):
        return mdp
    return mdp.with_resolution(lattice.step)
