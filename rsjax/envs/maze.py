"""A maze whose short way is sometimes guarded."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from rsjax.core import Scalar, check_count, check_number, static
from rsjax.envs.grid import GridEnvironment, GridSize, State, Transition, Utility, cells

_WALLS = np.ones((8, 8), bool)  # By x, then y.
_WALLS[1:-1, 1:-1] = False
_WALLS[3:6, 5] = _WALLS[5, 2:6] = True
_MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)], np.float32)
_GOAL, _GUARDED, _START = (6, 2), (5, 1), (0.6, 3.6)
_PRIZE, _CHARGED_STEPS = 16.0, 32


class GuardedMaze(GridEnvironment):
    """The environment that `guarded_maze` builds and describes."""

    noise: Scalar
    guard_probability: Scalar
    guard_cost: Scalar
    horizon: int = static()
    resolution: float = static(default=1.0)

    num_actions = 4
    reward_range = (-math.inf, _PRIZE)
    return_range = (-2 * _PRIZE, _PRIZE)
    _spacings = (1 / 3, 1 / 5)

    def reset(self, key: jax.Array) -> tuple[jax.Array, State]:
        """A position drawn uniformly from the square [0.6, 3.6]²."""
        state = jnp.int32(0), jax.random.uniform(key, (2,), jnp.float32, *_START), jnp.asarray(False)
        return self._observe(state), state

    def step(self, key: jax.Array, state: State, action: jax.Array) -> Transition:
        """Move left, right, down or up, unless a wall is in the way."""
        step, position, entered = state
        draws = jax.random.uniform(key, (4,), jnp.float32, minval=2.0**-24)
        aim = position + jnp.asarray(_MOVES)[action] + self.noise * jax.scipy.special.ndtri(draws[:2])
        middle = (position + aim) / 2
        position = jnp.where(_is_wall(aim) | _is_wall(middle), position, aim)
        inside, arrived = _is_in(position, _GUARDED) | _is_in(middle, _GUARDED), _is_in(position, _GOAL)
        caught = inside & ~entered & (draws[2] < self.guard_probability)
        charge = caught * self.guard_cost * jnp.log(draws[3])
        reward = jnp.where(arrived, _PRIZE, -1.0 * (step < _CHARGED_STEPS)) + charge
        state = step + 1, position, entered | inside
        return self._observe(state), state, reward, arrived

    def _observe(self, state: State) -> jax.Array:
        _, position, entered = state
        return jnp.append((position - 3.5) / 3, 2.0 * entered - 1)

    def _size(self, spacing: float) -> GridSize:
        points = (len(_WALLS) * _points_in_a_cell(spacing)) ** 2
        near = min(points, (1 + 9 * float(self.noise) / spacing) ** 2)
        memory = points * (30 * points + 100 * near)
        return GridSize((-_PRIZE, _CHARGED_STEPS, 1.0), memory, 6e-8 * self.horizon * points * near)

    def _best(self, utility: Utility, spacing: float) -> np.ndarray:
        """Values are [free points, positions], before the guarded cell has been entered and after."""
        split = _points_in_a_cell(spacing)
        edges = np.arange(len(_WALLS) * split + 1) / split - 0.5
        centres = edges[:-1] + 0.5 / split
        free, goal = _at_points(~_WALLS, centres), _at_points(_only(_GOAL), centres)
        parts = [_moves(centres, move, float(self.noise)) for move in _MOVES]
        clear, guarded = (scipy.sparse.vstack(part, "csr") for part in zip(*parts, strict=True))
        every = clear + guarded
        values, step = np.tile(utility.of(0), (2, free.sum(), 1)), self.horizon - 1
        while step >= 0:
            charged = step < _CHARGED_STEPS
            before, after = utility.extended(values, 1)[..., :-2] if charged else values.copy()
            before[goal[free]] = after[goal[free]] = utility.of(_PRIZE)
            by_action = np.stack([clear @ before + guarded @ self._before_guard(after, utility), every @ after])
            best = by_action.reshape(2, len(_MOVES), *after.shape).max(1)
            if not charged and abs(best - values).max() < 1e-4:  # The steps that are free of charge are all alike.
                step = _CHARGED_STEPS
            values, step = best, step - 1
        start = np.diff(np.clip(edges, *_START)) / np.ptp(_START)
        return np.outer(start, start)[free] @ values[0]

    def _before_guard(self, values: np.ndarray, utility: Utility) -> np.ndarray:
        """Expected utilities before the guard's cost is drawn, from those after it, which are linear in between."""
        # The cost takes away each rise in value with the probability that it is large enough to reach it.
        mean = float(self.guard_cost)
        decay = math.exp(-utility.step / mean) if mean else 0.0
        losses = [np.full(len(values), mean, values.dtype)]
        for slope in np.diff(values).T / utility.step:
            losses.append(decay * losses[-1] + mean * (1 - decay) * slope)
        return values - self.guard_probability * np.stack(losses, -1)


def _points_in_a_cell(spacing: float) -> int:
    return math.ceil(1 / spacing - 1e-9)


def _only(cell: tuple[int, int]) -> np.ndarray:
    return np.outer(*np.eye(len(_WALLS), dtype=bool)[list(cell)])


def _at_points(by_cell: np.ndarray, centres: np.ndarray) -> np.ndarray:
    cell = np.round(centres).astype(int)
    return by_cell[np.ix_(cell, cell)]


def _moves(centres: np.ndarray, move: np.ndarray, noise: float) -> "list[scipy.sparse.csr_array]":
    """The chances that a move leads from one free point to another: clear of the guarded cell, and through it."""
    tick, noise = centres[1] - centres[0], max(noise, 1e-9)
    free, guarded = _at_points(~_WALLS, centres), _at_points(_only(_GUARDED), centres)
    halves = (centres[:, None] + [-tick / 4, tick / 4]).ravel()  # An aim's half of a tick decides its midpoint's cell.
    passed = np.eye(len(_WALLS))[np.round((centres[:, None] + halves) / 2).astype(int)]
    chances = (cells((halves - centres[:, None] - shift) / noise, tick / 2 / noise) for shift in move)
    x, y = ((axis[..., None] * passed).reshape(len(centres), len(centres), 2, -1).sum(2) for axis in chances)

    def aims(midpoints: np.ndarray) -> np.ndarray:
        return np.einsum("ika,ab,jlb->ijkl", x, midpoints, y, optimize=True)[free]

    through, beside = aims(_only(_GUARDED)), aims(~_WALLS & ~_only(_GUARDED))
    parts, touched = [(beside * ~guarded)[:, free], (through + beside * guarded)[:, free]], through[:, ~free].sum(1)
    for part in parts:
        part[part < 1e-6] = 0
    parts[1] += np.diag(touched)  # A move that is refused stays where it is.
    parts[0] += np.diag(1 - parts[0].sum(1) - parts[1].sum(1))
    return [scipy.sparse.csr_array(np.where(part > 1e-12, part, 0).astype(np.float32)) for part in parts]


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
    actions moves by one cell, plus normal noise on each axis, unless the move's end or its midpoint is in a wall. The
    step that reaches the goal at (6, 2) pays 16 and ends the episode, and each other of the first 32 costs 1. The short
    way passes the cell (5, 1). With `guard_probability`, the first move that ends there or has its midpoint there costs
    an exponential amount with mean `guard_cost`.
    The observation is x and y, each scaled to ±1 between the outer walls, and ±1 for whether (5, 1) has been entered.
    """
    check_count("horizon", horizon)
    check_number("noise", noise, at_least=0)
    check_number("guard_probability", guard_probability, at_least=0, at_most=1)
    check_number("guard_cost", guard_cost, at_least=0)
    return GuardedMaze(float(noise), float(guard_probability), float(guard_cost), horizon)
