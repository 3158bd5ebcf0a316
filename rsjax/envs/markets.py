"""Markets, whose prices are continuous: trading within a limit, trading without one, and exercising a put."""

import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Index, Scalar, check_count, check_memory, check_number, static
from rsjax.envs.grid import REACH, GridEnvironment, GridSize, State, Transition, Utility, cells, normal_moves
from rsjax.mdp import MDP, Environment, Policy, from_outcomes

Numbers: TypeAlias = Any  # JAX arrays in an episode, and NumPy arrays on a grid.

_BYTES_TO_BUILD_AN_OUTCOME = 200
_LARGEST_TRADE, _LOT, _USUAL_INVENTORY = 2.0, 0.2, 5.0  # Those of `mean_reversion`.
_LOTS = round(_LARGEST_TRADE / _LOT)


class Trading(Environment):
    """The environment that `trading` builds and describes."""

    persistence: Scalar
    volatility: Scalar
    cost: Scalar
    limit: int = static()
    horizon: int = static()
    return_range: tuple[float, float] = static()

    @property
    def num_actions(self) -> int:
        """Action a is to hold ``a - limit`` lots."""
        return 2 * self.limit + 1

    @property
    def spread(self) -> Scalar:
        """The standard deviation of the price's stationary distribution."""
        return self.volatility / (1 - self.persistence**2) ** 0.5

    def reset(self, key: jax.Array) -> tuple[jax.Array, State]:
        """No inventory, and a price from the stationary distribution."""
        state = jnp.int32(0), jax.random.normal(key, dtype=jnp.float32) * self.spread, jnp.int32(0)
        return self._observe(state), state

    def step(self, key: jax.Array, state: State, action: jax.Array) -> Transition:
        """Trade to the chosen inventory, and hold it while the price moves."""
        step, price, inventory = state
        held = action - self.limit
        moved = self.persistence * price + self.volatility * jax.random.normal(key, dtype=jnp.float32)
        state = step + 1, moved, held
        return self._observe(state), state, self._profit(step, price, moved, inventory, held), jnp.asarray(False)

    def discretise(self, spacing: float = 0.1) -> MDP:
        """The MDP in which each price is rounded to a multiple of `spacing` volatilities.

        Its states are ordered by price and then by inventory, with ids such as "-0.3,2". Its actions are the same.
        """
        tick, edge = self._grid(spacing)
        count, jump = self.num_actions, math.ceil(REACH / spacing)
        shape = (self.horizon, 2 * edge + 1, count, count, 2 * jump + 1)
        check_memory(f"spacing {spacing:g}", _BYTES_TO_BUILD_AN_OUTCOME * math.prod(shape), "Use a wider spacing.")
        step, point, inventory, action, move = np.indices(shape, sparse=True)
        prices = tick * np.arange(-edge, edge + 1)
        expected = float(self.persistence) * prices[point]
        reached = np.round(expected / tick).astype(int) + move - jump
        probability = cells((tick * reached - expected) / float(self.volatility), spacing)
        reached = np.clip(reached, -edge, edge) + edge
        reward = self._profit(step, prices[point], prices[reached], inventory - self.limit, action - self.limit)
        start = np.outer(cells(prices / float(self.spread), tick / float(self.spread)), np.eye(count)[self.limit])
        columns = step, point * count + inventory, action, reached * count + action, probability, reward
        step, *outcomes = (np.broadcast_to(column, shape).ravel() for column in columns)
        lots = range(-self.limit, self.limit + 1)
        states = [f"{price:.6g},{held}" for price in prices for held in lots]
        return from_outcomes(
            *outcomes, horizon=self.horizon, step=step, start=start.ravel(), states=states, actions=lots
        )

    def off_grid(self, policy: Policy, spacing: float = 0.1) -> Policy:
        """A policy for ``discretise(spacing)`` as one for this environment. It acts on the nearest price."""
        tick, edge = self._grid(spacing)
        return _NearestPrice(policy, float(self.spread) / tick, edge, self.limit)

    def _grid(self, spacing: float) -> tuple[float, int]:
        """The distance between the grid's prices, and how many lie above 0."""
        check_number("spacing", spacing, at_least=1e-9, at_most=1)
        tick = spacing * float(self.volatility)
        return tick, math.ceil(REACH * float(self.spread) / tick)

    def _observe(self, state: State) -> jax.Array:
        _, price, inventory = state
        return jnp.stack([price / self.spread, inventory / self.limit])

    def _profit(self, step: Index, price: Numbers, moved: Numbers, inventory: Numbers, held: Numbers) -> Numbers:
        traded = abs(held - inventory) + (step == self.horizon - 1) * abs(held)
        return held * (moved - price) - self.cost * traded


class _NearestPrice(Policy):
    on_grid: Policy
    ticks_per_spread: Scalar
    edge: int = static()
    limit: int = static()

    def action_probs(self, step: Index, observation: Numbers, so_far: Scalar) -> jax.Array:
        point = jnp.clip(jnp.round(observation[0] * self.ticks_per_spread), -self.edge, self.edge) + self.edge
        state = point * (2 * self.limit + 1) + jnp.round(observation[1] * self.limit) + self.limit
        return self.on_grid.action_probs(step, state.astype(jnp.int32), so_far)


def trading(
    *, horizon: int = 10, persistence: float = 0.5, volatility: float = 1.0, cost: float = 0.1, limit: int = 2
) -> Trading:
    """Trade a mean-reverting asset with an inventory limit and costs. The price is continuous, so there is no table.

    The price, measured from its long-run mean, follows x′ = persistence·x + volatility·ε with standard normal ε, and
    starts from its stationary distribution. At each step the trader picks an inventory from −limit to limit lots and
    earns inventory·(x′ − x), less `cost` for each lot traded. The inventory starts at 0 and is sold off after the last
    step. The observation is (x over its stationary standard deviation, inventory / limit).

    >>> trading(horizon=2, limit=1).discretise(0.5).num_states
    69
    """
    check_count("horizon", horizon)
    check_count("limit", limit)
    check_number("persistence", persistence, above=-1, below=1, hint="At 1 the price would not revert.")
    check_number("volatility", volatility, above=0)
    check_number("cost", cost, at_least=0)
    # The mean and the noise of the profit from always betting the limit on reversion, without costs.
    gain = horizon * limit * volatility * math.sqrt(2 / math.pi * (1 - persistence) / (1 + persistence))
    noise = limit * volatility * math.sqrt(horizon)
    bounds = (-2 * noise - 2 * cost * limit, gain + 2.5 * noise)
    return Trading(float(persistence), float(volatility), float(cost), limit, horizon, bounds)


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

    def step(self, key: jax.Array, state: State, action: jax.Array) -> Transition:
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


class MeanReversion(GridEnvironment):
    """The environment that `mean_reversion` builds and describes."""

    persistence: Scalar
    spread: Scalar  # The standard deviation of the price's stationary distribution.
    cost: Scalar
    penalty: Scalar
    horizon: int = static()
    return_range: tuple[float, float] = static()
    resolution: float = static()

    num_actions = 2 * _LOTS + 1
    reward_range = (-math.inf, math.inf)
    _spacings = (0.8, 0.4)

    @property
    def shock(self) -> Scalar:
        """The standard deviation of the next price, given this one."""
        return self.spread * (1 - self.persistence**2) ** 0.5

    def reset(self, key: jax.Array) -> tuple[jax.Array, State]:
        """No inventory, and the price at its long-run mean, 1."""
        state = jnp.int32(0), jnp.ones(()), jnp.int32(0)
        return self._observe(state), state

    def step(self, key: jax.Array, state: State, action: jax.Array) -> Transition:
        """Trade at this price, which then moves."""
        step, price, lots = state
        moved = 1 + self.persistence * (price - 1) + self.shock * jax.random.normal(key, dtype=jnp.float32)
        held, last = lots + action - _LOTS, step == self.horizon - 1
        reward = self._cash(price, _LOT * (action - _LOTS)) + last * self._salvage(moved, _LOT * held)
        state = step + 1, moved, held
        return self._observe(state), state, reward, jnp.asarray(False)

    def _observe(self, state: State) -> jax.Array:
        _, price, lots = state
        return jnp.stack([(price - 1) / (2 * self.spread), lots * (_LOT / _USUAL_INVENTORY)])

    def _cash(self, price: Numbers, trade: Numbers) -> Numbers:
        return -price * trade - self.cost * trade**2

    def _salvage(self, price: Numbers, inventory: Numbers) -> Numbers:
        return price * inventory - self.penalty * inventory**2

    def _grid(self, spacing: float) -> tuple[float, int]:
        """The distance between the grid's prices, and how many lie above 1."""
        tick, widest = spacing * self.shock, self.spread * (1 - self.persistence ** (2 * self.horizon)) ** 0.5
        return float(tick), math.ceil(REACH * widest / tick)

    def _size(self, spacing: float) -> GridSize:
        tick, edge = self._grid(spacing)
        reach, step = self.horizon * tick * edge / 2.5, tick / 3
        padding = 2 * (_LARGEST_TRADE * tick * edge + float(self.cost) * _LARGEST_TRADE**2) / step
        entries = (2 * edge + 1) * (2 * _LOTS * self.horizon + 1) * (2 * reach / step + padding)
        return GridSize((-reach, reach, step), 20 * entries, 1e-9 * self.horizon * self.num_actions * entries)

    def _best(self, utility: Utility, spacing: float) -> np.ndarray:
        """Values are [prices, inventories, positions]. A position counts the inventory at the long-run price, 1."""
        tick, edge = self._grid(spacing)
        gaps, columns = tick * np.arange(-edge, edge + 1), len(utility.positions)
        moves = normal_moves(gaps, float(self.persistence) * gaps, tick / spacing)
        whole, part = np.divmod(self._cash(gaps[:, None], _LOT * np.arange(-_LOTS, _LOTS + 1)) / utility.step, 1)
        padding = int(abs(whole).max()) + 1
        inventories = _LOT * np.arange(-_LOTS * self.horizon, _LOTS * self.horizon + 1)
        values = utility.of(self._salvage(gaps[:, None], inventories))
        for step in reversed(range(self.horizon)):
            expected, count = np.tensordot(moves, values, 1), 2 * _LOTS * step + 1
            values = np.full((len(gaps), count, columns), -np.inf, np.float32)
            for point, best in enumerate(values):
                after = utility.extended(expected[point], padding)
                slope = np.diff(after)
                for action, first in enumerate(padding + whole[point].astype(int)):
                    window = np.s_[action : action + count, first : first + columns]
                    np.maximum(best, after[window] + float(part[point, action]) * slope[window], out=best)
        return values[edge, 0]


def mean_reversion(
    *,
    horizon: int = 10,
    reversion: float = 2.0,
    volatility: float = 1.0,
    interval: float = 0.1,
    cost: float = 0.005,
    penalty: float = 0.5,
) -> MeanReversion:
    """Trade an asset whose price reverts to 1, after Moghimi and Ku (2025). There is no table.

    The price p starts at 1 and follows dp = reversion·(1 − p) dt + volatility·dW, seen once in each `interval` of time.
    Action a buys u = (a − 10) / 5 units, from −2 to 2, and pays −p·u − cost·u². The last step adds p′·q − penalty·q²,
    where q is the inventory and p′ the next price. The observation is p − 1 over twice its stationary standard
    deviation, and q / 5.
    """
    check_count("horizon", horizon)
    for name, value in {"reversion": reversion, "volatility": volatility, "interval": interval}.items():
        check_number(name, value, above=0)
    check_number("cost", cost, at_least=0)
    check_number("penalty", penalty, at_least=0)
    spread = volatility / math.sqrt(2 * reversion)
    # What is still to come includes the sale of the inventory, as well as the profit of the later trades.
    reach = _USUAL_INVENTORY + horizon * spread
    dynamics = math.exp(-reversion * interval), spread, float(cost), float(penalty)
    return MeanReversion(*dynamics, horizon, (-reach, reach), reach / 100)
