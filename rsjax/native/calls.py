"""How a kernel is called. Each operator passes its arrays in the order in which `src/binding.cc` reads them.

The two kernels that play a `CompactPolicy` in an MDP have their calls here, since they begin with the same arrays.
Those types belong to a package above this one.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

Shape = jax.ShapeDtypeStruct


def call(name: str, arrays: Sequence[ArrayLike], results: Sequence[Shape], **attributes: Any) -> Sequence[jax.Array]:
    """The results of a kernel. Under `jax.vmap`, an array that the runs share is passed once."""
    return jax.ffi.ffi_call(f"rsjax_{name}", results, vmap_method="expand_dims")(*arrays, **attributes)


def typed(dtype: DTypeLike, *arrays: ArrayLike | None) -> list[jax.Array]:
    """The arrays in the type that a kernel reads. An empty one stands for None."""
    return [jnp.zeros(0, dtype) if array is None else jnp.asarray(array, dtype) for array in arrays]


def push(mdp: Any, compact: Any) -> jax.Array:
    """The distribution of the return."""
    return call("push", _policy_in_world(mdp, compact), [Shape((mdp.lattice.size,), jnp.result_type(float))])[0]


def rollout(mdp: Any, compact: Any, words: jax.Array) -> tuple[jax.Array, ...]:
    """The states, actions, shifts and levels of the episode that the key with these words gives."""
    lengths = mdp.horizon + 1, mdp.horizon, mdp.horizon, mdp.horizon + 1
    return tuple(call("rollout", [*_policy_in_world(mdp, compact), words], [Shape((n,), np.int32) for n in lengths]))


def _policy_in_world(mdp: Any, compact: Any) -> list[jax.Array]:
    offset, *tables = typed(np.int32, compact.offset, compact.ends, compact.tails, mdp.next_state, mdp.shift)
    heads = compact.heads if all(head.dtype == np.int8 for head in compact.heads) else typed(np.int32, *compact.heads)
    return [offset, mdp.probability.astype(float), *tables, mdp.start.astype(float), *heads]
