"""A NeuralPolicy's distributions and choices in plain NumPy, from its stored arrays."""

import numpy as np
from scipy.special import softmax


def atoms_of(policy):
    spacing, first, size = policy.support
    return spacing * (first + np.arange(size))


def _network(weights, policy, width, outputs, step, observation, surplus, action):
    numbers = [np.arcsinh(16 * surplus / np.ptp(atoms_of(policy))), 2 * step / policy.horizon - 1]
    states = 0 if policy.allowed is None else policy.allowed.shape[1]
    numbers += [] if states else list(observation)
    shapes = [(policy.num_actions, width), (width,), (width, width), (width,), (len(numbers), width)]
    shapes += [(outputs,), (width, outputs), (states, width), (policy.horizon + 1, width)]
    parts = np.split(np.asarray(weights, float), np.cumsum([np.prod(shape) for shape in shapes])[:-1])
    by_action, bias2, kernel2, bias1, kernel1, bias3, kernel3, by_state, by_step = map(np.reshape, parts, shapes)
    first = numbers @ kernel1 + bias1 + by_step[step + 1] + by_action[action] + (by_state[observation] if states else 0)
    return np.maximum(np.maximum(first, 0) @ kernel2 + bias2, 0) @ kernel3 + bias3


def distribution(policy, *inputs):
    """The mean of the members' distributions at (step, observation, surplus, action)."""
    size = policy.support[2]
    logits = [
        _network(fitted, policy, policy.width, size, *inputs)
        + _network(prior, policy, 16, 1, *inputs) * np.linspace(-1, 1, size)
        for fitted, prior in zip(policy.fitted, policy.prior, strict=True)
    ]
    return softmax(logits, 1).mean(0)


def least_shortfall(policy, step, observation, surplus, discounts=None):
    """The action with the least E[(b − return)⁺], less its entry of `discounts`."""
    shortfall = np.maximum(-surplus - atoms_of(policy), 0)
    exists = [a for a in range(policy.num_actions) if policy.allowed is None or policy.allowed[0, observation, a]]
    discounts = np.zeros(policy.num_actions) if discounts is None else discounts
    return min(exists, key=lambda a: distribution(policy, step, observation, surplus, a) @ shortfall - discounts[a])


def project(atoms, values, probs):
    """The categorical projection of Bellemare, Dabney and Munos (2017), one value at a time."""
    projected = np.zeros(len(atoms))
    for value, mass in zip(values, probs, strict=True):
        position = (np.clip(value, atoms[0], atoms[-1]) - atoms[0]) / (atoms[1] - atoms[0])
        below = min(int(position), len(atoms) - 2)
        projected[below] += mass * (below + 1 - position)
        projected[below + 1] += mass * (position - below)
    return projected


def optimistic_q_learning(episodes, exists, unit):
    """Jin et al.'s Algorithm 1 with no reward but the bonus, each episode read backwards. `exists` is [H, S, A]."""
    horizon = len(exists)
    visits, values = np.zeros(exists.shape, int), unit * np.arange(horizon, 0, -1)[:, None, None] * exists
    for states, actions in episodes:
        for h in reversed(range(len(actions))):
            pair = h, states[h], actions[h]
            visits[pair] += 1
            rate = (horizon + 1) / (horizon + visits[pair])
            following = values[h + 1, states[h + 1]].max() if h + 1 < len(actions) else 0
            values[pair] = (1 - rate) * values[pair] + rate * (unit / np.sqrt(visits[pair] + 1) + following)
    return visits, values
