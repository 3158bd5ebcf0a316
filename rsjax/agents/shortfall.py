"""A learner's CVaR recursion: the least expected shortfall E[(b − Z)⁺] for every threshold b at once.

Shortfalls are in units of the lattice's step. Column u stands for the reward so far less the threshold: it is the
level plus the number of lattice points by which b lies below the highest return. An estimated shortfall has no known
shape outside the reachable window, so every column is computed.
"""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp

from rsjax.agents.base import Task
from rsjax.agents.markov import of_action
from rsjax.core.kernels import matmul, resize, settle
from rsjax.core.node import Leaf, Node
from rsjax.core.numerics import first_maximum, first_minimum
from rsjax.core.steps import at_step, scan_stage, stages
from rsjax.mdp.policy import TablePolicy, action_dtype

Backup = Callable[[Leaf, Any, int], Any]
"""From (step, the next step's values [S, columns], width) to this step's Q [S, A, width]."""


class ShortfallPlan(Node):
    """The outcome of the recursion.

    Attributes:
        policy: The greedy policy, holding the best threshold.
        value: The estimate of its CVaR, in reward units.
        q: Q for each stage, [steps, S, A, columns], in units of the lattice's step. XLA drops it where it is not read.
    """

    policy: TablePolicy
    value: jax.Array
    q: tuple[jax.Array, ...]


def plan_shortfall(task: Task, tau: Leaf, backup: Backup, *, paired: bool = False) -> ShortfallPlan:
    """Run the recursion of Algorithm 10 with `backup` as the estimate of Q.

    The policy is the argmin of the unclipped Q, and V is then clipped at 0. Ties go to the lowest action and the
    largest threshold. If `paired`, `backup` maps a pair of V to a pair of Q: the first decides, and the second follows
    the same policy.
    """
    lattice, size = task.lattice, task.lattice.size

    def cross(stage: range, values: Any) -> tuple[Any, Any]:
        width = size + lattice.levels[stage[0] if len(stage) == 1 else stage.stop] - 1

        def back_up(values: Any, step: Leaf) -> tuple[Any, Any]:
            q, other = backup(step, values, width) if paired else (backup(step, values, width), None)
            chex.assert_shape(q, (task.num_states, task.num_actions, width))
            q = settle(jnp.where(at_step(task.allowed, step)[..., None], q, jnp.inf))
            least, action = first_minimum(q, axis=1)
            value, action = settle((jnp.maximum(least, 0), action.astype(action_dtype(task.num_actions))))
            return (value, of_action(other, action)) if paired else value, (action, q)

        if len(stage) > 1:
            values = jax.tree.map(lambda value: resize(value, width), values)
        return scan_stage(back_up, values, stage, reverse=True)

    last = jnp.broadcast_to(worst_shortfall(task, 2 * size - 1), (task.num_states, 2 * size - 1))
    value: Any = (last, last) if paired else last
    parts = []
    for stage in reversed(stages(task.horizon)):
        value, part = cross(stage, value)
        parts.append(part)
    blocks, q = zip(*reversed(parts), strict=True)
    shortfall = matmul(task.start[None], (value[0] if paired else value)[:, :size])[0]
    best, offset = settle(first_maximum(settle(-jnp.arange(size) - shortfall / tau)))
    policy = TablePolicy(blocks, jnp.full(task.horizon, offset), task.num_actions, lattice)
    return ShortfallPlan(policy, lattice.highest + lattice.step * best, q)


def worst_shortfall(task: Task, width: int) -> jax.Array:
    """The shortfall in each column if every remaining reward is the lowest: after the last step, the true one."""
    return jnp.maximum(task.lattice.size - 1.0 - jnp.arange(width), 0)
