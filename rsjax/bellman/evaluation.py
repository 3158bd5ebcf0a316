"""Exact policy evaluation: push the occupancy over (state, level) forward, and sum over states."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.bellman.forward import run_forward
from rsjax.bellman.push import push_dense, push_independent, push_sparse
from rsjax.bellman.sizes import check_size
from rsjax.core.checks import is_traced
from rsjax.core.errors import InputError
from rsjax.core.kernels import resize, total
from rsjax.core.memory import memory_budget
from rsjax.core.node import Leaf, Node
from rsjax.core.numerics import float64_on_host, once_on_host
from rsjax.core.steps import at_step, scan_stage, stages
from rsjax.mdp import MDP, Distribution, Policy, TablePolicy
from rsjax.mdp.problem import ProblemLike, as_mdp

# A scattered addition costs about as much as this many multiply-adds in a matrix product.
_SCATTER_COST = 48
_MOST_DENSE_SHIFTS = 32


class Evaluator(Node):
    """An MDP made ready to evaluate many policies.

    Attributes:
        mdp: The model.
        kernel: Where a dense form is the faster, the kernel [T, S, A, S, M] or, if reward and next state are
            independent, the pair of their laws [T, S, A, S] and [T, S, A, M]. Else None.
    """

    mdp: MDP
    kernel: Leaf

    @classmethod
    def of(cls, mdp: MDP) -> Self:
        """The evaluator of `mdp`. Make it outside a loop over policies."""
        dense_work = mdp.num_actions * mdp.num_states * mdp.lattice.span
        dense = dense_work <= _SCATTER_COST * mdp.num_outcomes and mdp.lattice.span <= _MOST_DENSE_SHIFTS
        return cls(mdp, _dense_kernel(mdp) if dense else None)

    def return_probs(self, policy: Policy) -> jax.Array:
        """The probability of each of the lattice's N returns under `policy`."""
        table = tabulate(self.mdp, policy)
        occupancy = jnp.asarray(self.mdp.start)[:, None]
        for stage in table.stages():
            occupancy = self._cross(stage, table, occupancy)
        return total(occupancy)

    def _cross(self, stage: range, table: TablePolicy, occupancy: jax.Array) -> jax.Array:
        mdp, levels = self.mdp, self.mdp.lattice.levels[stage.stop]

        def advance(occupancy: jax.Array, step: Leaf) -> tuple[jax.Array, None]:
            rule = table.rule(stage, step, occupancy.shape[1])
            if isinstance(self.kernel, tuple):
                moves, pays = (at_step(law, step) for law in self.kernel)
                return push_independent(moves, pays, rule, occupancy, levels), None
            if self.kernel is not None:
                return push_dense(at_step(self.kernel, step), rule, occupancy, levels), None
            to, shift, chance = (at_step(array, step) for array in (mdp.next_state, mdp.shift, mdp.probability))
            return push_sparse(to, shift, chance, rule, occupancy, levels), None

        return scan_stage(advance, occupancy if len(stage) == 1 else resize(occupancy, levels), stage)[0]


@once_on_host
def _dense_kernel(mdp: MDP) -> Leaf:
    joint = jax.jit(MDP.joint)(mdp)
    if is_traced(joint):
        return joint
    moves, pays = np.asarray(joint).sum(-1), np.asarray(joint).sum(-2)
    independent = np.allclose(moves[..., None] * pays[..., None, :], joint, rtol=1e-13, atol=0)
    return (moves, pays) if independent else joint


def tabulate(mdp: MDP, policy: Policy) -> TablePolicy:
    """`policy` as a table on the lattice of `mdp`."""
    lattice = mdp.lattice
    if isinstance(policy, TablePolicy):
        if policy.lattice is None or (policy.lattice.base == lattice.base and policy.lattice.step == lattice.step):
            return dataclasses.replace(policy, num_actions=mdp.num_actions)
        if policy.lattice.step == lattice.step:
            moved = np.subtract(lattice.base, policy.lattice.base)[:-1].astype(np.int32)
            return TablePolicy(policy.blocks, policy.offset + moved, mdp.num_actions, lattice)

    def block(stage: range) -> jax.Array:
        levels = np.arange(lattice.levels[stage[-1]])
        so_far = lattice.step * (np.asarray(lattice.base[stage.start : stage.stop], np.float64)[:, None] + levels)
        over_levels = jax.vmap(policy.action_probs, (None, None, 0))
        over_states = jax.vmap(over_levels, (None, 0, None))
        return jax.vmap(over_states, (0, None, 0))(jnp.asarray(stage), jnp.arange(mdp.num_states), so_far) * 1.0

    blocks = tuple(block(stage) for stage in stages(mdp.horizon))
    return TablePolicy(blocks, np.zeros(mdp.horizon, np.int32), mdp.num_actions, lattice)


@float64_on_host
def evaluate(problem: ProblemLike, policy: Policy) -> Distribution:
    """The exact law of the return of `policy`, on the lattice and in the problem's own units (rewards or costs).

    It can be traced. Called directly, it checks the policy, works in float64, and uses the resolution at which the
    policy was planned.
    """
    mdp = as_planned(as_mdp(problem), policy)
    if is_traced(mdp, policy, jax.lax.full((), 0, np.int32)):
        probs: Leaf = Evaluator.of(mdp).return_probs(policy)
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
