"""The atoms on which the networks put the reward-to-go, and the shift of a law along them."""

import itertools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents.protocol import Task

REFINEMENT = 4  # Thresholds and utilities lie on a grid this many times finer than the atoms.


class Support(NamedTuple):
    """The atoms ``spacing * (first + i)`` for i below `size`. One of them is 0, the reward-to-go at the end."""

    spacing: float
    first: int
    size: int

    @classmethod
    def covering(cls, low: float, high: float, size: int) -> Self:
        """`size` atoms that cover `low`, `high` and 0.

        >>> Support.covering(-1.5, 4.5, 5).atoms
        array([-2.,  0.,  2.,  4.,  6.], dtype=float32)
        """
        low, high = min(low, 0.0), max(high, 0.0)
        spacing = (high - low) / (size - (2 if low < 0 < high else 1))
        return cls(spacing, max(math.floor(low / spacing), 1 - size), size)

    @classmethod
    def of(cls, task: Task, size: int) -> Self:
        """At most `size` atoms for the reward-to-go of every step: the lattice's own points, if they are that few."""
        if not task.tabular:
            return cls.covering(*task.return_range, size)
        lattice = task.lattice
        low = min(itertools.accumulate(reversed(lattice.low), initial=0))
        high = max(itertools.accumulate(reversed(lattice.high), initial=0))
        if high - low < size:
            return cls(lattice.step, low, max(high - low + 1, 2))
        return cls.covering(lattice.step * low, lattice.step * high, size)

    @property
    def atoms(self) -> np.ndarray:
        """[N], ascending."""
        return (self.spacing * (self.first + np.arange(self.size))).astype(np.float32)

    @property
    def width(self) -> float:
        """The distance from the first atom to the last."""
        return self.spacing * (self.size - 1)

    @property
    def thresholds(self) -> np.ndarray:
        """The candidates for the threshold b."""
        places = self.first + np.arange(REFINEMENT * (self.size - 1) + 1) / REFINEMENT
        return (self.spacing * places).astype(np.float32)

    @property
    def surpluses(self) -> np.ndarray:
        """The values of (return − b) at which a utility is tabulated."""
        reach = REFINEMENT * (self.size - 1)
        return (self.spacing / REFINEMENT * np.arange(-reach, reach + 1)).astype(np.float32)

    def shift(self, cdf: jax.Array, reward: jax.Array) -> jax.Array:
        """The CDF of reward + Z on these atoms, from that of Z.

        Mass that lands between two atoms is split so as to keep its mean. Mass beyond an end stays on the end.
        """
        places = jnp.clip(reward / self.spacing, -self.size, self.size)
        whole = jnp.floor(places)
        padded = jnp.pad(cdf, self.size + 1, constant_values=(0, 1))
        window = jax.lax.dynamic_slice_in_dim(padded, self.size - whole.astype(jnp.int32), self.size)
        return jnp.append(window[1:] + (places - whole) * (window[:-1] - window[1:]), jnp.ones(1, cdf.dtype))
