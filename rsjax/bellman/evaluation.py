"""Exact policy evaluation."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.bellman.endless.structure import until_the_end
from rsjax.bellman.resources import check_fits, evaluation_bytes
from rsjax.core import Array, InputError, is_traced, memory_budget
from rsjax.core.captured import forget_stale_traces
from rsjax.core.numerics import float64_on_host, to_host
from rsjax.core.xla.programs import make_room_to_compile
from rsjax.mdp import (
    MDP,
    BudgetPolicy,
    Distribution,
    EndlessPolicy,
    GridPolicy,
    Policy,
    ProblemLike,
    TablePolicy,
    as_mdp,
)
from rsjax.mdp.dominance import without_penalties
from rsjax.mdp.model import require_horizon
from rsjax.mdp.policies.validity import check_endless, check_form, check_policy, is_flawless, reached_flaw
from rsjax.mdp.reach import is_resolved
from rsjax.operators import forward_push, prepare_push
from rsjax.operators.forward.host import push_on_host
from rsjax.operators.forward.particles import TrueLaw, push_points


def evaluate(problem: ProblemLike, policy: Policy) -> Distribution:
    """The law of the return of `policy`, in the problem's own units (rewards or costs).

    This is the law of Z^π of Section 4, found exactly on the lattice by `rsjax.operators.forward_push`. It can be
    traced. Called directly, it checks the policy, works in float64, and uses the resolution at which the policy was
    planned. It then uses the true rewards for a `BudgetPolicy` or a `GridPolicy`, with no horizon, or if the library's
    own lattice is too coarse for them. That law is exact while it has few returns, and otherwise merges those that lie
    close together.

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
    if mdp.endless or isinstance(policy, BudgetPolicy | EndlessPolicy | GridPolicy):
        return True
    if not isinstance(policy, TablePolicy) or not mdp.lattice.automatic:
        return False
    if policy.lattice is not None and not policy.is_markov:
        return not is_resolved(mdp._with(lattice=policy.lattice))
    return not is_resolved(mdp) and not is_resolved(as_planned(mdp, policy))


def true_law(mdp: MDP, policy: Policy, effort: float = 1.0) -> TrueLaw:
    """The law of the return on the true rewards, in reward units."""
    check_form(mdp, policy)
    if not isinstance(policy, TablePolicy | BudgetPolicy | EndlessPolicy | GridPolicy):
        raise InputError(f"with no horizon a {type(policy).__name__} cannot be evaluated exactly; give a horizon.")
    if isinstance(policy, EndlessPolicy):
        check_endless(mdp, policy)
    elif isinstance(policy, TablePolicy) and not is_flawless(mdp, policy):
        check_policy(as_planned(mdp, policy), policy)
    return push_points(until_the_end(to_host(mdp), policy), to_host(policy), effort)


@float64_on_host
def _on_lattice(mdp: MDP, policy: Policy) -> Distribution:
    mdp = as_planned(mdp, policy)
    if is_traced(mdp, policy, jax.lax.full((), 0, np.int32)):
        probs: Array = jnp.where(reached_flaw(mdp, policy) > 0, jnp.nan, forward_push(mdp, policy, prepare_push(mdp)))
    else:
        probs = push_on_host(mdp, checked_table(mdp, policy)).probs
    check_mass(probs)
    return Distribution(mdp.lattice.atoms, probs).in_sense(mdp.labels.sense)


def checked_table(mdp: MDP, policy: Policy) -> TablePolicy:
    """`policy` as a table on the lattice of `mdp`, if it is valid and its law fits in memory."""
    check_fits(mdp, evaluation_bytes, memory_budget())
    return check_policy(mdp, policy)


def check_mass(probs: Array) -> None:
    """Refuse a law that has lost mass on the way."""
    if not is_traced(probs) and abs(float(probs.sum()) - 1) > 1e-4:
        raise InputError(
            f"with probability {1 - float(probs.sum()):.3g} the policy takes an action that its state does not have; "
            "choose among mdp.allowed."
        )


def as_planned(mdp: MDP, policy: Policy) -> MDP:
    """`mdp` at the resolution to which the policy's rewards were rounded. A policy of other sizes is refused.

    Penalties that spoil the lattice, or that were left out when it was planned, are left out if it pays none.
    """
    forget_stale_traces(policy)
    make_room_to_compile()
    check_form(mdp, policy)
    if not isinstance(policy, TablePolicy) or is_traced(mdp):
        return mdp
    lattice = policy.lattice

    def at_its_resolution(mdp: MDP) -> MDP:
        same = lattice is None or (lattice.exact and mdp.lattice.exact) or lattice.step == mdp.lattice.step
        return mdp if same or lattice is None else mdp.with_resolution(lattice.step)

    plain = is_traced(policy) or (mdp.lattice.exact and (lattice is None or lattice.low == mdp.lattice.low))
    if not plain and (lighter := without_penalties(mdp := to_host(mdp))) is not mdp:
        with contextlib.suppress(InputError):
            check_policy(lighter := at_its_resolution(lighter), policy)
            return lighter
    return at_its_resolution(mdp)
