"""Backward induction for the least expected penalty of the return. Most planners reduce their measure to this.

The position is the level less a threshold's level, so a step adds its shift to it. Where every return that can still
follow lies on one straight piece of the penalty, the value is straight too, and the action at the window's edge is
still the best. Nothing outside the window is computed or stored.

`recurse` can be traced, but XLA runs its gathers at the speed of memory. For a large, concrete MDP, `recurse_in_tiles`
cuts each state's window into tiles that stay in the CPU's cache, and adds up to eight shifted slices in one pass. It
keeps a step's values in one flat buffer. A state's row in it is its tiles, between two margins of one tile that
continue the values with the penalty's slopes. A slice that starts beyond a margin is the margin plus a constant.
"""

import contextlib
import dataclasses
from itertools import pairwise
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import BRIEF_WORK, Array, Index, Node, Scalar, is_traced, jit, static
from rsjax.core.numerics import at_step, at_step_on_host, tie_tolerance
from rsjax.core.user_code import unkeyed
from rsjax.mdp import MDP, Lattice, TablePolicy, action_dtype
from rsjax.mdp.reach import levels_in_reach, so_far_bounds
from rsjax.operators import Induction, expectation
from rsjax.operators.induction import Greedy, StageWindows, greedy_minimum, run_induction
from rsjax.operators.outcomes import true_model

_MOST_STAGES = 12
_STAGE_COST = 1e8  # Compiling one more stage takes about as long as this many multiply-adds.
_NOISE = 1e-13
LEAST_TILED_WORK = 2e7
_MOST_SLICES = 8
_TILES = (2048, 512, 128, 16)
_TABLE_ENTRY_COST = 20  # For cutting stages, an entry of the policy's table counts as this many multiply-adds.

Pair = tuple[jax.Array, jax.Array]


class Penalty(Node):
    """A function of the final position whose expectation is to be minimised."""

    values: Array  # Its values at the positions from `origin` on.
    left: Scalar = 0.0  # Its slope before them.
    right: Scalar = 0.0  # Its slope after them.
    scale: Scalar = 0.0  # The size of the values that cancel in an expectation, for ties. 0 if none is negative.
    origin: int = static(default=0)  # The position of the first value.
    # Whether the threshold is 0, so that positions are levels. Otherwise every threshold is solved.
    anchored: bool = static(default=True)

    def trimmed(self) -> Self:
        """The same anchored penalty, with its straight ends given by slopes. It needs concrete values."""
        values = np.asarray(self.values)
        bends = np.flatnonzero(np.abs(np.diff(values, 2)) > _NOISE * np.abs(values[1:-1])) + 1
        first, last = (int(bends[0]), int(bends[-1])) if len(bends) else (0, 0)
        left, right = _slope(values[: first + 1]), _slope(values[last:])
        if left is None or right is None:
            return self
        left = left if len(bends) else right
        return self.replace(values=values[first : last + 1], left=left, right=right, origin=self.origin + first)


def _slope(values: np.ndarray) -> float | None:
    """The slope of values that lie on a line, else None."""
    line, slope = np.linspace(values[0], values[-1], max(len(values), 2), retstep=True)
    return float(slope) if np.abs(values - line).max() <= _NOISE * np.abs(values).max() else None


@dataclasses.dataclass(frozen=True, eq=False)
class StateWindows:
    """The positions from `first` to `last` are computed. Both are [H + 1, S], or [H + 1, 1] for every state."""

    first: np.ndarray
    last: np.ndarray

    @classmethod
    def of_lattice(cls, lattice: Lattice, penalty: Penalty) -> Self:
        """Windows that serve every MDP on `lattice`, and depend only on the penalty's shape."""
        remaining = lattice.size - np.array(lattice.levels)[:, None]
        return cls._around(lattice, penalty, 0 * remaining, remaining)

    @classmethod
    def of_model(cls, mdp: MDP, penalty: Penalty) -> Self:
        """The narrower windows that the outcomes of a concrete MDP allow.

        By Jensen's inequality, a falling convex penalty is least under the policy with the best mean wherever that
        policy stays on one straight piece. A penalty whose least value is its flat right end is least wherever some
        policy is sure to get there. Deterministic problems are left with windows of one position.
        """
        slopes = np.concatenate([[penalty.left], np.diff(penalty.values), [penalty.right]])
        convex = penalty.right <= 0 and (np.diff(slopes) >= -_NOISE * np.abs(slopes[1:])).all()
        flat = penalty.right == 0 and (slopes <= 0).all()
        windows = cls._around(mdp.lattice, penalty, *_extremes(mdp, for_mean=bool(convex), guaranteed=bool(flat)))
        return windows.within_reach(mdp) if penalty.anchored else windows

    def within_reach(self, mdp: MDP) -> Self:
        """Windows of levels, without those at which no episode can be before the horizon."""
        least, most = (bound.copy() for bound in so_far_bounds(mdp))
        least[-1], most[-1] = 0, mdp.lattice.size
        return type(self)(np.clip(self.first, least, most), np.clip(self.last, least, most))

    @classmethod
    def _around(cls, lattice: Lattice, penalty: Penalty, least: np.ndarray, most: np.ndarray) -> Self:
        first, last = penalty.origin - most, penalty.origin + len(penalty.values) - 1 - least
        first, last = np.minimum(first, last), np.maximum(first, last)
        if not penalty.anchored:
            return cls(first, last)
        top = np.array(lattice.levels)[:, None] - 1
        return cls(np.clip(first, 0, top), np.clip(last, 0, top))

    def cover(self, steps: range) -> tuple[int, int]:
        """The first position and the width of one window that serves every state at these steps."""
        first = int(self.first[steps.start : steps.stop].min())
        return first, int(self.last[steps.start : steps.stop].max()) - first + 1

    def stages(self, work: float) -> list[range]:
        """Stages of the horizon, cut where that saves most, if one position of one step costs `work`."""
        first, last = self.first[:-1].min(1), self.last[:-1].max(1)

        def best_cut(start: int, stop: int) -> tuple[float, int]:
            low, high = first[start:stop], last[start:stop]
            before, after = _areas(low, high), _areas(low[::-1], high[::-1])[::-1]
            saved = np.append(before[-1] - before[:-1] - after[1:], 0)
            return float(saved.max()), start + 1 + int(saved.argmax())

        bounds = [0, len(first)]
        while len(bounds) <= _MOST_STAGES:
            saved, cut = max(best_cut(*ends) for ends in pairwise(bounds))
            if saved * work < _STAGE_COST:
                break
            bounds = sorted([*bounds, cut])
        return [range(*ends) for ends in pairwise(bounds)]


def _areas(first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """The size of the table that serves the first 1, 2, ... steps."""
    return (np.maximum.accumulate(last) - np.minimum.accumulate(first) + 1.0) * np.arange(1, len(first) + 1)


def _extremes(mdp: MDP, *, for_mean: bool, guaranteed: bool) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most that the shifts from each (step, state) on can sum to.

    They are over all policies, or with `for_mean` under one with the best mean. With `guaranteed`, the least is under
    the policy that makes it largest.
    """
    least, most = np.zeros((2, mdp.horizon + 1, mdp.num_states), np.int64)
    mean, states, far = np.zeros(mdp.num_states), np.arange(mdp.num_states), mdp.lattice.size
    for step in reversed(range(mdp.horizon)):
        tables = mdp.next_state, mdp.shift, mdp.probability, mdp.allowed
        to, shift, probs, allowed = (at_step_on_host(table, step) for table in tables)
        low = np.where(probs > 0, shift + least[step + 1, to], far).min(-1)
        high = np.where(probs > 0, shift + most[step + 1, to], 0).max(-1)
        if for_mean:
            means = np.where(allowed, (probs * (shift + mean[to])).sum(-1), -np.inf)
            mean, chosen = means.max(-1), (states, means.argmax(-1))
        least[step] = np.where(allowed, low, 0).max(-1) if guaranteed else low[chosen] if for_mean else low.min(-1)
        most[step] = high[chosen] if for_mean else high.max(-1)
    return least, most


@jit(brief=lambda mdp, _: mdp.probability[0].size * mdp.horizon * mdp.lattice.size <= BRIEF_WORK)
def recurse(mdp: MDP, penalty: Penalty) -> Induction:
    """The recursion that can be traced. The shapes of its result depend only on the sizes and the lattice."""
    windows = StateWindows.of_lattice(mdp.lattice, penalty)
    covers = {stage: windows.cover(stage) for stage in windows.stages(mdp.probability[0].size)}
    first = [first for stage, (first, _) in covers.items() for _ in stage]
    widths = {stage: width for stage, (_, width) in covers.items()}
    window = StageWindows((*first, penalty.origin), widths, *windows.cover(range(1)))

    def back_up(step: Index, following: jax.Array, width: int) -> Greedy:
        q = expectation(true_model(mdp, step, following.shape[1] - width + 1), following, width)
        return greedy_minimum(q, at_step(mdp.allowed, step), penalty.scale)

    last = jnp.broadcast_to(penalty.values * 1.0, (mdp.num_states, len(penalty.values)))
    return run_induction(mdp, window, last, back_up, (penalty.left, penalty.right)).replace(q=None)


def minimise(mdp: MDP, penalty: Penalty) -> Induction:
    """Minimise the expected penalty, by the recursion that suits the MDP."""
    with unkeyed(), contextlib.ExitStack() as stack:
        if is_traced(penalty) or not is_large(mdp):
            return recurse(mdp, penalty)
        with contextlib.suppress(RuntimeError):  # JAX may have been told to leave the CPU out.
            stack.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
        return recurse_in_tiles(mdp, penalty)


def is_large(mdp: MDP) -> bool:
    """Whether one recursion over a concrete MDP is worth tiling."""
    return not is_traced(mdp) and mdp.probability[0].size * mdp.horizon * mdp.lattice.size > LEAST_TILED_WORK


class TileLayout(NamedTuple):
    """Where the windows lie in the buffers and in the policy's tables."""

    columns: StateWindows  # The windows, each step's counted from its own first position.
    tile: int
    tiles: np.ndarray  # [H + 1, S]: the number of tiles in each row.
    capacity: int
    stages: list[range]

    @classmethod
    def of(cls, mdp: MDP, penalty: Penalty, windows: StateWindows) -> "TileLayout":
        """The layout. Anchored penalties share one tile and capacity, so that a search over them compiles once."""
        widths = np.broadcast_to(windows.last - windows.first + 1, (mdp.horizon + 1, mdp.num_states))
        widest = int(levels_in_reach(mdp).max()) if penalty.anchored else 0
        typical = widest / 4 if penalty.anchored else widths.mean()
        tile = next(size for size in _TILES if typical > 3 * size or size == _TILES[-1])
        tiles = -(-widths // tile)
        most = int(tiles.sum(1).max())
        if penalty.anchored:  # After the last step, all states share one row.
            most = max(mdp.num_states * -(-widest // tile), -(-mdp.lattice.size // tile))
        origins = windows.first.min(1, keepdims=True)
        columns = StateWindows(windows.first - origins, windows.last - origins)
        stages = columns.stages(_TABLE_ENTRY_COST * mdp.num_states)
        return cls(columns, tile, tiles, (most + 2 * mdp.num_states) * tile, stages)

    def starts(self, step: int) -> np.ndarray:
        """Where each state's first tile begins."""
        return (np.cumsum(self.tiles[step] + 2) - self.tiles[step] - 1) * self.tile


class _Groups(NamedTuple):
    """The outcomes of one step, in groups of equal size. A pair is a state with one of its actions."""

    slot: Array  # [groups, size]: each outcome's flat index in [S, A, O]. Padding repeats an outcome, at probability 0.
    probability: Array
    opens: Array  # [groups]: whether it is the first of its pair.
    closes: Array  # [groups]: the action if it is the last of its pair, else -1.
    first: Array  # [S + 1]: each state's first group.


def _group(probability: np.ndarray, size: int, capacity: int) -> _Groups:
    states, actions, outcomes = probability.shape
    slots = np.flatnonzero(probability)
    pairs, firsts, counts = np.unique(slots // outcomes, return_index=True, return_counts=True)
    first_group = np.append(0, np.cumsum(-(-counts // size)))
    index = np.arange(len(slots)) + np.repeat(first_group[:-1] * size - firsts, counts)
    slot, weight = np.full(capacity * size, slots[0]), np.zeros(capacity * size)
    slot[index], weight[index] = slots, probability.ravel()[slots]
    opens, closes = np.zeros(capacity, bool), np.full(capacity, -1)
    opens[first_group[:-1]], closes[first_group[1:] - 1] = True, pairs % actions
    first = first_group[np.searchsorted(pairs // actions, np.arange(states + 1))]
    return _Groups(slot.reshape(-1, size), weight.reshape(-1, size), opens, closes, first)


def _group_shape(mdp: MDP) -> tuple[int, int]:
    """The size of group that costs least, if a pass costs as much as three slices, and the most groups in a step."""
    counts = np.count_nonzero(mdp.probability, axis=-1)
    groups = {size: int((-(-counts // size)).sum((1, 2)).max()) for size in range(1, _MOST_SLICES + 1)}
    return min(groups.items(), key=lambda item: (item[0] + 3) * item[1])


def recurse_in_tiles(mdp: MDP, penalty: Penalty) -> Induction:
    """Minimise the expected penalty. It needs float64, and its tables are only as wide as this MDP needs."""
    penalty = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), penalty)
    penalty = penalty.trimmed() if penalty.anchored else penalty
    windows = StateWindows.of_model(mdp, penalty)
    layout, shape, dtype = TileLayout.of(mdp, penalty, windows), _group_shape(mdp), action_dtype(mdp.num_actions)
    tile, slopes = layout.tile, np.array([penalty.left, penalty.right, penalty.scale])

    last_row = _continued(penalty.values, np.arange(-tile, (layout.tiles[-1, 0] + 1) * tile), penalty)
    following = jnp.asarray(np.pad(last_row, (0, layout.capacity - len(last_row))))
    values, actions = jnp.asarray(np.zeros(layout.capacity)), jnp.asarray(np.zeros(layout.capacity, dtype))
    next_starts, blocks, groups = np.full(mdp.num_states, tile), [], None
    for stage in reversed(layout.stages):
        block = np.empty((len(stage), mdp.num_states, layout.columns.cover(stage)[1]), dtype)
        for step in reversed(stage):
            if groups is None or not mdp.stationary:
                groups = _group(at_step_on_host(mdp.probability, step), *shape)
            to, starts = at_step_on_host(mdp.next_state, step).ravel()[groups.slot], layout.starts(step)
            source = windows.first[step, groups.slot // mdp.probability[0, 0].size]
            column = source + at_step_on_host(mdp.shift, step).ravel()[groups.slot] - windows.first[step + 1, to]
            reads = (column, layout.tiles[step + 1, to] * tile, next_starts[to])
            rows = (starts, layout.tiles[step], np.argsort(-layout.tiles[step]))
            values, actions = _step(values, actions, following, groups, reads, rows, slopes, tile)
            ends = (layout.columns.first[step], layout.columns.last[step])
            _copy_rows(block[step - stage.start], np.asarray(actions), starts, *ends)
            following, values, next_starts = values, following, starts
        blocks.append(block)

    possible, buffer = np.flatnonzero(mdp.start), np.asarray(following)
    first, last = windows.first[0], windows.last[0]
    positions = np.arange(first[possible].min(), last[possible].max() + 1)
    expected = sum(
        mdp.start[s] * _continued(buffer[next_starts[s] :][: last[s] - first[s] + 1], positions - first[s], penalty)
        for s in possible
    )
    offset = -windows.first[:-1].min(1).astype(np.int32)
    policy = TablePolicy(tuple(blocks[::-1]), offset, mdp.num_actions, mdp.lattice)
    return Induction(np.asarray(expected), policy, int(positions[0]))


def _continued(values: np.ndarray, columns: np.ndarray, penalty: Penalty) -> np.ndarray:
    """`values` at `columns`, which may lie beyond either end."""
    inside = np.clip(columns, 0, len(values) - 1)
    return values[inside] + np.where(columns < 0, penalty.left, penalty.right) * (columns - inside)


def _copy_rows(table: np.ndarray, actions: np.ndarray, starts: np.ndarray, first: np.ndarray, last: np.ndarray) -> None:
    """Fill a step's table, repeating the action at each edge of a state's window."""
    if table.shape[1] < 256:
        columns = np.clip(np.arange(table.shape[1]), first[:, None], last[:, None])
        table[:] = actions[(starts - first)[:, None] + columns]
        return
    for line, start, low, high in zip(table, starts.tolist(), first.tolist(), last.tolist(), strict=True):
        line[low : high + 1] = actions[start : start + high - low + 1]
        line[:low], line[high:] = line[low], line[high]


@jit(static_argnums=7, donate_argnums=(0, 1))
def _step(
    values: jax.Array,
    actions: jax.Array,
    following: jax.Array,
    groups: _Groups,
    reads: tuple[jax.Array, jax.Array, jax.Array],
    rows: tuple[jax.Array, jax.Array, jax.Array],
    slopes: jax.Array,
    tile: int,
) -> tuple[jax.Array, jax.Array]:
    """Overwrite `values` and `actions` with one step's.

    For each outcome, `reads` holds the column of its next state's row that the first tile reads, that row's length,
    and its start. `rows` holds each state's start and number of tiles, and the states with the longest row first.
    """
    (left, right, scale), (column, length, start), (starts, tiles, longest_first) = slopes, reads, rows

    def get(array: Array, index: Array) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)

    def put(buffer: jax.Array, part: jax.Array, index: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(buffer, part, (index,), allow_negative_indices=False)

    def fill_tiles(index: jax.Array, buffers: Pair) -> Pair:
        wanted = column + index * tile
        nearest = jnp.clip(wanted, -tile, length)
        beyond = (groups.probability * jnp.where(wanted < 0, left, right) * (wanted - nearest)).sum(1)
        sources = start + nearest

        def add_group(group: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            # Three passes, each in place and each waiting for the last: XLA then neither copies nor starts threads.
            q, least, chosen = state
            q = jnp.where(get(groups.opens, group), 0, q) + get(beyond, group)
            for source, probability in zip(get(sources, group), get(groups.probability, group), strict=True):
                q += probability * jax.lax.dynamic_slice(following, (source,), (tile,), allow_negative_indices=False)
            action = get(groups.closes, group)
            better = (action >= 0) & (q + tie_tolerance(q.dtype) * (scale + jnp.abs(q)) < least)
            chosen = jnp.where(better, action, chosen)
            q, chosen = jax.lax.optimization_barrier((q, chosen))
            return q, jnp.where(chosen == action, q, least), chosen

        def fill_tile(rank: jax.Array, buffers: Pair) -> Pair:
            state = get(longest_first, rank)
            ends = get(groups.first, state), get(groups.first, state + 1)
            blank = jnp.zeros(tile), jnp.full(tile, jnp.inf), jnp.full(tile, -2, groups.closes.dtype)
            _, least, chosen = jax.lax.fori_loop(*ends, add_group, blank)
            at = get(starts, state) + index * tile
            return put(buffers[0], least, at), put(buffers[1], chosen.astype(actions.dtype), at)

        return jax.lax.fori_loop(0, (tiles > index).sum(), fill_tile, buffers)

    values, actions = jax.lax.fori_loop(0, tiles.max(), fill_tiles, (values, actions))
    ends = starts + tiles * tile
    first_values, last_values = values[starts], values[ends - 1]

    def fill_margins(state: jax.Array, values: jax.Array) -> jax.Array:
        values = put(values, get(first_values, state) + left * jnp.arange(-tile, 0), get(starts, state) - tile)
        return put(values, get(last_values, state) + right * jnp.arange(1, tile + 1), get(ends, state))

    return jax.lax.fori_loop(0, len(starts), fill_margins, values), actions
