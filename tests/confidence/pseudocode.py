"""Algorithms 4, 5, 6, 8 and 9 as the paper prints them, in NumPy: every set is rebuilt from the whole history.

Nothing here comes from rsjax. A kernel is [S, A, S, M], the chance of each next state and reward 0 to M − 1. A
policy is a list of [S, levels, A] probabilities. A trajectory is a list of (s, y, a, r, s').
"""

import functools
import itertools

import numpy as np


def first_best(values):
    """The first argmax, with ties that rounding does not decide."""
    values = np.asarray(values)
    return int(np.argmax(values >= values.max() - 1e-11))


def log(probability):
    return np.log(probability) if probability > 0 else -np.inf


def cvar(probs, tau):
    """Of a distribution on 0, 1, 2, ..."""
    returns = np.arange(len(probs))
    return max(b - probs @ np.maximum(b - returns, 0) / tau for b in returns)


def rule(policy, h, s, y):
    return policy[h][s, min(y, policy[h].shape[1] - 1)]


def cdf_to_go(kernels, policy):
    """F_h(x | s, y) of Definition 5.1."""

    @functools.cache
    def cdf(h, x, s, y):
        if h == len(kernels):
            return float(x >= 0)
        weights = rule(policy, h, s, y)[:, None, None] * kernels[h][s]
        return sum(weights[a, to, r] * cdf(h + 1, x - r, to, y + r) for a, to, r in np.argwhere(weights).tolist())

    return cdf


def model_mle(classes, trajectories, beta):
    """Algorithm 5, and the set of Algorithm 6, over the product of the per-step `classes`."""
    likelihood = [
        [sum(log(kernel[t[h][0], t[h][2], t[h][4], t[h][3]]) for t in trajectories) for kernel in kernels]
        for h, kernels in enumerate(classes)
    ]
    best = sum(max(step) for step in likelihood)
    return np.array([sum(theta) >= best - beta for theta in itertools.product(*likelihood)])


class ModelLSR:
    """Algorithm 4. The target is mixed over `reward_distribution` [S, A, S, M], or else is F at the outcome seen."""

    def __init__(self, classes, beta, reward_distribution):
        self.classes, self.beta, self.reward_distribution = classes, beta, reward_distribution
        self.history = [[] for _ in classes]

    def step_set(self, h):
        past, count = self.history[h], len(self.classes[h])
        centre = first_best([-sum((target - predicted[j]) ** 2 for target, predicted in past) for j in range(count)])
        return [
            sum((predicted[j] - predicted[centre]) ** 2 for _, predicted in past) <= self.beta for j in range(count)
        ]

    def confidence_set(self):
        return np.array([all(theta) for theta in itertools.product(*map(self.step_set, range(len(self.classes))))])

    def add(self, trajectory, cdf):
        """`cdf` is that of the episode's optimistic model and policy. The answer is the sum of Eq. (2)'s maxima."""
        span, width = self.classes[0][0].shape[-1], 0
        for h, (s, y, a, r, to) in enumerate(trajectory):
            xs = range((len(self.classes) - h) * (span - 1) + 1)
            predicted = np.zeros((len(xs), len(self.classes[h])))
            for x, (j, kernel) in itertools.product(xs, enumerate(self.classes[h])):
                predicted[x, j] = sum(p * cdf(h + 1, x - m, n, y + m) for (n, m), p in np.ndenumerate(kernel[s, a]))
            inside = predicted[:, self.step_set(h)]
            x = first_best(inside.max(1) - inside.min(1))  # Eq. (2)
            width += max(abs(one - other).max() for one, other in itertools.product(inside.T, repeat=2))
            distribution = np.eye(span)[r] if self.reward_distribution is None else self.reward_distribution[s, a, to]
            self.history[h].append(
                (sum(p * cdf(h + 1, x - m, to, y + m) for m, p in enumerate(distribution)), predicted[x])
            )
        return width


class VersionSpace:
    """What Algorithms 8 and 9 share, for one policy. ``distributions[h]`` is [J, S, levels, A, X].

    In greedy play `policy` is a function, from a candidate's distributions [A, X] and the reward so far to an action.
    """

    def __init__(self, distributions, policy, gamma):
        self.distributions, self.policy, self.gamma = distributions, policy, gamma
        self.targets = [len(step) for step in distributions[1:]] + [1]
        self.history = [[[] for _ in range(count)] for count in self.targets]

    def at(self, h, s, y):
        return self.distributions[h][:, s, min(y, self.distributions[h].shape[2] - 1)]

    def following(self, h, target, s, y):
        """The distribution of the reward-to-go from step h + 1 under the policy."""
        if h + 1 == len(self.distributions):
            return np.ones(1)
        distributions = self.at(h + 1, s, y)[target]
        return (
            distributions[self.policy(distributions, y)]
            if callable(self.policy)
            else rule(self.policy, h + 1, s, y) @ distributions
        )

    def chains(self):
        sets = [[self.step_set(h, target) for target in range(count)] for h, count in enumerate(self.targets)]
        every = itertools.product(*(range(len(step)) for step in self.distributions), [0])
        return {f[:-1] for f in every if all(sets[h][f[h + 1]][f[h]] for h in range(len(self.distributions)))}


class ValueMLE(VersionSpace):
    """Algorithm 9."""

    def step_set(self, h, target):
        likelihood = sum(self.history[h][target], np.zeros(len(self.distributions[h])))
        return likelihood >= likelihood.max() - self.gamma

    def add(self, trajectory, draws):
        """``draws[h][target]`` is uniform on [0, 1)."""
        for h, (s, y, a, r, to) in enumerate(trajectory):
            for target in range(self.targets[h]):
                z = r + np.searchsorted(self.following(h, target, to, y + r).cumsum(), draws[h][target], "right")
                self.history[h][target].append(np.array([log(f[a, z]) for f in self.at(h, s, y)]))


class ValueLSR(VersionSpace):
    """Algorithm 8."""

    def step_set(self, h, target):
        past, zero = self.history[h][target], np.zeros(len(self.distributions[h]))
        centre = first_best(-sum(((cdfs - sample) ** 2 for sample, cdfs in past), zero))
        return sum(((cdfs - cdfs[centre]) ** 2 for _, cdfs in past), zero) <= self.gamma  # Eq. (8)

    def add(self, trajectory, draws):
        """The answer is the sum over the steps of Eq. (9)'s maximum, for the target that has the greatest."""
        widths = np.zeros(len(trajectory))
        for h, (s, y, a, r, to) in enumerate(trajectory):
            cdfs = self.at(h, s, y)[:, a].cumsum(-1)
            for target in range(self.targets[h]):
                inside = cdfs[self.step_set(h, target)]
                x = first_best(inside.max(0) - inside.min(0))  # Eq. (9)
                widths[h] = max(widths[h], np.abs(inside[:, None] - inside).max())
                sample = self.following(h, target, to, y + r)[: max(x - r + 1, 0)].sum()
                self.history[h][target].append((sample, cdfs[:, x]))
        return widths.sum()
