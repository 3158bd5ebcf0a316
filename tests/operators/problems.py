"""Seeded random problems with everything that a kernel could get wrong."""

import jax
import numpy as np
import pytest

from rsjax import Problem, TablePolicy
from rsjax.agents import Task
from rsjax.mdp import action_dtype, from_arrays
from rsjax.operators import Counts
from tests.agents.replay import rollouts

SIZES = {  # No width is a multiple of a vector's, and the last has rows of several tiles.
    "ragged": {"states": 7, "actions": 3, "outcomes": 2, "horizon": 10, "rewards": 6},
    "per step": {"states": 6, "actions": 2, "outcomes": 3, "horizon": 4, "rewards": 12, "stationary": False},
    "a column for every outcome": {"states": 3, "actions": 2, "outcomes": 5, "horizon": 9, "rewards": 3},
    "300 actions": {"states": 4, "actions": 300, "outcomes": 1, "horizon": 2, "rewards": 10},
    "one step": {"states": 3, "actions": 2, "outcomes": 2, "horizon": 1, "rewards": 9},
    "wide": {"states": 5, "actions": 4, "outcomes": 3, "horizon": 11, "rewards": 54},
}


def random_problem(seed, *, states, actions, outcomes, horizon, rewards, stationary=True):
    """The last state is terminal, and the others lack some actions. Per-step tables have their own range of rewards."""
    random = np.random.default_rng(seed)
    shape = (1 if stationary else horizon, states, actions)
    joint = np.zeros((*shape, states, rewards))
    for index in np.ndindex(shape):
        paid = random.integers(rewards if index[0] % 2 == 0 else rewards // 2, size=outcomes)
        np.add.at(joint[index], (random.integers(states, size=outcomes), paid), random.dirichlet(np.ones(outcomes)))
    allowed = random.random((states, actions)) < 0.7
    allowed[np.arange(states), random.integers(actions, size=states)] = True
    moves = joint.sum(-1)
    pays = np.where(moves[..., None] > 0, joint / np.maximum(moves[..., None], 1e-300), 1 / rewards)
    start = np.append(random.dirichlet(np.ones(2)), np.zeros(states - 2))
    tables = (moves[0], pays[0]) if stationary else (moves, pays)
    values = np.arange(rewards) - rewards // 3
    options = {"allowed": allowed, "start": start, "horizon": horizon, "terminal": np.arange(states) == states - 1}
    return Problem(from_arrays(tables[0], values, reward_probs=tables[1], **options))


def random_policy(mdp, seed, *, randomised=False, columns=5):
    """It has two blocks, and its offsets put levels on both sides of its columns."""
    random = np.random.default_rng(seed)
    weights = random.random((mdp.horizon, mdp.num_states, columns, mdp.num_actions)) * mdp.allowed[:, :, None]
    table = weights / weights.sum(-1, keepdims=True) if randomised else weights.argmax(-1)
    table = table if randomised else table.astype(action_dtype(mdp.num_actions))
    blocks = table[:1, :, :3], table[1:]
    offset = columns // 2 - np.array(mdp.lattice.levels[:-1], np.int32) // 2
    return TablePolicy(blocks[: mdp.horizon], offset, mdp.num_actions, mdp.lattice)


def episodes_of(mdp, count):
    policy = random_policy(mdp, 0, randomised=True)
    return rollouts(mdp, policy, jax.random.split(jax.random.key(0), count))


def counts_of(problem, played, pooled=False):
    task = Task.of(problem)
    return jax.lax.scan(lambda counts, one: (counts.add(task, one), None), Counts.empty(task, pooled=pooled), played)[0]


def slow_but(cases, *quick):
    """The cases of a parametrised test, all marked as slow but the `quick` ones."""
    assert set(quick) <= set(cases)
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=() if case in quick else pytest.mark.slow)
        for case in cases
    ]
