"""Backward induction on the true model, for any penalty of the final position, in a form that can be traced."""

import jax
import jax.numpy as jnp

from rsjax.bellman.windows import Penalty, Windows
from rsjax.core.node import Leaf
from rsjax.core.steps import at_step
from rsjax.mdp import MDP
from rsjax.operators import Induction, expectation
from rsjax.operators.induction import Choice, Window, choose, induct
from rsjax.operators.outcomes import true_model


@jax.jit
def recurse(mdp: MDP, penalty: Penalty) -> Induction:
    """Minimise the expected penalty. The shapes of the result depend only on the sizes and the lattice."""
    windows = Windows.of_lattice(mdp.lattice, penalty)
    parts = windows.stages(mdp.probability[0].size)
    firsts, widths = zip(*map(windows.cover, parts), strict=True)
    first = [first for stage, first in zip(parts, firsts, strict=True) for _ in stage]
    window = Window((*first, penalty.origin), dict(zip(parts, widths, strict=True)), *windows.cover(range(1)))

    def back_up(step: Leaf, following: jax.Array, width: int) -> Choice:
        q = expectation(true_model(mdp, step, following.shape[1] - width + 1), following, width)
        return choose(q, at_step(mdp.allowed, step), penalty.scale)

    last = jnp.broadcast_to(penalty.values * 1.0, (mdp.num_states, len(penalty.values)))
    return induct(mdp, window, last, back_up, (penalty.left, penalty.right)).replace(q=None)
