"""The linear MDP of the paper's Figure 1."""

import numpy as np

from rsjax.envs.registry import built_in
from rsjax.mdp import Problem, from_linear


@built_in("zero-mean")
def zero_mean(*, horizon: int = 6) -> Problem:
    """A linear MDP in which every action has mean reward 0, so that only risk tells policies apart.

    Appendix I.6 gives the sizes (S = 3, A = 2, d = 2, H = 6, M = 3). The numbers are this library's.
    """
    weight = np.array([[0.1, 0.9], [0.8, 0.2], [0.3, 1.0]])
    return from_linear(
        np.stack([weight, 1 - weight], -1),
        next_state_laws=[[0.1, 0.3, 0.6], [0.6, 0.3, 0.1]],
        reward_laws=[[0.5, 0, 0.5], [0.02, 0.96, 0.02]],
        rewards=[-1, 0, 1],
        horizon=horizon,
    )
