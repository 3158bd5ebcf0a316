"""Problems with real rewards, and the laws of their returns by listing every path."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import rsjax
from rsjax import hypotheses
from rsjax.mdp import from_outcomes


def one_state(*actions, **options):
    """Each action is a list of (probability, cost)."""
    rows = [(0, action, 0, chance, cost) for action, outcomes in enumerate(actions) for chance, cost in outcomes]
    return from_outcomes(*zip(*rows, strict=True), **{"sense": "cost", **options})


def plant():
    """The manual's `plant.csv`."""
    rows = []
    for wear, spares, fit, order in itertools.product(range(100), range(5), (0, 1), (0, 1)):
        left, age = spares - fit + order, 0 if fit else wear
        if fit <= spares and spares + order <= 4:
            pair, cost = (5 * wear + spares, 2 * fit + order), 3.17 * spares + 212.40 * order + 95.35 * fit + 0.83 * age
            breaks = 0.002 + 0.35 * (age / 99) ** 3
            rows.append((*pair, max(left - 1, 0), breaks, round(cost + (1480.60 if left else 4975.25), 2)))
            for more, chance in enumerate([0.1, 0.25, 0.3, 0.25, 0.1]):
                rows.append((*pair, 5 * min(age + 3 * more, 99) + left, (1 - breaks) * chance, round(cost, 2)))
    return from_outcomes(*zip(*rows, strict=True), horizon=52, sense="cost")


def stationary(seed, chances=0, *, horizon=3, discount=0.9, **options):
    """Three states, a missing action and a random start. `chances` changes only the probabilities."""
    random, other = np.random.default_rng(seed), np.random.default_rng([seed, chances])
    rows = [
        (state, action, random.integers(3), chance, random.uniform(-3, 4) if action else random.uniform(-0.4, 1.4))
        for state, action in np.ndindex(3, 2)
        for chance in other.dirichlet([2, 2])
        if (state, action) != (2, 1)
    ]
    return from_outcomes(*zip(*rows, strict=True), horizon=horizon, discount=discount, start=[0.7, 0.3, 0], **options)


@functools.cache
def with_classes(seed):
    """It has features and every kind of finite class."""
    mdps = [stationary(seed, chances, horizon=2) for chances in range(3)]
    models = hypotheses.ModelClass.of(mdps)
    policies = hypotheses.optimal_policies(models, ["mean"])
    features = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0].reshape(3, 2, 6)
    return rsjax.Problem(mdps[0], features, models, hypotheses.model_values(models, policies), policies)


@functools.cache
def paths(mdp):
    """The states, actions and true rewards so far [paths, H], the returns, and the chances apart from the policy's."""
    found = [((), state, 0.0, mdp.start[state]) for state in np.flatnonzero(mdp.start)]
    for step in range(mdp.horizon):
        row = step % len(mdp.probability)
        found = [
            ((*past, (state, at[0], total)), mdp.next_state[row, state][at], total + paid[at], mass * chances[at])
            for past, state, total, mass in found
            for chances, paid in [(mdp.probability[row, state], mdp.discount**step * mdp.reward[row, state])]
            for at in zip(*np.nonzero(chances), strict=True)
        ]
    past, last, returns, masses = map(np.array, zip(*found, strict=True))
    returns += 0 if mdp.terminal_reward is None else mdp.discount**mdp.horizon * mdp.terminal_reward[last]
    order = np.argsort(returns)
    return (
        past[order, :, 0].astype(int),
        past[order, :, 1].astype(int),
        past[order, :, 2],
        returns[order],
        masses[order],
    )


def law_by_paths(mdp, policy):
    """The ascending returns and their probabilities, if the policy is told the true reward so far. It can be traced."""
    states, actions, so_far, returns, masses = paths(mdp)
    probs = jax.vmap(jax.vmap(policy.action_probs), (None, 0, 0))(jnp.arange(mdp.horizon), states, so_far)
    return returns, masses * jnp.take_along_axis(probs, actions[..., None], -1)[..., 0].prod(1)
