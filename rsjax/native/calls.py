"""The calls of the kernels. Each passes its arrays in the order in which `src/binding.cc` reads them.

The models, MDPs and policies that they take belong to packages above this one, so their types are not named here.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from rsjax.core import Array
from rsjax.core.numerics import tie_tolerance

Shape = jax.ShapeDtypeStruct


def shortfall(
    model: Any,
    bonus: Array,
    allowed: Array,
    start: Array,
    first: Sequence[int],
    top: Sequence[int],
    tables: Sequence[Shape],
    proper: bool,
) -> tuple[jax.Array, Any, jax.Array, jax.Array, Any]:
    """The start's shortfall, the heads, ends and tails of the policy's `tables`, and Q.

    Q comes from a second call, which skips nothing. XLA drops that call where Q is not read.
    """
    real, rows = bonus.dtype, Shape((len(top), len(start)), np.int32)
    arguments = [*_model(model, real), bonus, allowed, start.astype(real), _integers(first), _integers(top)]
    results = [Shape(tables[0].shape[2:], real), rows, rows, *tables]
    q = [Shape((*table.shape[:2], allowed.shape[-1], table.shape[2]), real) for table in tables]
    attributes = {"span": np.int32(model.span), "proper": proper, "tolerance": tie_tolerance(real)}
    expected, ends, tails, *heads = _call("shortfall", arguments, results, **attributes)
    with_q = _call("shortfall", arguments, [*results, *q], **attributes)
    return expected, tuple(heads), ends, tails, tuple(with_q[len(results) :])


def markov(
    model: Any,
    bonus: Array,
    allowed: Array,
    aversion: Array | None,
    *,
    by_step: Sequence[np.ndarray],
    unit: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """V at the first step, the actions [H, S] and Q. `by_step` is the least reward, and the bounds on what remains."""
    real, shape = bonus.dtype, (len(by_step[0]), *allowed.shape[1:])
    arguments = [*_model(model, real), bonus, allowed, *(_optional(array, real) for array in (*by_step, aversion))]
    results = [Shape(shape[1:2], real), Shape(shape[:2], np.int32)]
    attributes = {"span": np.int32(model.span), "unit": float(unit), "tolerance": tie_tolerance(real)}
    value, actions = _call("markov", arguments, results, **attributes)
    return value, actions, _call("markov", arguments, [*results, Shape(shape, real)], **attributes)[-1]


def push(mdp: Any, compact: Any) -> jax.Array:
    """The distribution of the return."""
    return _call("push", _policy_in_world(mdp, compact), [Shape((mdp.lattice.size,), jnp.result_type(float))])[0]


def grid_shortfall(
    model: Any, bonus: Array, allowed: Array, worth: Array, grid: Any, *, columns: int, tangent: int
) -> tuple[jax.Array, jax.Array]:
    """V at the first step, [S, columns], and the actions [H, S, columns]."""
    real, (_, states, actions) = bonus.dtype, allowed.shape
    numbers = (
        _optional(part, real)
        for part in (model.reward, worth, grid.centre, grid.highest, grid.spacing, grid.bend, grid.steepest)
    )
    results = [
        Shape((states, columns), real),
        Shape((len(worth), states, columns), np.int8 if actions < 128 else np.int32),
    ]
    arguments = [*_model(model, real), bonus, allowed, *numbers]
    value, table = _call("grid_shortfall", arguments, results, tangent=np.int32(tangent), tolerance=tie_tolerance(real))
    return value, table


def push_cells(mdp: Any, counter: Any, rules: Any) -> jax.Array:
    """The fields of the cells, as [5, K]."""
    real, table = jnp.result_type(float), rules.table
    last = np.zeros(mdp.num_states) if mdp.terminal_reward is None else mdp.discount * mdp.terminal_reward
    worth = mdp.discount ** np.arange(mdp.horizon, dtype=np.float64)
    numbers = counter.marks, mdp.probability, mdp.reward, mdp.start, worth, last, rules.origin, rules.density
    table = table.astype(real if table.ndim == 4 else np.int8 if table.dtype == np.int8 else np.int32)
    arguments = [*(_optional(part, real) for part in numbers), _integers(mdp.next_state), table]
    return _call("push_cells", arguments, [Shape((5, counter.marks.shape[1]), real)], exact=counter.exact)[0]


def rollout(mdp: Any, compact: Any, draws: jax.Array) -> tuple[jax.Array, ...]:
    """The states, actions, shifts and levels of one episode."""
    lengths = mdp.horizon + 1, mdp.horizon, mdp.horizon, mdp.horizon + 1
    return tuple(_call("rollout", [*_policy_in_world(mdp, compact), draws], [Shape((n,), np.int32) for n in lengths]))


def count(counts: Any, states: Array, actions: Array, shifts: Array) -> Any:
    """The counts with one more episode, updated in place."""
    tables = {name: table for name in ("count", "code") if (table := getattr(counts, name)) is not None}
    call = jax.ffi.ffi_call(
        "rsjax_count",
        [Shape(table.shape, np.int32) for table in tables.values()],
        vmap_method="broadcast_all",
        input_output_aliases={1 + index: index for index in range(len(tables))},
    )
    arguments = _integers(actions), counts.count, _optional(counts.code, np.int32), _integers(states), _integers(shifts)
    return counts.replace(**dict(zip(tables, call(*arguments, span=np.int32(counts.span)), strict=True)))


def _call(name: str, arguments: Sequence[Any], results: Sequence[Shape], **attributes: Any) -> Sequence[jax.Array]:
    return jax.ffi.ffi_call(f"rsjax_{name}", results, vmap_method="expand_dims")(*arguments, **attributes)


def _integers(array: ArrayLike) -> jax.Array:
    return jnp.asarray(array, np.int32)


def _optional(array: ArrayLike | None, dtype: DTypeLike) -> jax.Array:
    return jnp.zeros(0, dtype) if array is None else jnp.asarray(array, dtype)


def _model(model: Any, real: DTypeLike) -> list[jax.Array]:
    weight = model.weight.astype(real if jnp.issubdtype(model.weight.dtype, jnp.floating) else np.int32)
    return [weight, _optional(model.code, np.int32), _optional(model.divisor, real), _optional(model.radius, real)]


def _policy_in_world(mdp: Any, compact: Any) -> list[jax.Array]:
    narrow = all(head.dtype == np.int8 for head in compact.heads)
    return [
        _integers(compact.offset),
        mdp.probability.astype(float),
        _optional(compact.ends, np.int32),
        _optional(compact.tails, np.int32),
        _integers(mdp.next_state),
        _integers(mdp.shift),
        mdp.start.astype(float),
        *(head if narrow else _integers(head) for head in compact.heads),
    ]
