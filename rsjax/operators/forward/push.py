"""The forward push: the exact law of a policy's return."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import native
from rsjax.core import Array, Index, check_shapes, is_traced
from rsjax.core.numerics import at_step, once_on_host, resize, scan_stage, total
from rsjax.mdp import MDP, Policy, TablePolicy, tabulate
from rsjax.mdp.policies.compact import compact_form
from rsjax.native import calls
from rsjax.operators.forward.reachable import Reachable
from rsjax.operators.forward.steps import push_dense, push_independent, push_sparse

# A scattered addition costs about as much as this many multiply-adds in a matrix product.
_SCATTER_COST = 48
_MOST_DENSE_SHIFTS = 32


def forward_push(mdp: MDP, policy: Policy, prepared: Any = None) -> jax.Array:
    """The probability of each of the lattice's N returns under `policy`.

    The occupancy of (state, reward so far) starts at d₀(s, 0) = start(s), and moves forward by

        d_{h+1}(s′, y + r) = Σ d_h(s, y) · π_h(a | s, y) · P_h(s′, r | s, a).

    Mass that takes an action which its state does not have is lost. `rsjax.evaluate` is the same with checks and units.

    Args:
        mdp: The model.
        policy: Any policy.
        prepared: The answer of `prepare_push`, which makes a loop over many policies faster.
    """
    table = tabulate(mdp, policy)
    check_shapes(mdp, probability=(mdp.probability, "T S A O"), start=(mdp.start, "S"), offset=(table.offset, "H"))
    compact = compact_form(table)
    if compact is None or not (prepared is None or isinstance(prepared, Reachable)) or not native.serves(mdp):
        return _definition(mdp, table, prepared)
    return native.dispatch(
        lambda mdp, _, compact: calls.push(mdp, compact),
        lambda mdp, table, _: _definition(mdp, table, None),
        mdp,
        table,
        compact,
    )


def prepare_push(mdp: MDP) -> Any:
    """The arrays with which `forward_push` is fastest on this MDP, as a pytree. Make them outside a loop over policies.

    A dense MDP gets its transition matrix, so that a step is a matrix product. A sparse one gets the lists of the
    (state, reward so far) pairs that can occur, unless the native kernel will find those by itself.
    """
    dense_work = mdp.num_actions * mdp.num_states * mdp.lattice.span
    if dense_work <= _SCATTER_COST * mdp.num_outcomes and mdp.lattice.span <= _MOST_DENSE_SHIFTS:
        return _dense_transitions(mdp)
    return None if is_traced(mdp) or native.serves(mdp) else Reachable.of(mdp)


@once_on_host
def _dense_transitions(mdp: MDP) -> Array | tuple[np.ndarray, np.ndarray]:
    """The transitions [T, S, A, S, M] or, if next state and reward are independent, the pair of their laws."""
    joint = jax.jit(MDP.joint)(mdp)
    if is_traced(joint):
        return joint
    moves, pays = np.asarray(joint).sum(-1), np.asarray(joint).sum(-2)
    independent = np.allclose(moves[..., None] * pays[..., None, :], joint, rtol=1e-13, atol=0)
    return (moves, pays) if independent else joint


def _definition(mdp: MDP, table: TablePolicy, prepared: Any) -> jax.Array:
    if isinstance(prepared, Reachable):
        return prepared.push(mdp, table)
    occupancy = jnp.asarray(mdp.start)[:, None]
    for stage in table._stages():
        occupancy = _cross(mdp, table, prepared, stage, occupancy)
    return total(occupancy)


def _cross(mdp: MDP, table: TablePolicy, transitions: Any, stage: range, occupancy: jax.Array) -> jax.Array:
    levels = mdp.lattice.levels[stage.stop]

    def advance(occupancy: jax.Array, step: Index) -> tuple[jax.Array, None]:
        rule = table._rule(stage, step, occupancy.shape[1])
        if isinstance(transitions, tuple):
            moves, pays = (at_step(law, step) for law in transitions)
            return push_independent(moves, pays, rule, occupancy, levels), None
        if transitions is not None:
            return push_dense(at_step(transitions, step), rule, occupancy, levels), None
        to, shift, chance = (at_step(array, step) for array in (mdp.next_state, mdp.shift, mdp.probability))
        return push_sparse(to, shift, chance, rule, occupancy, levels), None

    return scan_stage(advance, occupancy if len(stage) == 1 else resize(occupancy, levels), stage)[0]
