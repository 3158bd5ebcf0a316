"""Backward induction on the true model, for any penalty of the final position."""

import contextlib

import jax
import jax.numpy as jnp

from rsjax.bellman.penalties.tiles import is_large, recurse_in_tiles
from rsjax.bellman.penalties.windows import Penalty, StateWindows
from rsjax.core import Index, is_traced
from rsjax.core.numerics import at_step
from rsjax.mdp import MDP
from rsjax.operators import Induction, expectation
from rsjax.operators.backward.induction import Greedy, greedy_minimum, run_induction
from rsjax.operators.outcomes import true_model


@jax.jit
def recurse(mdp: MDP, penalty: Penalty) -> Induction:
    """The form that can be traced. The shapes of its result depend only on the sizes and the lattice."""
    window = StateWindows.of_lattice(mdp.lattice, penalty).by_stage(mdp.probability[0].size, penalty.origin)

    def back_up(step: Index, following: jax.Array, width: int) -> Greedy:
        q = expectation(true_model(mdp, step, following.shape[1] - width + 1), following, width)
        return greedy_minimum(q, at_step(mdp.allowed, step), penalty.scale)

    last = jnp.broadcast_to(penalty.values * 1.0, (mdp.num_states, len(penalty.values)))
    return run_induction(mdp, window, last, back_up, (penalty.left, penalty.right)).replace(q=None)


def minimise(mdp: MDP, penalty: Penalty) -> Induction:
    """Minimise the expected penalty, by the form of the recursion that suits the MDP."""
    if is_traced(penalty) or not is_large(mdp):
        return recurse(mdp, penalty)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):  # JAX may have been told to leave the CPU out.
            stack.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
        return recurse_in_tiles(mdp, penalty)
