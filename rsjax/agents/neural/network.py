"""One member of the ensemble: the law of the reward-to-go from (step, observation, surplus, action).

The surplus is the reward so far less the threshold b. A greedy policy depends on those two only through their
difference, so one network serves every threshold. Networks compute in float32 whatever the run's precision.

A network's weights are one vector. Drawing, updating and averaging them is then one operation each, which halves
the time to compile. Policy files hold these vectors, so their order is part of that format.
"""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen  # flax.nnx imports private names of JAX, and breaks with its newest release.

from rsjax.agents.neural.support import Support
from rsjax.core import Array, Index, Scalar

Role = Literal["fitted", "prior"]

BEFORE_START = -1
"""The step at which the start state is yet to be drawn. It has a blank observation and action 0, and pays nothing."""

_PRIOR_WIDTH = 16
_SURPLUS_UNITS = 16  # In the width of the support. Policies change fastest where the surplus is near 0.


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
        return sum(math.prod(shape) for shape in _flat_network(self, role).shapes.values())

    def initial(self, key: jax.Array, members: int, prior_scale: Scalar) -> tuple[jax.Array, jax.Array]:
        """[members, weights] at random, for the fitted networks and for their priors, which are never trained."""
        split = self.num_weights("fitted")
        count = members * (split + self.num_weights("prior"))
        noise = jax.random.normal(key, (count,), jnp.float32).reshape(members, -1)
        fitted, prior = _flat_network(self, "fitted"), _flat_network(self, "prior")
        return noise[:, :split] * fitted.deviations(1.0), noise[:, split:] * prior.deviations(prior_scale)

    def logits(
        self, fitted: Array, prior: Array, step: Index, observation: Index, surplus: Scalar, action: Index
    ) -> jax.Array:
        """[..., N] logits, for an action or an array of them.

        The prior tilts the law towards one end of the support. Independent noise on each logit would only spread the
        law, and a risk-averse learner would then shun every action that it had not tried.
        """
        squashed = jnp.arcsinh(jnp.asarray(surplus, jnp.float32) * (_SURPLUS_UNITS / self.support.width))
        numbers = jnp.stack([squashed, jnp.asarray(step, jnp.float32) * (2 / self.horizon) - 1])
        if self.num_states is None:
            numbers = jnp.append(numbers, jnp.asarray(observation, jnp.float32))
        inputs = numbers, jnp.asarray(step) - BEFORE_START, jnp.asarray(observation), jnp.asarray(action)
        slope = np.linspace(-1, 1, self.support.size, dtype=np.float32)
        tilt = _flat_network(self, "prior").apply(prior, *inputs) * slope
        return _flat_network(self, "fitted").apply(fitted, *inputs) + tilt

    def blank_observation(self) -> jax.Array:
        """The observation of `BEFORE_START`."""
        return jnp.zeros(self.observation_shape, jnp.float32 if self.num_states is None else jnp.int32)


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


class _FlatNetwork(NamedTuple):
    """A network, and the shape of each (layer, array) in the order of the vector."""

    network: _Network
    shapes: dict[tuple[str, str], tuple[int, ...]]

    def apply(self, weights: Array, *inputs: jax.Array) -> Any:
        parts = jax.lax.split(jnp.asarray(weights, jnp.float32), [math.prod(shape) for shape in self.shapes.values()])
        layers: dict[str, dict[str, jax.Array]] = {}
        for ((layer, name), shape), part in zip(self.shapes.items(), parts, strict=True):
            layers.setdefault(layer, {})[name] = part.reshape(shape)
        return self.network.apply({"params": layers}, *inputs)

    def deviations(self, output_scale: Scalar) -> jax.Array:
        """The standard deviation of each weight at the start."""

        def deviation(layer: str, name: str, rows: int) -> Scalar:
            if name == "kernel":
                return {"hidden": math.sqrt(2), "output": output_scale}.get(layer, 1) / math.sqrt(rows)
            # Steps start alike, but for their place in `numbers`, so that what is learned at one carries to the next.
            return 0 if name == "bias" or layer == "step" else 0.5

        parts = [jnp.full(math.prod(s), deviation(*path, s[0]), jnp.float32) for path, s in self.shapes.items()]
        return jnp.concatenate(parts)


@functools.cache
def _flat_network(sizes: Architecture, role: Role) -> _FlatNetwork:
    network, index = _Network(sizes, role), np.int32(0)
    numbers = np.zeros(2 + (math.prod(sizes.observation_shape) if sizes.num_states is None else 0), np.float32)
    layers = jax.eval_shape(lambda: network.init(jax.random.key(0), numbers, index, index, index))["params"]
    return _FlatNetwork(network, {(a, b): layers[a][b].shape for a in sorted(layers) for b in sorted(layers[a])})
