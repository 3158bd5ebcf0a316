"""The backward recursion over (state, position) that minimises the expected penalty of the final position.

The position is the level less a threshold's level, so a step adds its shift to it. Only a window of positions is
computed at each step: outside it the value is linear and the best action is that of the window's edge.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core.node import Leaf
from rsjax.core.numerics import first_minimum
from rsjax.core.steps import at_step, scan_stage
from rsjax.mdp import MDP
from rsjax.mdp.policy import action_dtype

_MOST_STAGES = 12
_STAGE_COST = 2e8
"""Compiling one more stage takes about as long as this many multiply-adds."""


@dataclasses.dataclass(frozen=True)
class Windows:
    """The positions from `first[h]` to `last[h]` are computed at step h. Both include the horizon."""

    first: tuple[int, ...]
    last: tuple[int, ...]

    def cover(self, steps: Sequence[int]) -> tuple[int, int]:
        """The first position and the width of one window that serves all these steps."""
        first = min(self.first[step] for step in steps)
        return first, max(self.last[step] for step in steps) - first + 1

    def stages(self, work: float) -> list[range]:
        """Stages of the horizon, cut where that saves most, if one position of one step costs `work`."""
        first, last = np.array(self.first[:-1]), np.array(self.last[:-1])

        def best_cut(stage: range) -> tuple[float, int]:
            low, high = first[stage.start : stage.stop], last[stage.start : stage.stop]
            before, after = _areas(low, high), _areas(low[::-1], high[::-1])[::-1]
            saved = np.append(before[-1] - before[:-1] - after[1:], 0)
            return float(saved.max()), stage.start + 1 + int(saved.argmax())

        bounds = [0, len(first)]
        while len(bounds) <= _MOST_STAGES:
            saved, cut = max(best_cut(range(a, b)) for a, b in zip(bounds, bounds[1:]))  # noqa: B905, RUF007
            if saved * work < _STAGE_COST:
                break
            bounds = sorted([*bounds, cut])
        return [range(a, b) for a, b in zip(bounds, bounds[1:])]  # noqa: B905, RUF007


def _areas(first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """The size of the table that serves the first 1, 2, ... steps."""
    return (np.maximum.accumulate(last) - np.minimum.accumulate(first) + 1.0) * np.arange(1, len(first) + 1)


def extend(values: jax.Array, start: int, width: int, slopes: tuple[Leaf, Leaf]) -> jax.Array:
    """Columns `start` to ``start + width`` of `values`, which go on to the left and right with these slopes."""
    size = values.shape[1]
    columns = np.arange(start, start + width, dtype=np.float64)
    left, right = columns[columns < 0], columns[columns >= size] - (size - 1)
    inside = values[:, max(start, 0) : max(start + width, 0)]
    return jnp.concatenate([values[:, :1] + slopes[0] * left, inside, values[:, -1:] + slopes[1] * right], 1)


def recurse(
    mdp: MDP, windows: Windows, penalty: jax.Array, slopes: tuple[Leaf, Leaf], *, scale: Leaf
) -> tuple[jax.Array, tuple[jax.Array, ...], np.ndarray]:
    """Minimise the expected penalty from every position.

    Args:
        mdp: The model.
        windows: The positions to compute.
        penalty: Its values over the last window.
        slopes: Its slopes to the left and to the right of that window.
        scale: The size of the penalties, for ties; 0 if none is negative.

    Returns:
        The least expected penalty over the first window, for the start law; the tables of a `TablePolicy`; and the
        position of each step's first column.
    """
    lattice, blocks, origins = mdp.lattice, [], np.zeros(mdp.horizon, np.int32)
    values, origin = jnp.broadcast_to(penalty, (mdp.num_states, len(penalty))), windows.first[-1]
    for stage in reversed(windows.stages(mdp.probability[0].size)):
        first, width = windows.cover(stage)
        reach = width + max(lattice.high[step] - lattice.low[step] for step in stage)

        def back(padded: jax.Array, step: Leaf, width: int = width, reach: int = reach) -> tuple[jax.Array, jax.Array]:
            values, actions = _back_up(mdp, step, padded, width, scale)
            return extend(values, 0, reach, slopes), actions

        padded, block = scan_stage(back, extend(values, first - origin, reach, slopes), stage, reverse=True)
        values, origin = padded[:, :width], first
        origins[stage.start : stage.stop] = first
        blocks.append(block)
    first, width = windows.cover([0])
    root = (jnp.asarray(mdp.start)[:, None] * values[:, first - origin :][:, :width]).sum(0)
    return root, tuple(reversed(blocks)), origins


def _back_up(mdp: MDP, step: Leaf, padded: jax.Array, width: int, scale: Leaf) -> tuple[jax.Array, jax.Array]:
    def row(state: jax.Array, shift: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(padded, (state, shift), (1, width), allow_negative_indices=False)[0]

    def add(q: jax.Array, outcome: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        return q + outcome[2][..., None] * jax.vmap(jax.vmap(row))(*outcome[:2]), None

    outcomes = [jnp.moveaxis(at_step(table, step), -1, 0) for table in (mdp.next_state, mdp.shift, mdp.probability)]
    q = jnp.where(at_step(mdp.allowed, step)[..., None], jnp.zeros(width, padded.dtype), jnp.inf)
    values, actions = first_minimum(jax.lax.scan(add, q, tuple(outcomes))[0], axis=1, scale=scale)
    return values, actions.astype(action_dtype(mdp.num_actions))
