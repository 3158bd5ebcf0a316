"""The inner loops of the solvers on compressed rows. Each runs its kernel from `native/src/layers.h`, or its JAX twin.

They work in place on NumPy arrays, in float64.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import native
from rsjax.core import Array, jit
from rsjax.core.numerics import once_on_host
from rsjax.mdp.rows import Rows

_TWIN_LAYERS = 64  # The layers of one call of a twin.
_MOST_SWEEPS, _MOST_GAP = 100_000, 1e-11


def has_kernels() -> bool:
    """Whether the kernels serve."""
    return native.backend() == "native"


def call(name: str, returns: type | None, *arguments: np.ndarray | float | None) -> int:
    """A kernel's answer. Arrays go by address, so each must be contiguous and of the type that the kernel reads."""
    function = getattr(native.load(), f"rsjax_{name}")
    kinds: dict[type, Callable] = {int: ctypes.c_int64, float: ctypes.c_double}
    function.restype = returns
    return function(*(kinds.get(type(x), _address)(x) for x in arguments))


def _address(array: np.ndarray | None) -> ctypes.c_void_p:
    assert array is None or (array.ndim and array.flags.c_contiguous)
    return ctypes.c_void_p(None if array is None else array.ctypes.data)


def struct_of(rows: Rows, *more: np.ndarray | int) -> np.ndarray:
    """The C struct that begins with the arrays of `rows`. The caller keeps them alive."""
    parts = rows.first_row, rows.first, rows.to, rows.probability, *more
    return np.array([part if isinstance(part, int) else _address(part).value for part in parts], np.uint64)


class _Table(NamedTuple):
    """`Rows` as the twins read them."""

    state: Array  # [R].
    row: Array  # [N], of each outcome.
    to: Array
    probability: Array

    @classmethod
    def of(cls, rows: Rows) -> "_Table":
        return cls(rows.state, rows.spread(np.arange(len(rows.state), dtype=np.int32)), rows.to, rows.probability)

    def mean(self, values: Array) -> jax.Array:
        return jax.ops.segment_sum((self.probability * values.T).T, self.row, len(self.state), indices_are_sorted=True)

    def least(self, values: Array, count: int) -> jax.Array:
        return jax.ops.segment_min(values, self.state, count, indices_are_sorted=True)

    def first(self, holds: Array, count: int) -> jax.Array:
        return self.least(jnp.where(holds, jnp.arange(len(holds), dtype=np.int32), len(holds)), count)


def back_up(
    rows: Rows, gain: np.ndarray, discount: float, later: np.ndarray, rule: np.ndarray, order: np.ndarray | None = None
) -> np.ndarray:
    """Each state's best ``gain + discount * E[later]``. Its row goes into `rule`.

    With an `order`, only those states change, a value never falls, and a row gives way only to a better one. The
    kernel then reads each new value as soon as it is known, which is faster and has the same limit.
    """
    if not has_kernels():
        moving = None if order is None else np.bincount(order, minlength=len(later)) > 0
        values, rule[:] = once_on_host(_back_up)(_Table.of(rows), gain, discount, later, rule, moving)
        return np.array(values)
    values = np.empty_like(later) if order is None else (later := later.copy())
    count = len(later if order is None else order)
    call("back_up", None, struct_of(rows), count, order, gain, float(discount), later, values, rule)
    return values


@jit
def _back_up(
    table: _Table, gain: Array, discount: float, later: Array, rule: Array, moving: Array | None
) -> tuple[Array, Array]:
    q = gain + discount * (expected := table.mean(later[table.to]))
    best, noise = -table.least(-q, len(later)), 1e-14 * (jnp.abs(gain) + jnp.abs(expected))
    chosen = table.first(q + noise >= best[table.state], len(later))
    if moving is None:
        return best, chosen
    return jnp.where(moving & (best > later), best, later), jnp.where(
        moving & ((q - noise)[chosen] > later), chosen, rule
    )


class Graph(NamedTuple):
    """Nodes whose outcomes each use up a whole number of layers. Node 0 is the end, and the last node is the start.

    The nodes are cut into blocks. A *free* outcome, whose move is 0, leads to an earlier block or to another node of
    its own.
    """

    rows: Rows
    move: np.ndarray  # [N], int64.
    first_node: np.ndarray  # [blocks + 1].
    leader: np.ndarray  # [nodes]: the last of the nodes among which this one can circle freely for ever, or itself.
    inside: np.ndarray  # [R]: whether the row circles so.

    def struct(self) -> np.ndarray:
        """The same for the kernels."""
        return struct_of(*self, len(self.leader), len(self.first_node) - 1)


class Shortfall(NamedTuple):
    """What the layers minimise: the expected shortfall, plus `price` times the expected sum of the rows' `loss`.

    For costs, layer k holds the excess over an allowance k, which below 0 is `mean` less k. For rewards, `mean` is
    None, and it holds the shortfall below k, which below 0 is 0.
    """

    loss: np.ndarray  # [R].
    mean: np.ndarray | None  # [nodes].
    price: float
    negligible: float  # Values below this need no relative accuracy.

    def after(self, graph: Graph | tuple[Array, Array], ring: Array, layer: int | Array) -> Array:
        """[N, 2]: the objective and the loss that follow each outcome, as far as the `ring` holds them."""
        to, move = (graph.rows.to, graph.move) if isinstance(graph, Graph) else graph
        below = (0.0 * move if self.mean is None else self.mean[to] + (move - layer))[:, None] * np.array([1, 0])
        where = np.where if isinstance(ring, np.ndarray) else jnp.where
        return where((move > layer)[:, None], below, ring[(layer - move) % len(ring), to])


def solve_layers(
    graph: Graph, goal: Shortfall, ring: np.ndarray, rule: np.ndarray, layers: range
) -> tuple[np.ndarray, np.ndarray]:
    """Solve some of the `layers`, in order. None is solved if iteration cannot settle the first.

    Layer k is entry ``k % depth`` of the [depth, nodes, 2] `ring`, and holds each node's objective and its loss. Free
    cycles are iterated on from above and from below, so the gap that is left bounds their error.

    Returns:
        For each layer that was solved, the start's objective, its loss, and the largest relative gap. Then the
        (layer, node, row) of each change of the `rule`.
    """
    if has_kernels():
        record, changes = np.empty((len(layers), 3)), np.empty((2 * len(rule) + 4096, 3), np.int64)
        count = np.zeros(1, np.int64)
        arguments = ring, len(ring), rule, layers.start, layers.stop, record, changes, len(changes), count
        end = call("layers", ctypes.c_int64, graph.struct(), *goal, *arguments)
        return record[: end - layers.start], changes[: count[0]].copy()
    parts = _Table.of(graph.rows), graph.move, graph.leader, graph.inside, len(graph.first_node) <= len(rule)
    ends = layers.start, min(layers.stop, layers.start + _TWIN_LAYERS)
    end, ring[:], record, rules = once_on_host(_solve_layers)(*parts, goal, ring, rule, *ends)
    layer, node = np.nonzero(np.diff(rules := rules[: end - layers.start + 1], axis=0))
    rule[:] = rules[-1]
    return record[: end - layers.start], np.stack([layers.start + layer, node, rules[layer + 1, node]], 1)


@jit(static_argnums=4)
def _solve_layers(
    table: _Table,
    move: Array,
    leader: Array,
    inside: Array,
    cyclic: bool,
    goal: Shortfall,
    ring: Array,
    rule: Array,
    first: int,
    last: int,
) -> tuple:
    nodes, free, losses = len(rule), (move == 0) & (table.to > 0), goal.loss[:, None] * jnp.array([goal.price, 1])

    def one_layer(state: tuple) -> tuple:
        layer, ring, record, rules, _ = state
        end = jnp.array([layer * (goal.mean is None), 0.0])
        known = goal.after((table.to, move), ring := ring.at[layer % len(ring), 0].set(end), layer)

        def sweep(state: tuple) -> tuple:
            old, low, rule, count, _, _ = state
            q = losses + table.mean(jnp.where(free[:, None], old[table.to], known))
            least = table.least(q[:, 0], nodes)
            better = least < q[rule, 0] * (1 - (1e-14 if cyclic else 2e-15))
            rule = jnp.where(better.at[0].set(False), table.first(q[:, 0] == least[table.state], nodes), rule)
            now = q[rule].at[0].set(end)
            if not cyclic:
                return now, low, rule, count, 0.0, (now != old).any()
            q = jnp.where(inside, jnp.inf, losses[:, 0] + table.mean(jnp.where(free, low[table.to], known[:, 0])))
            raised = jax.ops.segment_min(table.least(q, nodes), leader, nodes)[leader].at[0].set(end[0])
            gap = ((now[:, 0] - raised) / (now[:, 0] + goal.negligible)).max()
            moved = (gap > 1e-13) & ((now[:, 0] < old[:, 0]) | (raised > low)).any()
            moved |= (jnp.abs(now - old)[:, 1] > 1e-13 * (1 + now[:, 1])).any()
            return now, raised, rule, count + 1, jnp.where(count < 1000 + 10**6 // len(move), gap, jnp.inf), moved

        above = ring[(layer - 1) % len(ring)] + np.array([goal.mean is None, 0])
        above = jnp.where(layer > 0, above, 0.0 if goal.mean is None else goal.mean[:, None] * np.array([1, 0]))
        begin = above, jnp.zeros(nodes), rules[layer - first], 0, 0.0, True
        now, _, rule, _, gap, _ = jax.lax.while_loop(lambda state: state[5] & (state[4] < jnp.inf), sweep, begin)
        record, rules = record.at[layer - first].set(jnp.append(now[-1], gap)), rules.at[layer - first + 1].set(rule)
        return layer + (gap <= _MOST_GAP), ring.at[layer % len(ring)].set(now), record, rules, gap <= _MOST_GAP

    begin = first, ring, jnp.zeros((_TWIN_LAYERS, 3)), jnp.tile(rule, (_TWIN_LAYERS + 1, 1)), True
    return jax.lax.while_loop(lambda state: state[4] & (state[0] < last), one_layer, begin)[:4]


def spread(graph: Graph, changes: np.ndarray, ring: np.ndarray, rule: np.ndarray, layers: range) -> np.ndarray | None:
    """The mass that ends in each of some `layers`, or None if it cannot leave a free cycle in reasonable time.

    The [depth, nodes] `ring` holds the mass of the layers to come. The `rule` follows the sorted `changes`.
    """
    layers = layers if has_kernels() else layers[:_TWIN_LAYERS]
    changes = changes[slice(*changes[:, 0].searchsorted([layers.start, layers.stop]))]
    if has_kernels():
        arguments = ring, len(ring), rule, layers.start, layers.stop, (ended := np.empty(len(layers)))
        return ended if call("spread", ctypes.c_bool, graph.struct(), changes, len(changes), *arguments) else None
    rules = np.empty((len(layers), len(rule)), np.int32)
    for layer, now in zip(layers, rules, strict=True):
        _, node, rule[node] = changes[changes[:, 0] == layer].T
        now[:] = rule
    ring[:], (ended, sweeps) = once_on_host(_spread)(_Table.of(graph.rows), graph.move, ring, rules, np.array(layers))
    return ended if sweeps.max() < _MOST_SWEEPS else None


@jit
def _spread(
    table: _Table, move: Array, ring: jax.Array, rules: Array, layers: Array
) -> tuple[Array, tuple[Array, Array]]:
    source = table.state[table.row]

    def sweep(layer: Array, rule: Array, state: tuple) -> tuple:
        ring, count = state
        mass = ring[layer % len(ring), source] * table.probability * ((rule[source] == table.row) & (source > 0))
        return ring.at[layer % len(ring), 1:].set(0).at[(layer + move) % len(ring), table.to].add(mass), count + 1

    def one_layer(ring: jax.Array, now: tuple[Array, Array]) -> tuple:
        slot = now[0] % len(ring)
        going = lambda state: (state[0][slot, 1:].max() > 1e-24) & (state[1] < _MOST_SWEEPS)  # noqa: E731
        ring, count = jax.lax.while_loop(going, functools.partial(sweep, *now), (ring, 0))
        return ring.at[slot].set(0), (ring[slot, 0], count)

    return jax.lax.scan(one_layer, ring, (layers, rules))
