"""A problem and an agent that compile in a moment, for tests of the driver."""

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import TablePolicy, agents
from rsjax.mdp import from_arrays


def bandit(p=0.7, **options):
    """Arm 0 pays 1 with probability 0.4, and arm 1 with probability `p`."""
    return from_arrays(np.ones((1, 2, 1)), [0, 1], reward_probs=[[[0.6, 0.4], [1 - p, p]]], horizon=1, **options)


class Greedy(agents.Agent):
    """Plays the arm with the best noisy mean."""

    noise: float = 1.0

    def init(self, context, key):
        return {"pulls": jnp.ones(2), "paid": jnp.zeros(2)}

    def plan(self, context, state, key):
        score = (state["paid"] + self.noise * jax.random.normal(key, (2,)) * state["pulls"] ** 0.6) / state["pulls"]
        return agents.Decision(TablePolicy.markov(score.argmax().reshape(1, 1), 2))

    def update(self, context, state, decision, trajectory, key):
        pulled = jnp.arange(2) == trajectory.action[0]
        return {"pulls": state["pulls"] + pulled, "paid": state["paid"] + pulled * trajectory.reward[0]}

    def audit(self, context, state, decision, truth):
        best = truth.value > truth.optimum - 1e-4
        return agents.Audit(latest={"paid": state["paid"].sum()}, summed={"best": best}, least={"always": best})
