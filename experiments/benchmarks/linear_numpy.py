"""Linear-CVaR with exact regret as a competent NumPy loop: sufficient statistics, and all thresholds at once."""

import numpy as np
from timing import Rate, timed

from rsjax import envs


def run(mdp, psi, tau, bonus, episodes, generator):
    """The CVaR of each episode's policy."""
    horizon, states, span, size = mdp.horizon, mdp.num_states, mdp.lattice.span, mdp.lattice.size
    joint = np.asarray(mdp.joint(), float)[0]
    cumulative = joint.reshape(*joint.shape[:2], -1).cumsum(-1)
    inverse, moments = (
        np.tile(np.eye(psi.shape[-1]), (horizon, 1, 1)),
        np.zeros((horizon, psi.shape[-1], states * span)),
    )
    last, values = np.tile(np.maximum(size - 1.0 - np.arange(2 * size - 1), 0), (states, 1)), []
    for _ in range(episodes):
        fits, bonuses = inverse @ moments, bonus * np.sqrt(np.einsum("sai,hij,saj->hsa", psi, inverse, psi))
        value, rules = last, [None] * horizon
        for h in reversed(range(horizon)):
            width = value.shape[1] - span + 1
            shifted = np.stack([value[:, r : r + width] for r in range(span)], 1).reshape(-1, width)
            q = psi @ (fits[h] @ shifted) - bonuses[h, ..., None]
            value, rules[h] = np.maximum(q.min(1), 0), q.argmin(1)
        first, occupancy = np.argmax(-np.arange(size) - value[0] / tau), mdp.start[:, None]
        for rule in rules:
            width = occupancy.shape[1]
            moved = np.einsum(
                "sy,sytr->try", occupancy, joint[np.arange(states)[:, None], rule[:, first : first + width]]
            )
            occupancy = np.zeros((states, width + span - 1))
            for r in range(span):
                occupancy[:, r : r + width] += moved[:, r]
        values.append(np.diff(np.minimum(occupancy.sum(0).cumsum(), tau), prepend=0) @ mdp.lattice.atoms / tau)
        state, column = 0, first
        for h, draw in enumerate(generator.random(horizon)):
            action = rules[h][state, column]
            outcome, seen = np.searchsorted(cumulative[state, action, :-1], draw), psi[state, action]
            gain = inverse[h] @ seen
            inverse[h] -= np.outer(gain, gain) / (1 + gain @ seen)
            moments[h, :, outcome] += seen
            state, column = outcome // span, column + outcome % span
    return values


def rate(episodes=2000):
    """The speed on `zero-mean`, on one core."""
    problem = envs.zero_mean()
    psi = np.einsum("sai,saj->saij", problem.features, problem.features).reshape(3, 2, -1)
    run(problem.mdp, psi, 0.2, 0.1, 1, np.random.default_rng(0))
    return Rate.of(episodes, *timed(lambda: run(problem.mdp, psi, 0.2, 0.1, episodes, np.random.default_rng(0))))
