"""A bounded buffer of transitions, of which each member of the ensemble sees its own random half."""

from typing import Self

import jax
import jax.numpy as jnp

from rsjax.agents.neural.network import BEFORE_START
from rsjax.core import Array, Node
from rsjax.core.numerics import random_words
from rsjax.mdp import Trajectory

TRIES = 4  # Draws for each place in a batch. One place in 16 finds nothing that its member sees.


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
    """The latest transitions, in a ring."""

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
