"""One member of the ensemble: the distribution of the reward-to-go from (step, observation, surplus, action).

The surplus is the reward so far less the threshold b. A greedy policy depends on those two only through their
difference, so one network serves every threshold. Networks compute in float32 whatever the run's precision.

A network's weights are one vector. Drawing, updating and averaging them is then one operation each, which halves
the time to compile. Policy files hold these vectors, so their order is part of that format.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, traverse_util  # flax.nnx imports private names of JAX, and breaks with its newest release.

from rsjax.agents.protocol import Task
from rsjax.core import Array, Index, Scalar

REFINEMENT = 4  # Thresholds and utilities lie on a grid this many times finer than the atoms.
Role = Literal["fitted", "prior"]
BEFORE_START = -1
"""The step at which the start state is yet to be drawn. It has a blank observation and action 0, and pays nothing."""
_PRIOR_WIDTH = 16
_SURPLUS_UNITS = 16  # In the width of the support. Policies change fastest where the surplus is near 0.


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
        positions = self.first + np.arange(REFINEMENT * (self.size - 1) + 1) / REFINEMENT
        return (self.spacing * positions).astype(np.float32)

    @property
    def surpluses(self) -> np.ndarray:
        """The values of (return − b) at which a utility is tabulated."""
        reach = REFINEMENT * (self.size - 1)
        return (self.spacing / REFINEMENT * np.arange(-reach, reach + 1)).astype(np.float32)

    def shift(self, cdf: jax.Array, reward: jax.Array) -> jax.Array:
        """The CDF of reward + Z on these atoms, from that of Z.

        Mass that lands between two atoms is split so as to keep its mean. Mass beyond an end stays on the end.
        """
        positions = jnp.clip(reward / self.spacing, -self.size, self.size)
        whole = jnp.floor(positions)
        padded = jnp.pad(cdf, self.size + 1, constant_values=(0, 1))
        window = jax.lax.dynamic_slice_in_dim(padded, self.size - whole.astype(jnp.int32), self.size)
        return jnp.append(window[1:] + (positions - whole) * (window[:-1] - window[1:]), jnp.ones(1, cdf.dtype))


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The sizes of a member. `num_states` is None where observations are vectors."""

    horizon: int
    num_actions: int
    num_states: int | None
    observation_shape: tuple[int, ...]
    support: Support
    width: int

    def num_weights(self, role: Role) -> int:
        """The length of a network's vector of weights."""
        return sum(math.prod(shape) for shape in _shapes(self, role).values())

    def initial(self, key: jax.Array, members: int, prior_scale: Scalar) -> tuple[jax.Array, jax.Array]:
        """[members, weights] at random, for the fitted networks and for their priors, which are never trained."""
        split = self.num_weights("fitted")
        count = members * (split + self.num_weights("prior"))
        noise = jax.random.normal(key, (count,), jnp.float32).reshape(members, -1)
        fitted, prior = self._deviations("fitted", 1.0), self._deviations("prior", prior_scale)
        return noise[:, :split] * fitted, noise[:, split:] * prior

    def logits(
        self, fitted: Array, prior: Array, step: Index, observation: Index, surplus: Scalar, action: Index
    ) -> jax.Array:
        """[..., N] logits, for an action or an array of them.

        The prior tilts the distribution towards one end of the support. Independent noise on each logit would only
        spread it, and a risk-averse learner would then shun every action that it had not tried.
        """
        squashed = jnp.arcsinh(jnp.asarray(surplus, jnp.float32) * (_SURPLUS_UNITS / self.support.width))
        numbers = jnp.stack([squashed, jnp.asarray(step, jnp.float32) * (2 / self.horizon) - 1])
        if self.num_states is None:
            numbers = jnp.append(numbers, jnp.asarray(observation, jnp.float32))
        inputs = numbers, jnp.asarray(step) - BEFORE_START, jnp.asarray(observation), jnp.asarray(action)
        slope = np.linspace(-1, 1, self.support.size, dtype=np.float32)
        tilt = self._apply("prior", prior, *inputs) * slope
        return self._apply("fitted", fitted, *inputs) + tilt

    def blank_observation(self) -> jax.Array:
        """The observation of `BEFORE_START`."""
        return jnp.zeros(self.observation_shape, jnp.float32 if self.num_states is None else jnp.int32)

    def _apply(self, role: Role, weights: Array, *inputs: jax.Array) -> Any:
        shapes = _shapes(self, role)
        parts = jax.lax.split(jnp.asarray(weights, jnp.float32), [math.prod(shape) for shape in shapes.values()])
        arrays = {path: part.reshape(shapes[path]) for path, part in zip(shapes, parts, strict=True)}
        return _Network(self, role).apply({"params": traverse_util.unflatten_dict(arrays)}, *inputs)

    def _deviations(self, role: Role, output_scale: Scalar) -> jax.Array:
        """The standard deviation of each weight at the start."""

        def deviation(layer: str, name: str, rows: int) -> Scalar:
            if name == "kernel":
                return {"hidden": math.sqrt(2), "output": output_scale}.get(layer, 1) / math.sqrt(rows)
            # Steps start alike, but for their entry in `numbers`, so that what is learned at one carries to the next.
            return 0 if name == "bias" or layer == "step" else 0.5

        shapes = _shapes(self, role).items()
        return jnp.concatenate([jnp.full(math.prod(s), deviation(*path, s[0]), jnp.float32) for path, s in shapes])


class _Network(linen.Module):
    """A perceptron with two hidden layers. Indices enter the first one through embeddings."""

    sizes: Architecture
    role: Role

    @linen.compact
    def __call__(self, numbers: jax.Array, step: jax.Array, state: jax.Array, action: jax.Array) -> jax.Array:
        sizes, dense = self.sizes, functools.partial(linen.Dense, precision="highest")
        width, outputs = (sizes.width, sizes.support.size) if self.role == "fitted" else (_PRIOR_WIDTH, 1)
        shared = dense(width, name="numbers")(numbers) + linen.Embed(sizes.horizon + 1, width, name="step")(step)
        if sizes.num_states is not None:
            shared += linen.Embed(sizes.num_states, width, name="state")(state)
        first = linen.relu(shared + linen.Embed(sizes.num_actions, width, name="action")(action))
        return dense(outputs, name="output")(linen.relu(dense(width, name="hidden")(first)))


@functools.cache
def _shapes(sizes: Architecture, role: Role) -> dict[tuple[str, str], tuple[int, ...]]:
    """The shape of each (layer, array) of a network, in the order of its vector of weights."""
    network, index = _Network(sizes, role), np.int32(0)
    numbers = np.zeros(2 + (math.prod(sizes.observation_shape) if sizes.num_states is None else 0), np.float32)
    layers = jax.eval_shape(lambda: network.init(jax.random.key(0), numbers, index, index, index))["params"]
    return {path: array.shape for path, array in sorted(traverse_util.flatten_dict(layers).items())}
