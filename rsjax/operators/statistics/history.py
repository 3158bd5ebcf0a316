"""The transitions that a learner has seen on a problem with no table, and the regression that they define."""

from collections.abc import Callable
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Index, Node, PyTree, Scalar, check_memory
from rsjax.features.pairs import PairFeatures
from rsjax.mdp import Trajectory

T = TypeVar("T")

_MOST_RECENT, _CHUNK = 2**18, 512


class Sample(Node):
    """A transition, or a stack of them. `PairFeatures` says what a point is."""

    point: jax.Array
    action: jax.Array
    reward: jax.Array
    next_point: jax.Array
    ended: jax.Array  # Whether the episode terminated here.
    opens: jax.Array  # Whether it began here.


class History(Node):
    """The transitions of each of T regressions, up to termination. Equal ones mostly share a row, with a count.

    A row is never overwritten. Once the rows are used up, every transition is left out and counted in `dropped`.
    Counting on those that have a row would make the others seem rare, and a large loss is seldom repeated exactly.
    """

    samples: Sample  # [T, rows].
    count: jax.Array  # [T, rows].
    recent: jax.Array  # [T, hashes], the row that was last added with each hash.
    size: jax.Array  # [T], the rows in use.
    dropped: jax.Array

    @classmethod
    def empty(cls, features: PairFeatures, steps: int, capacity: int) -> Self:
        """Room for `capacity` transitions, shared equally among `steps` regressions."""
        rows, point = capacity // steps, jax.eval_shape(features.point, features.blank())
        advice = "Give the agent a smaller capacity."
        check_memory(f"a history of {capacity:,} transitions", capacity * (2 * point.size + 4) * 4, advice)
        points, whole = jnp.zeros((steps, rows, *point.shape), point.dtype), jnp.zeros((steps, rows), jnp.int32)
        samples = Sample(points, whole, jnp.zeros((steps, rows)), points, whole > 0, whole > 0)
        return cls(samples, whole, whole[:, :_MOST_RECENT], whole[:, 0], jnp.int32(0))

    def add(self, features: PairFeatures, trajectory: Trajectory) -> Self:
        """The history with one more episode."""
        (steps, rows), ended = self.count.shape, jnp.asarray(trajectory.terminated)
        step, points = jnp.arange(len(ended), dtype=jnp.int32), jax.vmap(features.point)(trajectory.observation)
        following = jnp.where(ended.reshape(-1, *[1] * (points.ndim - 1)), jnp.zeros_like(points[1:]), points[1:])
        new = Sample(points[:-1], trajectory.action, trajectory.reward, following, ended, step == 0)  # type: ignore[arg-type]
        new = jax.tree.map(lambda part, like: jnp.asarray(part, like.dtype), new, self.samples)
        live, table, key = ~jnp.append(False, ended[:-1]), step % steps, _hash(new) % self.recent.shape[1]
        known = self.recent[table, key]
        equal = jax.tree.map(lambda old, part: old[table, known] == part, self.samples, new)
        found = jnp.concatenate([part.reshape(len(step), -1) for part in jax.tree.leaves(equal)], 1).all(1)
        repeated = live & found & (known < self.size[table]) & (self.size[table] < rows)
        fresh = live & ~repeated
        row = self.size[table] + (jnp.cumsum(fresh, dtype=jnp.int32) - 1 if steps == 1 else 0)
        stored = fresh & (row < rows)
        row = jnp.where(stored, row, rows)  # Beyond the end, where nothing is written.
        return type(self)(
            jax.tree.map(lambda old, part: old.at[table, row].set(part, mode="drop"), self.samples, new),
            self.count.at[table, jnp.where(repeated, known, row)].add(1, mode="drop"),
            self.recent.at[table, jnp.where(stored, key, rows)].max(row, mode="drop"),
            self.size.at[table].add(stored.astype(jnp.int32)),
            self.dropped + (fresh & ~stored).sum(dtype=jnp.int32),
        )

    def fold(self, step: Index, gather: Callable[[T, Sample, jax.Array], T], total: T) -> T:
        """``gather(total, samples, counts)`` over a step's rows, a chunk at a time. Only the rows in use cost time."""
        (steps, rows), chunk = self.count.shape, min(_CHUNK, self.count.shape[1])
        table = jnp.asarray(step % steps, jnp.int32)

        def turn(index: jax.Array, total: T) -> T:
            start = jnp.minimum(index * chunk, rows - chunk)

            def cut(part: jax.Array) -> jax.Array:
                rest = part.shape[2:]
                return jax.lax.dynamic_slice(part, (table, start, *[np.int32(0)] * len(rest)), (1, chunk, *rest))[0]

            counts = jnp.where(start + jnp.arange(chunk) >= index * chunk, cut(self.count), 0)
            return gather(total, jax.tree.map(cut, self.samples), counts.astype(float))

        return jax.lax.fori_loop(jnp.int32(0), (self.size[table] + chunk - 1) // chunk, turn, total)


def dropped_transitions(state: PyTree) -> jax.Array | None:
    """How many transitions the histories in an agent's state have had no room for, or None if it holds none."""
    parts = jax.tree.leaves(state, lambda part: isinstance(part, History))
    counts = [part.dropped.sum() for part in parts if isinstance(part, History)]
    return jnp.stack(counts).sum() if counts else None


def _hash(samples: Sample) -> jax.Array:
    columns = [part.reshape(len(part), -1).astype(jnp.float32) for part in jax.tree.leaves(samples)]
    words = jax.lax.bitcast_convert_type(jnp.concatenate(columns, 1), jnp.uint32)
    odd = np.arange(1, 2 * words.shape[1], 2, dtype=np.uint32) * np.uint32(0x9E3779B1)
    mixed = (words ^ (words >> 16)) * odd
    mixed = ((mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)).sum(1, dtype=jnp.uint32)
    return ((mixed ^ (mixed >> 13)) >> 1).astype(jnp.int32)


class SampledModel(Node):
    """The fit ψᵀΛ⁻¹ Σᵢ ψᵢ V(outcomeᵢ), as the samples from which it is computed for each V."""

    history: History
    features: PairFeatures
    regulariser: Scalar

    def roots(self) -> jax.Array:
        """The root of each Λ⁻¹, [T, ...]."""

        def grow(factor: jax.Array, samples: Sample, counts: jax.Array) -> jax.Array:
            return self.features.grown(factor, samples.point, samples.action, counts)

        def root(step: jax.Array) -> jax.Array:
            return self.features.inverse(self.history.fold(step, grow, self.features.empty_factor(self.regulariser)))

        return jax.lax.map(root, jnp.arange(len(self.history.size), dtype=jnp.int32))


class FeatureNorm(Node):
    """`scale` times ‖ψ(s, a)‖ in the Λ⁻¹ norm. The states are not listed, so it is evaluated where it is needed."""

    scale: Scalar = 1.0

    __array_ufunc__ = None  # NumPy then leaves a product to the methods below.

    def __mul__(self, factor: Scalar) -> Self:
        return self.replace(scale=self.scale * factor)

    __rmul__ = __mul__
