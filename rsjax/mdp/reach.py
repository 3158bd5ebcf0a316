"""What the paths of a concrete MDP can reach."""

import numpy as np

from rsjax.core.steps import host_row
from rsjax.mdp.model import MDP


def reachable_returns(mdp: MDP) -> tuple[float, float]:
    """The least and the greatest return that some policy gets with positive probability, in reward units.

    The rewards are discounted, and not rounded.
    """
    ends = np.zeros((2, mdp.num_states))  # Minus the least, and the greatest, from each state on.
    for step in reversed(range(mdp.horizon)):
        reward = mdp.discount**step * host_row(mdp.reward, step)
        totals = np.stack([-reward, reward]) + ends[:, host_row(mdp.next_state, step)]
        ends = np.where(host_row(mdp.probability, step) > 0, totals, -np.inf).max((2, 3))
    lowest, highest = ends[:, np.asarray(mdp.start) > 0].max(1).tolist()
    return 0.0 - lowest, highest
