"""Random tiny MDPs, and the distributions of all their deterministic history-dependent policies, by enumeration."""

import functools
import itertools

import numpy as np

from rsjax.io import Actor
from rsjax.mdp import from_outcomes
from rsjax.mdp.model import align

HORIZON, STATES, ACTIONS, OUTCOMES = 3, 3, 2, 2


def random_mdp(seed, *, real=False, horizon=HORIZON, actions=ACTIONS, outcomes=OUTCOMES, most=4, **options):
    """Outcomes change with the step, a few actions are missing, and two states can start.

    The first action of each state is safe and the others are risky, so that measures disagree about them.
    """
    random = np.random.default_rng(seed)
    step, state, action, outcome = np.indices((horizon, STATES, actions, outcomes)).reshape(4, -1)
    probability = random.dirichlet(np.ones(outcomes), len(step) // outcomes).ravel()
    reward = np.where(action == 0, random.uniform(-0.1, 0.35, len(step)), random.uniform(-0.75, 1, len(step))) * most
    exists = np.repeat(random.random(len(step) // outcomes) < 0.85, outcomes) | (action == actions - 1)
    exists &= (step > 0) | (state != 1) | (action == actions - 1)
    rows = (state, action, random.integers(STATES, size=len(outcome)), probability, reward if real else reward.round())
    start = [share := random.uniform(0.5, 0.9), 1 - share, 0]
    return from_outcomes(*(row[exists] for row in rows), step=step[exists], horizon=horizon, start=start, **options)


@functools.cache
def tiny_mdps(kind):
    """Twelve MDPs of one shape on one lattice, so that they compile once."""
    if kind == "exact":
        return align([random_mdp(seed) for seed in range(12)])
    return align([random_mdp(seed, real=True, discount=0.9, resolution=0.25) for seed in range(100, 112)])


def _last(mdp, state):
    return 0.0 if mdp.terminal_reward is None else mdp.discount**mdp.horizon * mdp.terminal_reward[state]


def _outcomes(mdp, step, state, action):
    at = (step % len(mdp.probability), state, action)
    return zip(mdp.probability[at], mdp.discount**step * mdp.reward[at], mdp.next_state[at], strict=True)


def _combine(branches):
    """Every way to choose one distribution for each (probability, reward, distributions) branch."""
    choices = np.array(list(itertools.product(*(range(len(distributions[0])) for *_, distributions in branches)))).T
    returns = [
        reward + distributions[0][chosen] for (_, reward, distributions), chosen in zip(branches, choices, strict=True)
    ]
    probs = [
        probability * distributions[1][chosen]
        for (probability, _, distributions), chosen in zip(branches, choices, strict=True)
    ]
    return np.hstack(returns), np.hstack(probs)


@functools.cache
def all_laws(mdp):
    """Returns and probabilities, [policies, paths], from the unrounded rewards. Each history chooses for itself."""

    @functools.cache
    def distributions(step, state):
        if step == mdp.horizon:
            return np.full((1, 1), _last(mdp, state)), np.ones((1, 1))
        options = []
        for action in np.flatnonzero(mdp.allowed[step % len(mdp.allowed), state]):
            options.append(
                _combine([(p, r, distributions(step + 1, to)) for p, r, to in _outcomes(mdp, step, state, action)])
            )
        return tuple(map(np.vstack, zip(*options, strict=True)))

    return _combine([(mdp.start[state], 0, distributions(0, state)) for state in np.flatnonzero(mdp.start)])


def true_distribution(mdp, policy):
    """Returns and probabilities, [1, paths], of a table policy, by following every path with the unrounded rewards."""
    tables = [table for block in policy.blocks for table in block]
    paths = [(state, 0, 0.0, mdp.start[state]) for state in np.flatnonzero(mdp.start)]
    for step, table in enumerate(tables):
        extended = []
        for state, level, total, mass in paths:
            rule = table[state, np.clip(level + policy.offset[step], 0, table.shape[1] - 1)]
            for action, share in enumerate(rule) if policy.randomised else [(rule, 1)]:
                at = (step, state, action)
                assert mdp.allowed[at] or share == 0
                extended += [
                    (to, level + shift, total + mdp.discount**step * reward, mass * share * p)
                    for to, shift, reward, p in zip(
                        mdp.next_state[at], mdp.shift[at], mdp.reward[at], mdp.probability[at], strict=True
                    )
                    if share * p > 0
                ]
        paths = extended
    return np.array(paths)[None, :, 2], np.array(paths)[None, :, 3]


def played_law(mdp, policy):
    """Returns and probabilities, [1, paths], of a deterministic policy, by letting an `Actor` play every path."""
    actor, sign = Actor(policy, mdp), 1 if mdp.labels.sense == "reward" else -1

    def paths(history, state, total, mass):
        if (step := len(history)) == mdp.horizon:
            return [(total + _last(mdp, state), mass)]
        actor.reset()
        for seen, paid in history:
            actor.act(seen), actor.observe(sign * paid)
        outcomes = _outcomes(mdp, step, state, mdp.labels.actions.index(actor.act(name := mdp.labels.states[state])))
        onward = [([*history, (name, r / mdp.discount**step)], to, total + r, mass * p) for p, r, to in outcomes if p]
        return [path for branch in onward for path in paths(*branch)]

    found = np.array([path for state in np.flatnonzero(mdp.start) for path in paths([], state, 0.0, mdp.start[state])])
    return found[None, :, 0], found[None, :, 1]
