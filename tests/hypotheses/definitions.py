"""The complexity measures as the paper defines them, by enumeration. Nothing here uses the library's searches."""

import functools
import itertools

import numpy as np

from rsjax.mdp import from_arrays


def longest_sequence(gaps, epsilon):
    """Definition A.4 on gaps [witnesses, inputs]: every order of inputs, with every choice of their witnesses."""

    @functools.cache
    def extend(sequence, low, high):
        """ε′ may be anywhere in [low, high)."""
        lengths = [len(sequence)]
        for index in set(range(gaps.shape[1])) - sequence:
            norms = np.linalg.norm(gaps[:, sorted(sequence)], axis=1)
            ends = set(zip(np.maximum(low, norms).tolist(), np.minimum(high, gaps[:, index]).tolist(), strict=True))
            lengths += [extend(sequence | {index}, *pair) for pair in ends if pair[0] < pair[1] - 1e-10]
        return max(lengths)

    return extend(frozenset(), epsilon, np.inf)


def eluder(values, epsilon):
    return longest_sequence(np.array([np.abs(f - g) for f, g in itertools.combinations(values, 2)]), epsilon)


def norm(difference):
    return np.abs(difference).sum(-1).max()


def covering(members, epsilon):
    for size in itertools.count(1):
        for centres in itertools.combinations(members, size):
            if all(any(norm(member - centre) <= epsilon for centre in centres) for member in members):
                return size
    return None


def bracketing(members, epsilon):
    """The fewest groups into which the members can be put, so that each group's envelope is at most ε wide."""

    def fewest(rest, groups):
        if not len(rest):
            return len(groups)
        choices = [[*groups[:i], [*group, rest[0]], *groups[i + 1 :]] for i, group in enumerate(groups)]
        narrow = [choice for choice in choices if all(norm(np.ptp(group, axis=0)) <= epsilon for group in choice)]
        return min(fewest(rest[1:], choice) for choice in [*narrow, [*groups, [rest[0]]]])

    return fewest(members, [])


def mdp_of(kernel, horizon):
    """The MDP of a joint distribution [S, A, S, M] of next state and reward, whose rewards are the numbers below M."""
    moves = kernel.sum(-1)
    return from_arrays(moves, range(kernel.shape[-1]), reward_probs=kernel / moves[..., None], horizon=horizon)


def visits(kernel, policy, horizon):
    """[H, S, H·M, A]: the distribution of (state, reward so far, action) at each step, from state 0."""
    states, actions, _, rewards = kernel.shape
    found, here = np.zeros((horizon, states, horizon * rewards, actions)), {(0, 0): 1.0}
    for step in range(horizon):
        following = {}
        for (state, so_far), mass in here.items():
            found[step, state, so_far] = mass * np.asarray(policy.action_probs(step, state, float(so_far)))
            for action, to, reward in np.ndindex(actions, states, rewards):
                moved = found[step, state, so_far, action] * kernel[state, action, to, reward]
                following[to, so_far + reward] = following.get((to, so_far + reward), 0) + moved
        here = following
    return found
