"""Trading an asset whose price follows an Ornstein-Uhlenbeck process, with no limit on the inventory."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from rsjax.core import Scalar, check_count, check_number, static
from rsjax.mdp import Environment

_LARGEST_TRADE, _LOT = 2.0, 0.2
_LOTS = round(_LARGEST_TRADE / _LOT)
_USUAL_INVENTORY = 5.0

State = tuple[jax.Array, jax.Array, jax.Array]  # The step, the price, and the inventory in lots.


class MeanReversion(Environment):
    """The environment that `mean_reversion` builds and describes."""

    persistence: Scalar
    spread: Scalar  # The standard deviation of the price's stationary law.
    cost: Scalar
    penalty: Scalar
    horizon: int = static()
    return_range: tuple[float, float] = static()
    resolution: float = static()

    num_actions = 2 * _LOTS + 1
    reward_range = (-math.inf, math.inf)

    @property
    def shock(self) -> Scalar:
        """The standard deviation of the next price, given this one."""
        return self.spread * (1 - self.persistence**2) ** 0.5

    def reset(self, key: jax.Array) -> tuple[jax.Array, State]:
        """No inventory, and the price at its long-run mean, 1."""
        state = jnp.int32(0), jnp.ones(()), jnp.int32(0)
        return self._observe(state), state

    def step(self, key: jax.Array, state: State, action: jax.Array) -> tuple[jax.Array, State, jax.Array, jax.Array]:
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

    def _cash(self, price: Any, trade: Any) -> Any:
        return -price * trade - self.cost * trade**2

    def _salvage(self, price: Any, inventory: Any) -> Any:
        return price * inventory - self.penalty * inventory**2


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
