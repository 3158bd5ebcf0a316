"""Where a policy goes in the true MDP: the occupancy measures μ_h of Appendix A."""

import numpy as np

from rsjax.core.numerics import at_step_on_host
from rsjax.mdp import MDP


def first_states(mdp: MDP) -> np.ndarray:
    """[S, 1]: the law of (state, level) at the first step."""
    return np.asarray(mdp.start, np.float64)[:, None]


def next_states(mdp: MDP, step: int, visits: np.ndarray) -> np.ndarray:
    """The law of (state, level) after `step`, from that of (state, level, action) at it."""
    state, level, action = cells = np.nonzero(visits)
    tables = (mdp.next_state, mdp.shift, mdp.probability)
    to, shift, chance = (at_step_on_host(table, step)[state, action] for table in tables)
    levels = mdp.lattice.levels[step + 1]
    places, possible = to.astype(np.int64) * levels + level[:, None] + shift, chance > 0
    moved = np.bincount(places[possible], (visits[cells][:, None] * chance)[possible], mdp.num_states * levels)
    return moved.reshape(-1, levels)
