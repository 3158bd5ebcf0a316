"""Linear MDPs: that of the paper's Figure 1, and random ones."""

import numpy as np

from rsjax.core import check_count, check_memory
from rsjax.core.checks import seeded_generator
from rsjax.envs.sampling import check_sizes, random_laws
from rsjax.mdp import Problem, from_linear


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


def random_linear(
    *, seed: int = 0, states: int = 10, actions: int = 3, horizon: int = 6, rewards: int = 3, dimension: int = 3
) -> Problem:
    """A random linear MDP: each state and action mixes `dimension` latent laws of next state and of reward.

    The features are the mixing weights, and the rewards are the whole numbers below `rewards`. Instances of one size
    share their array shapes and lattice. A seed gives the same latent reward laws whatever the number of states.
    """
    check_sizes(states, actions, rewards, horizon)
    check_count("dimension", dimension, at_most=10_000)
    entries = dimension * (states * actions + states + rewards)
    check_memory(f"features and laws of dimension {dimension:,}", 32 * entries, "Use a lower dimension.")
    generator = seeded_generator(seed)
    reward_laws = random_laws(generator, (dimension,), rewards)
    next_state_laws = random_laws(generator, (dimension,), states)
    features = random_laws(generator, (states, actions), dimension)
    return from_linear(features, next_state_laws, reward_laws, np.arange(rewards), horizon=horizon)
