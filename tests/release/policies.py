"""The policies that release 0.2.0 (commit fbd2ff6) saved in `tests/fixtures/fbd2ff6/policies`, one of each kind.

`answers.json` holds the questions that were put to each file, with the release's answers.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import rsjax
from rsjax import io
from tests.release.second_sweeps import put


def pump(wear=1.0, horizon=8, **options):
    """The manual's pump, whose best policy under CVaR depends on the cost so far. A worn one costs `wear` to run."""
    rows = [
        ("new", "run", "new", 0.7, 0),
        ("new", "run", "worn", 0.3, 0),
        ("worn", "run", "worn", 0.9, wear),
        ("worn", "run", "new", 0.1, 40),
        ("worn", "replace", "new", 1.0, 18),
    ]
    frame = pd.DataFrame(rows, columns=["state", "action", "next_state", "probability", "cost"])
    return rsjax.load(frame, horizon=horizon, start="new", **options)


PROBLEMS = {
    "markov": lambda: pump(3.0),
    "lattice": pump,
    "rounded-lattice": lambda: pump(math.pi / 3, discount=0.9, resolution=0.25),
    "randomised": pump,
    "budget": lambda: pump(math.pi / 3, discount=0.9),
    "endless-budget": lambda: pump(math.pi / 3, math.inf, discount=0.9),
    "endless": lambda: pump(4.0, math.inf, discount=0.9),
    "linear": put,
    "neural": put,
    "uniform": put,
}


def probabilities(policy, probes):
    """The action probabilities at each (step, observation, reward so far)."""
    columns = (jnp.asarray(column) for column in zip(*probes, strict=True))
    return np.asarray(jax.jit(jax.vmap(policy.action_probs))(*columns))


def actions(path, episodes):
    """What an actor that has only the file does in each episode, which is a list of (observation, reward)."""
    actor, taken = io.Actor(path, seed=0), []
    for episode in episodes:
        actor.reset()
        for observation, reward in episode:
            taken.append(actor.act(observation))
            actor.observe(reward)
    return taken


def mean(problem, policy):
    """The policy's mean return, or None if the problem has no table."""
    return float(rsjax.bellman.score(problem, policy, "mean").value) if isinstance(problem, rsjax.MDP) else None
