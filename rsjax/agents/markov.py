"""A learner's value iteration for objectives that need no memory of the reward so far."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.base import Task
from rsjax.agents.outcomes import Outcomes
from rsjax.core.kernels import add_up, settle
from rsjax.core.node import Leaf, Node
from rsjax.core.numerics import first_maximum
from rsjax.core.steps import at_step, scan_stage, stages
from rsjax.mdp.policy import TablePolicy, action_dtype


class MarkovPlan(Node):
    """The greedy policy, V [S] at the first step, and Q [H, S, A], which XLA drops where it is not read."""

    policy: TablePolicy
    value: jax.Array
    q: jax.Array


def plan_markov(task: Task, backup: Callable[[Leaf, Any], Any], *, paired: bool = False) -> MarkovPlan:
    """Maximise backwards. `backup` maps (step, the next step's V [S]) to Q [S, A]. Ties go to the lowest action.

    If `paired`, it maps a pair of V to a pair of Q: the first decides, and the second follows the same policy.
    """

    def back_up(values: Any, step: Leaf) -> tuple[Any, Any]:
        q, other = backup(step, values) if paired else (backup(step, values), None)
        chex.assert_shape(q, (task.num_states, task.num_actions))
        q = settle(jnp.where(at_step(task.allowed, step), q, -jnp.inf))
        value, action = settle(first_maximum(q, axis=1, scale=task.lattice.step))
        values = (value, of_action(other, action)) if paired else value
        return values, (action[:, None].astype(action_dtype(task.num_actions)), q)

    last = jnp.zeros(task.num_states)
    value: Any = (last, last) if paired else last
    parts = []
    for stage in reversed(stages(task.horizon)):
        value, part = scan_stage(back_up, value, stage, reverse=True)
        parts.append(part)
    blocks, q = zip(*reversed(parts), strict=True)
    policy = TablePolicy(blocks, np.zeros(task.horizon, np.int32), task.num_actions)
    return MarkovPlan(policy, value[0] if paired else value, jnp.concatenate(q))


def of_action(q: Leaf, action: jax.Array) -> jax.Array:
    """The entries of Q [S, A, ...] at `action` [S, ...]."""
    return settle(add_up(jnp.where(action == index, q[:, index], 0) for index in range(q.shape[1])))


def reward_of(task: Task, step: Leaf, outcomes: Outcomes) -> jax.Array:
    """The reward of each column of `outcomes`."""
    return task.lattice.step * (jnp.asarray(np.asarray(task.lattice.low, float))[step] + outcomes.shift)


def highest_to_go(task: Task, step: Leaf) -> jax.Array:
    """The highest sum of the rewards from `step` on. `step` may be the horizon."""
    return _to_go(task, task.lattice.high)[step]


def lowest_to_go(task: Task, step: Leaf) -> jax.Array:
    """The lowest sum of the rewards from `step` on."""
    return _to_go(task, task.lattice.low)[step]


def _to_go(task: Task, units: tuple[int, ...]) -> jax.Array:
    return jnp.asarray(task.lattice.step * np.cumsum([0.0, *units[::-1]])[::-1])
