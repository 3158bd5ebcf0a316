"""A problem that random actions seldom solve. The tests use it too."""

import numpy as np

import rsjax


def lock(depth):
    """A chain that pays 1 only if the right one of two actions is taken at each of `depth` steps."""
    state, right = np.arange(depth), np.random.default_rng(0).integers(0, 2, depth)
    transitions, rewards = np.zeros((depth, 2, depth)), np.zeros((depth, 2))
    transitions[state, right, np.minimum(state + 1, depth - 1)] = 1
    transitions[state, 1 - right, np.maximum(state - 1, 0)] = 1
    rewards[-1, right[-1]] = 1
    return rsjax.mdp.from_arrays(transitions, rewards, horizon=depth)
