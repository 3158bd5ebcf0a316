"""Exploration by counts: a bonus for what has seldom been tried, and for every action that leads there.

The bonuses are values of their own, learned in a table by the optimistic Q-learning of Jin, Allen-Zhu, Bubeck and
Jordan (2018). News of an untried action thus reaches the first step within one episode, where the networks' moving
average would take hundreds of updates. The laws never hold a bonus, so the final policy needs no correction.
"""

import math
from typing import Self

import jax
import jax.numpy as jnp

from rsjax.agents.protocol import Task
from rsjax.core import Array, Index, Node, Scalar
from rsjax.mdp import Trajectory

_PLANES = 8


def cell_of(planes: Array | None, observation: Index) -> jax.Array:
    """The state itself, or else the number whose bits say on which side of each plane the observation lies."""
    if planes is None:
        return jnp.asarray(observation)
    point = jnp.append(jnp.asarray(observation, jnp.float32), jnp.float32(1))
    return (((planes * point).sum(1) > 0) << jnp.arange(len(planes), dtype=jnp.int32)).sum()


class Novelty(Node):
    """How often each (step, cell, action) has been tried, and the bonuses that lie ahead of it."""

    planes: jax.Array | None  # [planes, size of an observation + 1], the normals and offsets. None in an MDP.
    visits: jax.Array  # [H, cells, A].
    bonuses: jax.Array  # [H, cells, A], in reward units.

    @classmethod
    def empty(cls, task: Task, unit: Scalar, key: jax.Array) -> Self:
        """Before any visit, when an action is worth `unit` for each step that remains."""
        planes, exists = None, jnp.asarray(True)
        if task.tabular:
            cells, exists = task.num_states, jnp.asarray(task.allowed)
        else:  # Each plane passes through a random point of the box ±1.
            cells, size = 2**_PLANES, math.prod(task.observation_shape)
            normals, points = jax.random.uniform(key, (2, _PLANES, size), jnp.float32, -1, 1)
            planes = jnp.column_stack([normals, -(normals * points).sum(1)])
        visits = jnp.zeros((task.horizon, cells, task.num_actions), jnp.int32)
        remaining = jnp.arange(task.horizon, 0, -1, dtype=jnp.float32)[:, None, None]
        return cls(planes, visits, jnp.broadcast_to(unit * remaining * exists, visits.shape))

    def add(self, trajectory: Trajectory, unit: Scalar) -> Self:
        """The counts after one more episode, whose steps are revised from the last to the first.

        On its n-th visit, a bonus moves (H + 1) / (H + n) of the way to `unit` / √(n + 1) plus the best that follows.
        """
        horizon, _, actions = self.visits.shape
        steps, ended = jnp.arange(horizon), jnp.asarray(trajectory.terminated)
        cells = jax.vmap(cell_of, (None, 0))(self.planes, trajectory.observation[:-1])
        taken, live = (steps, cells, trajectory.action), ~jnp.append(False, ended[:-1])
        visits = self.visits.at[taken].add(live)
        count, rows = visits[taken].astype(jnp.float32), self.bonuses[steps, cells]
        rates = (live * (horizon + 1) / (horizon + count))[:, None] * jax.nn.one_hot(taken[2], actions, dtype=bool)

        def revise(following: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            row, rate, own, ended = step
            row += rate * (own + jnp.where(ended, 0, following) - row)
            return row.max(), row

        earned = jnp.asarray(unit) / jnp.sqrt(count + 1)
        rows = jax.lax.scan(revise, jnp.float32(0), (rows, rates, earned, ended), reverse=True)[1]
        return self.replace(visits=visits, bonuses=self.bonuses.at[steps, cells].set(rows))
