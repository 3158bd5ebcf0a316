"""What the neural agent keeps of its episodes: a buffer of transitions, and the counts by which it explores."""

import math
from typing import Self

import jax
import jax.numpy as jnp

from rsjax.agents.neural.network import BEFORE_START
from rsjax.agents.protocol import Task
from rsjax.core import Array, Index, Node, Scalar
from rsjax.core.numerics import random_words
from rsjax.mdp import Trajectory

TRIES = 4  # Draws for each row of a batch. One row in 16 finds nothing that its member sees.
_PLANES = 8


class Transition(Node):
    """One step, or a stack of them. `last` says that nothing follows: the episode terminated or met the horizon."""

    step: jax.Array
    observation: jax.Array
    so_far: jax.Array
    action: jax.Array
    reward: jax.Array
    next_observation: jax.Array
    last: jax.Array


class Replay(Node):
    """The latest transitions, in a ring. Each member of the ensemble sees its own random half."""

    transitions: Transition  # [capacity, ...].
    seen_by: jax.Array  # [capacity, members], the bootstrap masks.
    cursor: jax.Array  # Where the next transition goes.
    size: jax.Array  # How many are held.

    @classmethod
    def empty(cls, capacity: int, members: int, observation: jax.Array) -> Self:
        """A buffer for observations of this shape and type."""
        whole, real = jnp.int32(0), jnp.float32(0)
        one = Transition(whole, observation, real, whole, real, observation, jnp.asarray(False))
        ring = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), one)
        return cls(ring, jnp.zeros((capacity, members), bool), whole, whole)

    def add(self, trajectory: Trajectory, key: jax.Array) -> Self:
        """The buffer with one more episode: the draw of its start state, and its steps up to termination."""
        (capacity, members), horizon = self.seen_by.shape, len(trajectory.action)

        def after_blank(values: Array) -> jax.Array:
            return jnp.concatenate([jnp.zeros_like(values[:1]), values])

        step = jnp.arange(BEFORE_START, horizon, dtype=jnp.int32)
        last = after_blank(trajectory.terminated) | (step == horizon - 1)
        taken = trajectory.observation[:-1], trajectory.so_far[:-1], trajectory.action, trajectory.reward
        observation, so_far, action, reward = map(after_blank, taken)
        new = Transition(step, observation, so_far, action, reward, jnp.asarray(trajectory.observation), last)
        order, count = step - BEFORE_START, last.argmax().astype(jnp.int32) + 1
        slots = jnp.where(order < count, (self.cursor + order) % capacity, capacity)
        masks = random_words(key, (horizon + 1, members)) % 2 == 0
        transitions, seen_by = jax.tree.map(
            lambda ring, rows: ring.at[slots].set(rows.astype(ring.dtype), mode="drop"),
            (self.transitions, self.seen_by),
            (new, masks),
        )
        cursor, size = (self.cursor + count) % capacity, jnp.minimum(self.size + count, capacity)
        return type(self)(transitions, seen_by, cursor, size)

    def sample(self, draws: jax.Array, member: jax.Array) -> tuple[Transition, jax.Array]:
        """A transition for each row of [batch, TRIES] random words, and whether `member` sees it, as it mostly does."""
        tries = (draws % self.size.astype(jnp.uint32)).astype(jnp.int32)
        seen = self.seen_by[tries, member]
        slots = jnp.take_along_axis(tries, seen.argmax(1, keepdims=True), 1)[:, 0]
        return jax.tree.map(lambda ring: ring[slots], self.transitions), seen.any(1)


def cell_of(planes: Array | None, observation: Index) -> jax.Array:
    """The state itself, or else the number whose bits say on which side of each plane the observation lies."""
    if planes is None:
        return jnp.asarray(observation)
    point = jnp.append(jnp.asarray(observation, jnp.float32), jnp.float32(1))
    return (((planes * point).sum(1) > 0) << jnp.arange(len(planes), dtype=jnp.int32)).sum()


class Novelty(Node):
    """How often each (step, cell, action) has been tried, and the bonuses that lie ahead of it.

    The bonuses are values of their own, learned in a table by the optimistic Q-learning of Jin, Allen-Zhu, Bubeck and
    Jordan (2018). News of an untried action thus reaches the first step within one episode, where the networks' moving
    average would take hundreds of updates. The networks never learn a bonus, so the final policy needs no correction.
    """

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
