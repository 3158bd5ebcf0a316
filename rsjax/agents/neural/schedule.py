"""When the played policy changes. On an MDP each change is scored exactly, which runs a network on the whole table."""

import math

import jax
import jax.numpy as jnp

from rsjax.agents.protocol import Task
from rsjax.core import Index

_COST_OF_SCORING = 4  # Of one (step, state, reward so far, action), in passes of a network over a row of a batch.


def affordable_period(task: Task, markov: bool, transitions: float) -> int:
    """The episodes whose training takes about as long as one exact score, if each fits so many `transitions`."""
    if not task.tabular:
        return 1
    levels = task.horizon if markov else sum(task.lattice.levels[:-1])
    scoring = _COST_OF_SCORING * levels * task.num_states * task.num_actions
    # A transition takes a pass for each next action, one for its own, and two for the gradient.
    return math.ceil(scoring / (transitions * (task.num_actions + 3)))


def is_due(episodes: Index, period: int, first_round: int) -> jax.Array:
    """Whether the policy changes after so many episodes: at multiples of `period`, and by doubling before the first."""
    early = [first_round << doublings for doublings in range(period.bit_length()) if first_round << doublings < period]
    return (episodes % period == 0) | (jnp.array(early, jnp.int32) == episodes).any()
