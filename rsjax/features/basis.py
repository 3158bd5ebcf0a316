"""Features of the observation alone. The ready ones are for a box, and have norm 1, as the paper assumes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, InputError, Node, Scalar, TooLargeError, check_count, check_number, finite_array, static

_MOST_FEATURES, _MOST_CENTRES = 10**6, 1000
_Vectors = TypeVar("_Vectors", jax.Array, np.ndarray)


class Basis(Node):
    """Features f(observation) that each action weighs for itself: φ(s, a) = f(s) ⊗ onehot(a).

    Each action then has a regression of its own, which costs far less than one on the whole of φ. A subclass gives
    ``__call__``, and `index` if its features are one-hot.
    """

    def __call__(self, observation: Array) -> jax.Array:
        """The vector f(observation)."""
        raise NotImplementedError

    def index(self, observation: Array) -> jax.Array | None:
        """Which feature is 1, if all the others are always 0, and otherwise None. Λ is then kept as a diagonal."""
        return None

    def _square(self, observation: Array) -> jax.Array:
        """A vector with the inner products of f ⊗ f."""
        return symmetric_square(self(observation))


def symmetric_square(features: _Vectors) -> _Vectors:
    """φ ⊗ φ along the last axis, with each product once: d(d + 1)/2 numbers with the same inner products.

    >>> float((symmetric_square(np.array([1, 2])) @ symmetric_square(np.array([3, 1]))).round(9))
    25.0
    """
    row, column = np.triu_indices(features.shape[-1])
    return features[..., row] * features[..., column] * np.where(row == column, 1, math.sqrt(2))


class _Box(Basis):
    low: float | Sequence[float] = static()
    high: float | Sequence[float] = static()

    def __post_init__(self) -> None:
        low, high = (finite_array(name, getattr(self, name)).ravel() for name in ("low", "high"))
        if not low.size or not high.size or len({low.size, high.size} - {1}) > 1 or not (low < high).all():
            raise InputError(
                f"low is {self.low} and high is {self.high}; give each as one number, or one for each axis, with low "
                "below high."
            )
        vars(self).update(low=tuple(low.tolist()), high=tuple(high.tolist()))

    def _by_axis(self, name: str, observation: Array) -> tuple[Any, ...]:
        """A setting, with one entry for each number in the observation."""
        values, axes = getattr(self, name), np.size(observation)
        if len(values) not in (1, axes):
            raise InputError(f"{type(self).__name__}.{name} has {len(values)} entries, and an observation has {axes}.")
        return values * (axes // len(values))

    def _position(self, observation: Array, sides: Scalar = 1) -> jax.Array:
        """The observation as a vector, scaled so that the box runs from 0 to `sides`."""
        low, high = (np.array(self._by_axis(name, observation)) for name in ("low", "high"))
        return (jnp.ravel(jnp.asarray(observation, float)) - low) * (sides / (high - low))

    def _set_counts(self, name: str, most: int) -> None:
        given = getattr(self, name)
        counts = np.array(given, object).ravel().tolist() or [given]
        vars(self)[name] = tuple(check_count(name, count, at_most=most) for count in counts)

    def _check_size(self, size: int) -> None:
        if size > _MOST_FEATURES:
            raise TooLargeError(
                f"{type(self).__name__} would have over {_MOST_FEATURES:,} features, which is the limit. Use fewer on "
                "each axis, or RandomFourier."
            )


class Tiles(_Box):
    """Tile coding: a grid over the box, and a feature for each tile that says whether the observation is in it.

    An observation outside the box is in the nearest tile. One tiling gives one-hot features, and many thousands of
    those are affordable. Several tilings generalise between neighbours, but need a dense regression.

    Attributes:
        low: The box's lower corner: one number, or one for each axis. Likewise `high`.
        bins: The tiles along each axis: one number, or one for each.
        tilings: The number of grids. Each is shifted by its own fraction of a tile, and so has one more on each axis.

    >>> Tiles(-1, 1, bins=4)([0.1])
    Array([0., 0., 1., 0.], dtype=float32)
    """

    bins: int | Sequence[int] = static(default=16)
    tilings: int = static(default=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_counts("bins", _MOST_FEATURES)
        vars(self)["tilings"] = check_count("tilings", self.tilings, at_most=1000)

    def __call__(self, observation: Array) -> jax.Array:
        tiles, count = self._tiles(observation)
        vector = jax.nn.one_hot(tiles, count, dtype=float).ravel() / math.sqrt(self.tilings)
        return jnp.where(jnp.isnan(self._position(observation)).any(), jnp.nan, vector)

    def index(self, observation: Array) -> jax.Array | None:
        return self._tiles(observation)[0][0] if self.tilings == 1 else None

    def _tiles(self, observation: Array) -> tuple[jax.Array, int]:
        """The observation's tile in each tiling, and the number of tiles in one."""
        bins = self._by_axis("bins", observation)
        shape = [count + (self.tilings > 1) for count in bins]
        self._check_size(self.tilings * math.prod(shape))
        # The shifts go up by 1, 3, 5, ... along the axes, so that the tilings do not line up on a diagonal.
        shifts = np.outer(np.arange(self.tilings), 2 * np.arange(len(bins)) + 1) % self.tilings / self.tilings
        sides = np.array(bins) * (1 + 4e-7)  # Rounding must not take a whole number on an edge into the tile below.
        shifted = jnp.clip(self._position(observation, sides), 0, np.array(bins)) + shifts
        cells = jnp.minimum(shifted.astype(jnp.int32), np.array(shape, np.int32) - 1)
        strides = np.cumprod([1, *shape[:0:-1]])[::-1].astype(np.int32)
        return (cells * strides).sum(-1, dtype=jnp.int32), math.prod(shape)


class RadialBases(_Box):
    """Gaussian bumps on a grid over the box, divided by their norm. They suit smooth problems with up to three axes.

    The product of two bumps is a bump between them. So with k centres on an axis, Linear-CVaR needs 2k − 1 there.

    Attributes:
        low: The box's lower corner: one number, or one for each axis. Likewise `high`.
        centres: The centres along each axis, from `low` to `high`: one number, or one for each.
        width: A bump's standard deviation, as a multiple of the distance between centres.
    """

    centres: int | Sequence[int] = static(default=8)
    width: float = static(default=1.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_counts("centres", _MOST_CENTRES)
        check_number("width", self.width, above=0)

    def __call__(self, observation: Array) -> jax.Array:
        return self._product(observation, lambda x, count: -(((x - np.arange(count)) / self.width) ** 2), 1)

    def _square(self, observation: Array) -> jax.Array:
        if type(self).__call__ is not RadialBases.__call__:
            return super()._square(observation)

        def log_squares(position: jax.Array, count: int) -> jax.Array:
            row, column = np.indices((count, count)).reshape(2, -1)
            weight = np.bincount(row + column, np.exp(-(((row - column) / self.width) ** 2) / 2))
            midpoint = np.arange(len(weight))
            return jnp.asarray(np.log(np.maximum(weight, 1e-300))) - 2 * ((position - midpoint / 2) / self.width) ** 2

        return self._product(observation, log_squares, 2)

    def _product(self, observation: Array, log_squares: Callable[[jax.Array, int], jax.Array], power: int) -> jax.Array:
        """The Kronecker product of a unit vector for each axis, from the logarithms of its squared entries."""
        counts, position = self._by_axis("centres", observation), self._position(observation)
        self._check_size(math.prod(power * (count - 1) + 1 for count in counts))
        logs = [log_squares(position[axis] * (count - 1), count) for axis, count in enumerate(counts)]
        return functools.reduce(jnp.kron, [jnp.exp(jax.nn.log_softmax(part) / 2) for part in logs])


class RandomFourier(_Box):
    """Sines and cosines of random projections (Rahimi and Recht, 2007). Their number does not grow with the axes.

    Their inner product approximates a Gaussian kernel.

    Attributes:
        low: The box's lower corner: one number, or one for each axis. Likewise `high`.
        size: The number of features, which is even.
        width: The kernel's standard deviation, as a share of the box's side.
        seed: It fixes the projections, which are the same in every run.
    """

    size: int = static(default=16)
    width: float = static(default=0.3)
    seed: int = static(default=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if check_count("size", self.size, at_least=2, at_most=_MOST_FEATURES) % 2:
            raise InputError(f"size is {self.size}; it must be even, since each projection has a sine and a cosine.")
        check_number("width", self.width, above=0)
        check_count("seed", self.seed, at_least=0)

    def __call__(self, observation: Array) -> jax.Array:
        position = self._position(observation)
        # A stored policy holds only the seed, and this is the generator whose stream NumPy promises to keep.
        frequencies = np.random.RandomState(self.seed).standard_normal((self.size // 2, position.size)) / self.width
        angles = (frequencies * position).sum(-1)
        return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)]) * math.sqrt(2 / self.size)


KINDS: dict[str, type[Basis]] = {"tiles": Tiles, "radial-bases": RadialBases, "random-fourier": RandomFourier}
"""The names of the ready features in configuration files and policy files."""
