"""Work that an estimator's `update` and `set_width` both need, done once an episode."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

from rsjax.core import is_traced
from rsjax.mdp import Trajectory

T = TypeVar("T")


def once_an_episode(function: Callable[..., T]) -> Callable[..., T]:
    """``function(trajectory, ...)``, which repeats its answer if it is traced again with the very same arguments.

    The compiler merges most repeated work by itself, but not loops and kernels.
    """

    @functools.wraps(function)
    def wrapped(trajectory: Trajectory, *arguments: Any) -> T:
        if not is_traced(trajectory):
            return function(trajectory, *arguments)
        leaves, structure = jax.tree.flatten(arguments)
        key = get_opaque_trace_state(), structure, [id(leaf) for leaf in leaves]
        # The answer lives as long as the trajectory, and holds the leaves so that their ids stay theirs.
        known = vars(trajectory).setdefault("_answers", {})
        if function not in known or known[function][0] != key:
            known[function] = key, leaves, function(trajectory, *arguments)
        return known[function][2]

    return wrapped
