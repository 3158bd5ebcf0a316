"""Trading an asset whose price follows an Ornstein-Uhlenbeck process, with no limit on the inventory."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Scalar, check_count, check_number, static
from rsjax.envs.grid import REACH, GridEnvironment, GridSize, Utility, normal_moves

_LARGEST_TRADE, _LOT = 2.0, 0.2
_LOTS = round(_LARGEST_TRADE / _LOT)
_USUAL_INVENTORY = 5.0

State = tuple[jax.Array, jax.Array, jax.Array]  # The step, the price, and the inventory in lots.


class MeanReversion(GridEnvironment):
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
    _spacings = (0.8, 0.4)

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
