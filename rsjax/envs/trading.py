"""Trading a mean-reverting asset: a problem with continuous states, and its discretisation for the exact planner."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Index, Scalar, check_count, check_memory, check_number, static
from rsjax.envs.grid import REACH, cells
from rsjax.mdp import MDP, Environment, Policy, from_outcomes

_BYTES_TO_BUILD_AN_OUTCOME = 200

State = tuple[jax.Array, jax.Array, jax.Array]  # The step, the price and the inventory.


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
        """The standard deviation of the price's stationary law."""
        return self.volatility / (1 - self.persistence**2) ** 0.5

    def reset(self, key: jax.Array) -> tuple[jax.Array, State]:
        """No inventory, and a price from the stationary law."""
        state = jnp.int32(0), jax.random.normal(key, dtype=jnp.float32) * self.spread, jnp.int32(0)
        return self._observe(state), state

    def step(self, key: jax.Array, state: State, action: jax.Array) -> tuple[jax.Array, State, jax.Array, jax.Array]:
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

    def _profit(self, step: Any, price: Any, moved: Any, inventory: Any, held: Any) -> Any:
        traded = abs(held - inventory) + (step == self.horizon - 1) * abs(held)
        return held * (moved - price) - self.cost * traded


class _NearestPrice(Policy):
    on_grid: Policy
    ticks_per_spread: Scalar
    edge: int = static()
    limit: int = static()

    def action_probs(self, step: Index, observation: Any, so_far: Scalar) -> jax.Array:
        point = jnp.clip(jnp.round(observation[0] * self.ticks_per_spread), -self.edge, self.edge) + self.edge
        state = point * (2 * self.limit + 1) + jnp.round(observation[1] * self.limit) + self.limit
        return self.on_grid.action_probs(step, state.astype(jnp.int32), so_far)


def trading(
    *, horizon: int = 10, persistence: float = 0.5, volatility: float = 1.0, cost: float = 0.1, limit: int = 2
) -> Trading:
    """Trade a mean-reverting asset with an inventory limit and costs. The price is continuous, so there is no table.

    The price, measured from its long-run mean, follows x′ = persistence·x + volatility·ε with standard normal ε, and
    starts from its stationary law. At each step the trader picks an inventory from −limit to limit lots and earns
    inventory·(x′ − x), less `cost` for each lot traded. The inventory starts at 0 and is sold off after the last step.
    The observation is (x over its stationary standard deviation, inventory / limit).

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
