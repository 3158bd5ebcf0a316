"""A maze whose short way is sometimes guarded."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Scalar, check_count, check_number, static
from rsjax.mdp import Environment

_WALLS = np.ones((8, 8), bool)  # By x, then y.
_WALLS[1:-1, 1:-1] = False
_WALLS[3:6, 5] = _WALLS[5, 2:6] = True
_MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)], np.float32)
_GOAL, _GUARDED, _START = (6, 2), (5, 1), (0.6, 3.6)
_PRIZE, _CHARGED_STEPS = 16.0, 32

State = tuple[jax.Array, jax.Array, jax.Array]  # The step, the position, and whether the guarded cell has been entered.


class GuardedMaze(Environment):
    """The environment that `guarded_maze` builds and describes."""

    noise: Scalar
    guard_probability: Scalar
    guard_cost: Scalar
    horizon: int = static()

    num_actions = 4
    reward_range = (-math.inf, _PRIZE)
    return_range = (-2 * _PRIZE, _PRIZE)
    resolution = 1.0

    def reset(self, key: jax.Array) -> tuple[jax.Array, State]:
        """A position drawn uniformly from the square [0.6, 3.6]²."""
        state = jnp.int32(0), jax.random.uniform(key, (2,), jnp.float32, *_START), jnp.asarray(False)
        return self._observe(state), state

    def step(self, key: jax.Array, state: State, action: jax.Array) -> tuple[jax.Array, State, jax.Array, jax.Array]:
        """Move left, right, down or up, unless a wall is in the way."""
        step, position, entered = state
        draws = jax.random.uniform(key, (4,), jnp.float32, minval=2.0**-24)
        aim = position + jnp.asarray(_MOVES)[action] + self.noise * jax.scipy.special.ndtri(draws[:2])
        position = jnp.where(_is_wall(aim) | _is_wall((position + aim) / 2), position, aim)
        inside, arrived = _is_in(position, _GUARDED), _is_in(position, _GOAL)
        caught = inside & ~entered & (draws[2] < self.guard_probability)
        reward = _PRIZE * arrived - (step < _CHARGED_STEPS) + caught * self.guard_cost * jnp.log(draws[3])
        state = step + 1, position, entered | inside
        return self._observe(state), state, reward, arrived

    def _observe(self, state: State) -> jax.Array:
        _, position, entered = state
        return jnp.append((position - 3.5) / 3, 2.0 * entered - 1)


def _is_wall(position: jax.Array) -> jax.Array:
    x, y = jnp.clip(jnp.round(position).astype(jnp.int32), 0, len(_WALLS) - 1)
    return jnp.asarray(_WALLS)[x, y]


def _is_in(position: jax.Array, cell: tuple[int, int]) -> jax.Array:
    return (jnp.round(position) == jnp.array(cell)).all()


def guarded_maze(
    *, horizon: int = 161, noise: float = 0.2, guard_probability: float = 0.2, guard_cost: float = 32.0
) -> GuardedMaze:
    """The guarded maze of Greenberg, Chow, Ghavamzadeh and Mannor (2022). Positions are continuous.

    The maze has 8 × 8 cells, with walls around it, at x = 3 to 5 on y = 5, and at y = 2 to 5 on x = 5. Each of the four
    actions moves by one cell, plus normal noise on each axis, unless the move's end or its midpoint is in a wall. Each
    of the first 32 steps costs 1, and the goal at (6, 2) pays 16 and ends the episode. The short way to it passes the
    cell (5, 1). With `guard_probability`, the first visit there costs an exponential amount with mean `guard_cost`.
    The observation is x and y, each scaled to ±1 between the outer walls, and ±1 for whether (5, 1) has been entered.
    """
    check_count("horizon", horizon)
    check_number("noise", noise, at_least=0)
    check_number("guard_probability", guard_probability, at_least=0, at_most=1)
    check_number("guard_cost", guard_cost, at_least=0)
    return GuardedMaze(float(noise), float(guard_probability), float(guard_cost), horizon)
