"""The backward recursion for large, concrete MDPs, on the CPU.

XLA runs the gathers of `recurse` at the speed of memory. Here each state's window is cut into tiles that stay in the
cache, and up to eight shifted slices are added in one pass. Loops run over the outcomes that exist and over each
state's own window, and one compiled step serves the whole horizon.

A step's values are one flat buffer. A state's row in it is its tiles, between two margins of one tile that continue
the values with the penalty's slopes. A slice that starts beyond a margin is the margin plus a constant.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.bellman.penalties.windows import Penalty, StateWindows
from rsjax.core import Array, is_traced
from rsjax.core.numerics import at_step_on_host, tie_tolerance
from rsjax.mdp import MDP, TablePolicy, action_dtype
from rsjax.mdp.reach import levels_in_reach
from rsjax.operators import Induction

Pair = tuple[jax.Array, jax.Array]

LEAST_TILED_WORK = 2e7
_MOST_SLICES = 8
_TILES = (2048, 512, 128, 16)
_TABLE_ENTRY_COST = 20  # For cutting stages, an entry of the policy's table counts as this many multiply-adds.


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
    place = np.arange(len(slots)) + np.repeat(first_group[:-1] * size - firsts, counts)
    slot, weight = np.full(capacity * size, slots[0]), np.zeros(capacity * size)
    slot[place], weight[place] = slots, probability.ravel()[slots]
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


@functools.partial(jax.jit, static_argnums=7, donate_argnums=(0, 1))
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
            place = get(starts, state) + index * tile
            return put(buffers[0], least, place), put(buffers[1], chosen.astype(actions.dtype), place)

        return jax.lax.fori_loop(0, (tiles > index).sum(), fill_tile, buffers)

    values, actions = jax.lax.fori_loop(0, tiles.max(), fill_tiles, (values, actions))
    ends = starts + tiles * tile
    first_values, last_values = values[starts], values[ends - 1]

    def fill_margins(state: jax.Array, values: jax.Array) -> jax.Array:
        values = put(values, get(first_values, state) + left * jnp.arange(-tile, 0), get(starts, state) - tile)
        return put(values, get(last_values, state) + right * jnp.arange(1, tile + 1), get(ends, state))

    return jax.lax.fori_loop(0, len(starts), fill_margins, values), actions
