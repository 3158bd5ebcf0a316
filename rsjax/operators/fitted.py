"""Backward induction on a problem with no table. It needs V only at the next states that have been seen."""

import math
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, InputError, PyTree, Scalar, check_memory
from rsjax.core.numerics import at_step
from rsjax.core.xla.tuning import materialise
from rsjax.mdp import Task
from rsjax.mdp.policies.linear import LinearPolicy
from rsjax.operators.induction import Induction, maximise_threshold
from rsjax.operators.outcomes import window_of
from rsjax.operators.statistics.history import FeatureNorm, Sample, SampledModel

_Targets = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


class FittedInduction(Induction):
    """An `Induction` with a `LinearPolicy`. A threshold's level is its multiple of the resolution."""

    policy: LinearPolicy  # type: ignore[assignment]

    def greedy(self, threshold: Scalar) -> LinearPolicy:  # type: ignore[override]
        return self.policy.replace(threshold=threshold * jnp.asarray(self.policy.resolution, float))

    def cvar(self, tau: Scalar) -> jax.Array:
        return self.policy.resolution * maximise_threshold(self.expected, self.first, tau)[0]


def fitted_shortfall(task: Task, model: SampledModel, bonus: object) -> FittedInduction:
    """`backward_induction`, with y on the multiples of the task's resolution and V interpolated between them.

    The grid runs from the y of the lowest reward so far under the highest threshold, to the y above which no shortfall
    is possible. Below the grid V rises with slope −1, and above it V stays as it is.
    """
    unit, (least, most) = cast(float, task.resolution), task.return_range
    low, high = math.floor(least / unit + 1e-6), math.ceil(most / unit - 1e-6)
    first = min(low, 0) - high
    size = 1 - min(low, 0) - first

    def targets(values: jax.Array, rows: jax.Array, rewards: jax.Array, ended: jax.Array) -> jax.Array:
        moves, columns = rewards[:, None] / unit, jnp.arange(size)
        start = size + jnp.clip(jnp.floor(moves[:, 0]), -size, size).astype(jnp.int32)
        padded = materialise(jnp.pad(values, [(0, 0), (size, size + 1)], "edge"))
        cut = materialise(jax.vmap(window_of, (None, 0, 0, None))(padded, rows, start, size + 1))
        going_on = cut[:, :-1] + (moves - jnp.floor(moves)) * jnp.diff(cut) + unit * jnp.maximum(-columns - moves, 0)
        return jnp.where(ended[:, None], unit * jnp.maximum(-first - columns - moves, 0), going_on)

    policy, start = _fit(task, model, bonus, targets, first, size, floor=np.full(task.horizon, -np.inf), least=0.0)
    return FittedInduction(start[-high - first : 1 - low - first] / unit, policy, -high)


def fitted_values(task: Task, model: SampledModel, bonus: object) -> tuple[LinearPolicy, jax.Array]:
    """The policy of `value_iteration`, and the mean of V over the first states that have been seen."""

    def targets(costs: jax.Array, rows: jax.Array, rewards: jax.Array, ended: jax.Array) -> jax.Array:
        return jnp.where(ended[:, None], 0, costs[rows]) - rewards[:, None]

    policy, start = _fit(task, model, bonus, targets, 0, 1, floor=-task.to_go[1][:-1], least=-np.inf)
    return policy, -start[0]


def _fit(
    task: Task, model: SampledModel, bonus: object, targets: _Targets, first: int, size: int, floor: Array, least: float
) -> tuple[LinearPolicy, jax.Array]:
    """The policy that minimises Q, and the mean of V = max(min Q, least) over the first states, [size].

    `targets` gives what Q regresses on. It takes a table of V and, for each sample, its next state's row there, its
    reward, and whether nothing follows.
    """
    features, history, horizon = model.features, model.history, task.horizon
    if not isinstance(bonus, FeatureNorm) and not (isinstance(bonus, int | float) and bonus == 0):
        raise InputError("on a problem with no table, the bonus must be a multiple of the regression's norm, or 0.")
    shape, advice = (*features.shape, size), "Use fewer features, a coarser resolution or a narrower return_range."
    needed = 4 * (horizon * math.prod(shape) + len(history.size) * shape[0] * shape[1] ** (2 - features.one_hot))
    check_memory(f"a policy with {size:,} rewards so far and {shape[1]:,} features", 4 * needed, advice)
    scale, blank = jnp.asarray(getattr(bonus, "scale", 0), float), jnp.zeros(shape)
    unit = cast(float, task.resolution)  # A task with features has one.
    policy = LinearPolicy(features, blank, model.roots(), scale, jnp.asarray(floor, float), jnp.zeros(()), first, unit)

    def value_at(step: jax.Array, weight: jax.Array) -> Callable[[jax.Array], tuple[jax.Array, jax.Array]]:
        """From some points to a table of V, and their rows in it."""
        values = jax.vmap(lambda point: jnp.maximum(policy._rows(step, weight, point).min(0), least))
        if features.one_hot:
            table = values(jnp.arange(features.size))
            return lambda points: (table, points)
        return lambda points: (values(points), jnp.arange(len(points), dtype=jnp.int32))

    def step_back(following: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, root = value_at(jnp.minimum(step + 1, horizon - 1), following), at_step(policy.root, step)

        def regress(weight: jax.Array, seen: Sample, counts: jax.Array) -> jax.Array:
            wanted = targets(*value(seen.next_point), seen.reward, seen.ended | (step == horizon - 1))
            return features.fitted(weight, root, seen.point, seen.action, counts, wanted)

        weight = history.fold(step, regress, blank)
        return weight, weight

    opening, weights = jax.lax.scan(step_back, blank, jnp.arange(horizon, dtype=jnp.int32), reverse=True)
    value = value_at(jnp.int32(0), opening)

    def add_starts(totals: PyTree, seen: Sample, counts: jax.Array) -> PyTree:
        counts, (table, rows) = (counts * seen.opens)[:, None], value(seen.point)
        return totals[0] + jnp.where(counts > 0, counts * table[rows], 0).sum(0), totals[1] + counts.sum()

    total, episodes = history.fold(0, add_starts, (jnp.zeros(size), jnp.zeros(())))
    return policy.replace(weight=weights), total / jnp.maximum(episodes, 1)
