"""Exact policy evaluation."""

from typing import Any

import jax
import numpy as np

from rsjax.bellman.endless.structure import until_the_end
from rsjax.bellman.resources import check_fits, evaluation_bytes
from rsjax.core import Array, InputError, is_traced, memory_budget
from rsjax.core.numerics import at_step_on_host, float64_on_host, to_host
from rsjax.mdp import (
    MDP,
    BudgetPolicy,
    Distribution,
    EndlessPolicy,
    Policy,
    ProblemLike,
    TablePolicy,
    as_mdp,
    step_tables,
    tabulate,
)
from rsjax.mdp.dominance import without_penalties
from rsjax.mdp.model import require_horizon
from rsjax.mdp.reach import is_resolved
from rsjax.operators import forward_push, prepare_push
from rsjax.operators.forward.host import push_on_host
from rsjax.operators.forward.particles import TrueLaw, push_points


def evaluate(problem: ProblemLike, policy: Policy) -> Distribution:
    """The law of the return of `policy`, in the problem's own units (rewards or costs).

    This is the law of Z^π of Section 4, found exactly on the lattice by `rsjax.operators.forward_push`. It can be
    traced. Called directly, it checks the policy, works in float64, and uses the resolution at which the policy was
    planned. It then uses the true rewards for a `BudgetPolicy`, with no horizon, or if the library's own lattice is too
    coarse for them. That law is exact while it has few returns, and otherwise merges those that lie close together.

    >>> from rsjax.mdp import from_arrays
    >>> coin = from_arrays([[[1.0]]], [0, 1], reward_probs=[[[0.5, 0.5]]], horizon=2)
    >>> evaluate(coin, TablePolicy.markov([[0], [0]])).probs
    array([0.25, 0.5 , 0.25])
    """
    mdp = as_mdp(problem)
    if not is_traced(mdp, policy, jax.lax.full((), 0, np.int32)) and needs_true_rewards(mdp, policy):
        return Distribution(*true_law(mdp, policy)[:2]).in_sense(mdp.labels.sense)
    return _on_lattice(require_horizon(mdp), policy)


def needs_true_rewards(mdp: MDP, policy: Policy) -> bool:
    """Whether the law of a policy's return is to be found without the lattice."""
    if mdp.endless or isinstance(policy, BudgetPolicy | EndlessPolicy):
        return True
    if not isinstance(policy, TablePolicy) or is_resolved(mdp):
        return False
    if policy.lattice is not None and not policy.is_markov:
        return policy.lattice.automatic and not is_resolved(as_planned(mdp, policy)._with(lattice=policy.lattice))
    return not is_resolved(as_planned(mdp, policy))


def true_law(mdp: MDP, policy: Policy, effort: float = 1.0) -> TrueLaw:
    """The law of the return on the true rewards, in reward units."""
    _check_fit(mdp, policy)
    if not isinstance(policy, TablePolicy | BudgetPolicy | EndlessPolicy):
        raise InputError(f"with no horizon a {type(policy).__name__} cannot be evaluated exactly; give a horizon.")
    return push_points(until_the_end(to_host(mdp), policy), to_host(policy), effort)


@float64_on_host
def _on_lattice(mdp: MDP, policy: Policy) -> Distribution:
    mdp = as_planned(mdp, policy)
    if is_traced(mdp, policy, jax.lax.full((), 0, np.int32)):
        probs: Array = forward_push(mdp, policy, prepare_push(mdp))
    else:
        check_fits(mdp, evaluation_bytes, memory_budget())
        probs = push_on_host(mdp, tabulate(mdp, policy)).probs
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
    if isinstance(policy, TablePolicy) and not is_traced(mdp, policy):
        mdp = _without_unused_penalties(mdp, policy)
    if lattice is None or (lattice.exact and mdp.lattice.exact) or lattice.step == mdp.lattice.step or is_traced(mdp):
        return mdp
    return mdp.with_resolution(lattice.step)


def _without_unused_penalties(mdp: MDP, policy: TablePolicy) -> MDP:
    """`without_penalties`, if the lattice needs that or the policy was planned so, and the policy takes none."""
    own = policy.lattice
    if (mdp.lattice.exact and (own is None or own.low == mdp.lattice.low)) or (
        lighter := without_penalties(mdp)
    ) is mdp:
        return mdp
    reached = np.asarray(mdp.start) > 0
    for step, table in enumerate(step_tables(policy)):
        taken = (
            table.any(1) if policy.randomised else np.stack([(table == a).any(1) for a in range(mdp.num_actions)], 1)
        )
        taken = taken & reached[:, None]
        if (taken & ~at_step_on_host(lighter.allowed, step)).any():
            return mdp
        to, chance = (at_step_on_host(array, step)[taken] for array in (mdp.next_state, mdp.probability))
        reached = np.isin(np.arange(mdp.num_states), to[chance > 0])
    return lighter


def _check_fit(mdp: MDP, policy: Any) -> None:
    if not isinstance(policy, Policy):
        raise InputError(f"the policy is a {type(policy).__name__}; wrap a table of actions in TablePolicy.markov.")
    if isinstance(policy, BudgetPolicy | EndlessPolicy):
        sizes = (policy.horizon, policy.num_states, policy.num_actions)
        if sizes[1:] != (wanted := (mdp.horizon, mdp.num_states, mdp.num_actions))[1:] or mdp.horizon > policy.horizon:
            raise InputError(f"the policy is for (steps, states, actions) = {sizes}, and the MDP has {wanted}.")
    if isinstance(policy, TablePolicy):
        sizes = (policy.horizon, policy.blocks[0].shape[1], policy.num_actions)
        wanted = (mdp.horizon, mdp.num_states, mdp.num_actions)
        if sizes[:2] != wanted[:2] or sizes[2] > wanted[2] or (policy.randomised and sizes != wanted):
            raise InputError(f"the policy is for (steps, states, actions) = {sizes}, and the MDP has {wanted}.")
