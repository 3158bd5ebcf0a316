"""Optimisation barriers, and the option under which XLA honours them."""

from typing import Any, TypeVar

import jax

T = TypeVar("T")


def materialise(tree: T) -> T:
    """The same values, computed once and stored in memory.

    This is an optimisation barrier. Without it XLA fuses a cheap-looking producer into each of its readers, and repeats
    it for every element that they read.
    """
    return jax.lax.optimization_barrier(tree)


def compile_for(lowered: Any, platform: str) -> Any:
    """Compile a lowered program so that the barriers of `materialise` hold.

    jaxlib 0.10 drops them on CPU before it fuses, which costs up to four times the time. Told to keep them, it refuses
    the few programs that have one in a very small loop, and those are compiled as usual.
    """
    if platform == "cpu" and jax.__version_info__ < (0, 11):
        try:
            return lowered.compile({"xla_disable_hlo_passes": "cse_barrier_expander"})
        except jax.errors.JaxRuntimeError as error:
            if "opt-barrier" not in str(error):
                raise
    return lowered.compile()
