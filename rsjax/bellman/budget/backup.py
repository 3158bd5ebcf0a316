"""One step of the shortfall recursion on a grid, as a lower or an upper bound at every real budget.

Let W(s, x) be the least expected shortfall below the budget x, which is counted from the state's *centre*, near its
best mean. With the shaped reward r̃ = r + γ·centre′ − centre,

    W(s, x) = min_a Σ p · γ W′(s′, (x − r̃) / γ).

A row holds a piecewise linear function by its values at the N points of the grid. Moved by a fraction f of a cell, its
bends fall between the points, and the chord through them passes a bend of size c at the distance f(1 − f)c. Taking that
off at the convex bends keeps a lower bound, and adding it at the concave ones an upper bound. Where the shortfall is
smooth, c is of the order of the squared spacing, so the two bounds meet quadratically.

Beyond the grid a row goes on flat to the left and with slope 1 to the right. A lower row ends on Jensen's bound,
(x − best mean)⁺. An upper row ends high enough that the action at its edge may serve for every budget beyond.
Everything here is in units of the grid's spacing.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, Scalar
from rsjax.core.numerics import add_up

_MOST_UNROLLED_OUTCOMES = 12


class Move(NamedTuple):
    """The outcomes of one step. Its arrays are [S, A, O], unless they say otherwise."""

    next_state: Array
    probability: Array
    shaped: Array  # r̃.
    charge: Array  # [S, A]: what is added to an action's shortfall. It is inf for one that may not be taken.
    mean: Array  # [S]: the best mean less the centre.


class Cells(NamedTuple):
    """For each state and cell, an action, and bounds on its shortfall at the two ends of the cell."""

    action: jax.Array
    left: jax.Array
    right: jax.Array


class Form(NamedTuple):
    """What a compiled step depends on."""

    discount: float
    aligned: bool  # Whether every shaped reward is a whole number. A budget is then always on a point, its own cell.


@functools.partial(jax.jit, static_argnums=0)
def lower_step(
    form: Form, grid: Array, following: Array, move: Move, allowance: Scalar, component: Array | None = None
) -> jax.Array:
    """The [S, N] lower rows one step earlier. With an `allowance` of 0 the bends are ignored: that is interpolation.

    States with one label in `component` share their least row.
    """
    rows = following if form.discount == 1 else _rescaled(grid, following, form.discount, -1, allowance)
    rows = functools.reduce(jnp.minimum, jnp.unstack(_action_rows(form, rows, move, -1, allowance), axis=1))
    if component is not None:
        rows = jax.ops.segment_min(rows, component, len(rows))[component]
    for line, edge in ((0.0, grid < grid[2]), (grid - move.mean[:, None], grid > grid[-3])):
        # A cell may rise to the line if both its ends are at or below it. A deep dip would grow, so they are.
        deep = jnp.pad(rows < line - 1, [(0, 0), (1, 1)])
        rows = jnp.where(edge | deep[:, :-2] | deep[:, 2:], jnp.minimum(rows, line), rows)
        below = jnp.pad(rows <= line, [(0, 0), (1, 1)], constant_values=True)
        rows = jnp.where(below[:, 1:-1] & (form.aligned | (below[:, :-2] & below[:, 2:])), line, rows)
    return rows


def upper_step(form: Form, grid: Array, following: Array, move: Move, kept: Cells | None = None) -> tuple[Array, Cells]:
    """The [S, N] upper rows one step earlier, and the cells of the policy whose shortfall they bound.

    With `kept`, the cells that gave `following`, a cell changes only if that lowers it. The rows then bound the
    shortfall of the policy that uses the same cells at every step. An action gives way only to one that is strictly
    better, so a policy that ends never turns into one that circles for ever.
    """
    rows = np.asarray(following if form.discount == 1 else _rescaled(grid, following, form.discount, 1, 1.0))
    # The least rows above these that never fall, and that never rise faster than slope 1. They bound the two tails.
    less_slope = np.maximum.accumulate((rows - np.asarray(grid))[:, ::-1], 1)[:, ::-1]
    return _upper_step(form, following, rows, (np.maximum.accumulate(rows, 1), less_slope + grid), move, kept)


@functools.partial(jax.jit, static_argnums=0)
def _upper_step(
    form: Form, following: Array, rows: Array, envelopes: tuple[Array, Array], move: Move, kept: Cells | None
) -> tuple[jax.Array, Cells]:
    q, last = _action_rows(form, rows, move, 1, 1.0), rows.shape[1] - 1
    for edge, envelope in zip((0, last), envelopes, strict=True):
        place = edge - move.shaped
        cell = jnp.clip(jnp.floor(place), 0, last - 1).astype(int)
        low, high = envelope[move.next_state, cell], envelope[move.next_state, cell + 1]
        tail = low + jnp.clip(place - cell, 0, 1) * (high - low) + jnp.maximum(place - last, 0)
        q = q.at[..., edge].max(move.charge + (move.probability * tail).sum(-1))
    left, right = (q, q) if form.aligned else (q[..., :-1], q[..., 1:])
    cells = Cells(jnp.zeros(left[:, 0].shape, jnp.int32), left[:, 0], right[:, 0])
    for action in range(1, q.shape[1]):
        new = Cells(jnp.int32(action), left[:, action], right[:, action])
        cells = _where((new.left + new.right) * (1 + 1e-13) < cells.left + cells.right, new, cells)
    if kept is not None:
        now = (following, following) if form.aligned else (following[:, :-1], following[:, 1:])
        same = Cells(kept.action, *(jnp.take_along_axis(end, kept.action[:, None], 1)[:, 0] for end in (left, right)))
        kept = _where((same.left <= now[0]) & (same.right <= now[1]), same, kept)
        cells = _where((cells.left < now[0] - 1e-12 * (1 + now[0])) & (cells.right <= now[1]), cells, kept)
    if form.aligned:
        return cells.left, cells
    return jnp.maximum(jnp.pad(cells.left, [(0, 0), (0, 1)]), jnp.pad(cells.right, [(0, 0), (1, 0)])), cells


def _where(better: jax.Array, new: Cells, old: Cells) -> Cells:
    return Cells(*(jnp.where(better, *pair) for pair in zip(new, old, strict=True)))


def _action_rows(form: Form, rows: Array, move: Move, side: int, allowance: Scalar) -> jax.Array:
    """[S, A, N]: each action's shortfall, as a bound from above if `side` is 1, and from below if it is -1."""
    points, margin = rows.shape[1], rows.shape[1] + 3
    before, after = jnp.repeat(rows[:, :1], margin, 1), rows[:, -1:] + jnp.arange(1, margin + 1)
    offset = -jnp.asarray(move.shaped)
    near = jnp.clip(jnp.round(offset) if form.aligned else offset, -points - 1, points + 1)
    constant = move.charge + (move.probability * jnp.maximum(offset - (points + 1), 0)).sum(-1)
    whole = jnp.floor(near + 1e-12)
    part, chance = jnp.where(near - whole > 1e-12, near - whole, 0), move.probability
    start = move.next_state * (points + 2 * margin) + margin + whole.astype(int)
    table = jnp.concatenate([before, rows, after], 1).ravel()
    terms = [(table, 0, chance * (1 - part))]
    if not form.aligned:
        slopes = jnp.diff(jnp.concatenate([before[:, :1], rows, after[:, :1]], 1))

        def bends(slopes: jax.Array) -> jax.Array:
            return jnp.pad(jnp.maximum(-side * jnp.diff(slopes), 0), [(0, 0), (margin, margin + 1)])

        sizes = bends(slopes if side < 0 else slopes.clip(0, 1))
        worst = jnp.maximum(sizes[:, :-1], sizes[:, 1:]).ravel()  # A point belongs to two cells.
        terms += [(table, 1, chance * part), (worst, 0, side * allowance * chance * part * (1 - part))]
        if side > 0:
            # No shortfall has a slope outside [0, 1]. Where a row has, the whole allowance goes to the lower end of the
            # cell: shared between both ends, it would overshoot, and grow from step to step.
            steep, falling = bends(jnp.maximum(slopes, 1))[:, 1:], bends(jnp.minimum(slopes, 0))[:, :-1]
            terms += [(steep.ravel(), 0, chance * (1 - part) * (part > 0)), (falling.ravel(), 0, chance * part)]
    return _sum_slices(terms, start, jnp.isfinite(move.charge)[..., None] & (chance > 0), constant, points)


def _sum_slices(
    terms: list[tuple[jax.Array, int, Array]], start: Array, used: Array, constant: Array, width: int
) -> jax.Array:
    """`constant` plus, over the outcomes and the terms (table, shift, weight), weight · table[start + shift :].

    One pair at a time, with its outcomes in unrolled groups, stays in the cache: a gather is three times slower.
    """
    outcomes = start.shape[-1]
    groups = -(-outcomes // _MOST_UNROLLED_OUTCOMES)
    size = -(-outcomes // groups)

    def grouped(array: Array) -> jax.Array:
        return jnp.pad(array.reshape(-1, outcomes), [(0, 0), (0, groups * size - outcomes)]).reshape(-1, groups, size)

    def window(table: jax.Array, first: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(table, (first,), (width,), allow_negative_indices=False)

    def one_pair(pair: tuple[jax.Array, ...]) -> jax.Array:
        count, first, starts, *weights = pair

        def add_group(group: jax.Array | int, total: jax.Array) -> jax.Array:
            return total + add_up(
                weight[group, i] * window(table, starts[group, i] + shift)
                for i in range(size)
                for (table, shift, _), weight in zip(terms, weights, strict=True)
            )

        total = jnp.full(width, first)
        return add_group(0, total) if groups == 1 else jax.lax.fori_loop(0, count, add_group, total)

    counts = (grouped(used).any(-1) * np.arange(1, groups + 1)).max(-1)
    pairs = counts, constant.ravel(), grouped(start), *(grouped(weight) for *_, weight in terms)
    return jax.lax.map(one_pair, pairs).reshape(*constant.shape, width)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _rescaled(grid: Array, rows: Array, discount: float, side: int, allowance: Scalar) -> jax.Array:
    """A bound, on the same grid, on γ W(x / γ): the rows in the money of the step before."""
    last = len(grid) - 1

    def read(rows: Array, place: Array) -> tuple[jax.Array, jax.Array]:
        cell = jnp.clip(jnp.floor(place), 0, last - 1).astype(int)
        part = jnp.clip(place - cell, 0, 1)[:, None]
        return (1 - part) * rows[cell] + part * rows[cell + 1] + jnp.maximum(place - last, 0)[:, None], cell

    scaled = discount * read(rows.T, grid / discount - grid[0])[0]
    chords, cell = read(scaled, discount * grid - grid[0])  # At the old points, where the scaled rows bend.
    misses = jnp.maximum(side * (discount * rows.T - chords), 0)
    worst = jnp.zeros((last + 2, len(rows))).at[cell + 1].max(misses, indices_are_sorted=True)
    return (scaled + side * allowance * jnp.maximum(worst[:-1], worst[1:])).T
