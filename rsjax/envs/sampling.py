"""What the generators of random problems share."""

import numpy as np

from rsjax.core import check_count, check_memory
from rsjax.mdp.horizon import check_horizon

_BYTES_PER_OUTCOME = 200
_UNIFORM_SHARE = 1e-6


def random_laws(generator: np.random.Generator, shape: tuple[int, ...], size: int) -> np.ndarray:
    """Laws on `size` points from Dirichlet(½). No probability is 0, so every instance lists the same outcomes."""
    return (1 - _UNIFORM_SHARE) * generator.dirichlet(np.full(size, 0.5), shape) + _UNIFORM_SHARE / size


def check_sizes(states: int, actions: int, rewards: int, horizon: int) -> None:
    """Require sizes at which a dense MDP can be built."""
    check_horizon(horizon)
    outcomes = check_count("states", states) ** 2 * check_count("actions", actions) * check_count("rewards", rewards)
    what = f"building the {outcomes:,} outcomes of {states:,} states, {actions:,} actions and {rewards:,} rewards"
    check_memory(what, outcomes * _BYTES_PER_OUTCOME, "Use fewer states.")
