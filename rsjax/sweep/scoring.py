"""The exact regret of a policy, kept free of rounding errors that a long run would pile up."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core.kernels import total
from rsjax.core.node import Leaf
from rsjax.hypotheses.plans import map_in_batches
from rsjax.mdp import MDP, Lattice, Policy
from rsjax.operators import forward_push
from rsjax.risk import RiskMeasure


def origin(lattice: Lattice, risk: RiskMeasure) -> float:
    """The return from which values are measured: the nearest to 0, so that a large constant costs no precision."""
    return min(max(0.0, lattice.lowest), lattice.highest) if risk.monetary else 0.0


def score(
    mdp: MDP, risk: RiskMeasure, target: Leaf, policy: Policy, prepared: Any = None
) -> tuple[jax.Array, jax.Array]:
    """The return law of `policy`, and its regret against `target`, which is the optimum less `origin`."""
    lattice, probs = mdp.lattice, forward_push(mdp, policy, prepared)
    mass, atoms = total(probs), jnp.asarray(lattice.atoms - origin(lattice, risk))
    probs = probs / mass
    gap = target - risk.value(atoms, probs)
    noise = 8 * jnp.finfo(gap.dtype).eps * (jnp.abs(target) + total(jnp.abs(atoms) * probs))
    # More mass than rounding explains is lost when a policy takes an action that does not exist.
    whole = jnp.abs(mass - 1) <= 8 * np.finfo(np.float32).eps * (mdp.horizon + 4)
    return probs, jnp.where(whole, jnp.where(jnp.abs(gap) <= noise, 0, gap), jnp.nan)


@jax.jit
def score_menu(mdp: MDP, risk: RiskMeasure, target: Leaf, menu: Policy) -> tuple[jax.Array, jax.Array]:
    """`score` for a stack of policies. This runs once, so it takes the sparse form, which compiles faster."""
    entries = mdp.num_states * mdp.num_actions * mdp.lattice.size
    return map_in_batches(lambda policy: score(mdp, risk, target, policy), (menu,), entries)
