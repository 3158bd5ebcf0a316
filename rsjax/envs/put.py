"""When to exercise an American put."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Scalar, check_count, check_number, static
from rsjax.envs.grid import REACH, GridEnvironment, GridSize, Utility, normal_moves

State = tuple[jax.Array, jax.Array]  # The step and the logarithm of the price.


class AmericanPut(GridEnvironment):
    """The environment that `american_put` builds and describes."""

    drift: Scalar
    volatility: Scalar
    interval: Scalar
    horizon: int = static()
    resolution: float = static(default=0.01)

    num_actions = 2
    reward_range = return_range = (0.0, 1.0)
    _spacings = (0.1, 0.05)

    @property
    def spread(self) -> Scalar:
        """The standard deviation of the logarithm of the price after `horizon` steps."""
        return self.volatility * (self.horizon * self.interval) ** 0.5

    @property
    def _trend(self) -> Scalar:
        return (self.drift - self.volatility**2 / 2) * self.interval

    def reset(self, key: jax.Array) -> tuple[jax.Array, State]:
        """The price starts at the strike, 1."""
        return jnp.zeros(1), (jnp.int32(0), jnp.zeros(()))

    def step(self, key: jax.Array, state: State, action: jax.Array) -> tuple[jax.Array, State, jax.Array, jax.Array]:
        """Exercise the option, or hold it while the price moves."""
        step, log_price = state
        exercised = (action == 1) | (step == self.horizon - 1)
        noise = self.volatility * self.interval**0.5 * jax.random.normal(key, dtype=jnp.float32)
        moved = log_price + self._trend + noise
        payoff = jnp.where(exercised, jnp.maximum(-jnp.expm1(log_price), 0), 0)
        return moved[None] / self.spread, (step + 1, moved), payoff, exercised

    def _grid(self, spacing: float) -> tuple[float, int]:
        """The distance between the grid's logarithms of the price, and how many lie above 0."""
        tick = spacing * float(self.spread) / math.sqrt(self.horizon)
        return tick, math.ceil((REACH * float(self.spread) + self.horizon * abs(float(self._trend))) / tick)

    def _size(self, spacing: float) -> GridSize:
        tick, edge = self._grid(spacing)
        step = min(tick, 0.01) / 10
        highest = -math.expm1(-tick * edge)
        prices, columns = 2 * edge + 1, highest / step
        memory = prices * (40 * prices + 16 * columns)
        return GridSize((-highest, 0, step), memory, 1e-10 * self.horizon * prices**2 * columns)

    def _best(self, utility: Utility, spacing: float) -> np.ndarray:
        tick, edge = self._grid(spacing)
        points = tick * np.arange(-edge, edge + 1)
        moves = normal_moves(points, points + self._trend, tick / spacing)
        values = exercised = utility.of(-np.expm1(np.minimum(points, 0)))
        for _ in range(self.horizon - 1):
            values = np.maximum(exercised, moves @ values)
        return values[edge]


def american_put(
    *, horizon: int = 10, drift: float = -0.3, volatility: float = 0.3, interval: float = 0.1
) -> AmericanPut:
    """Choose when to exercise a put whose strike is 1, after Moghimi and Ku (2025). There is no table.

    The price starts at 1 and follows a geometric Brownian motion, seen once in each `interval` of time. Action 0 holds
    the option. Action 1 exercises it, which pays (1 − price)⁺ and ends the episode. At the last step both exercise it.
    The observation is the logarithm of the price, over its standard deviation after `horizon` steps.
    """
    check_count("horizon", horizon)
    check_number("drift", drift, above=-math.inf)
    check_number("volatility", volatility, above=0)
    check_number("interval", interval, above=0)
    return AmericanPut(float(drift), float(volatility), float(interval), horizon)
