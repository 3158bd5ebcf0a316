"""The optional C++ kernels for the CPU: loading them, and choosing between them and the JAX forms. It is private.

Operators ask which back end to use at their entry, and nothing else does.
"""

import contextlib
import ctypes
import functools
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax

from rsjax.core import PyTree, RsjaxWarning
from rsjax.core.numerics.loops import MOST_UNROLLED_STEPS
from rsjax.core.xla.tuning import for_cpu
from rsjax.native.build import library_name, source

T = TypeVar("T")

FOLDER = Path(__file__).parent
_MOST_TINY_ENTRIES = 10_000
_PINNED = jax.make_user_context()


@functools.cache
def load() -> ctypes.CDLL | str:
    """The library, or the reason why there is none."""
    path = FOLDER / library_name()
    if not path.exists():
        return "they were not compiled when rsjax was installed"
    try:
        library = ctypes.CDLL(str(path))
        for name in re.findall(r"XLA_FFI_DEFINE_HANDLER_SYMBOL\(\s*(\w+)", source()):
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    except (OSError, RuntimeError) as error:
        return f"they were compiled for another system or another jaxlib ({error})"
    return library


def backend() -> str:
    """The back end of the operators: "native" or "jax".

    It is "native" on a CPU where the kernels are compiled, unless the environment sets ``RSJAX_NATIVE=0``. Tiny
    problems, and whatever no kernel covers, use the JAX forms on either.
    """
    if not for_cpu():
        return "jax"
    return _PINNED.value or ("native" if _wanted() and not isinstance(load(), str) else "jax")


def pinned() -> contextlib.AbstractContextManager[Any]:
    """A context in which the back end stays what it is now, and is part of the key of JAX's compiled programs."""
    return _PINNED(backend())


def serves(problem: Any) -> bool:
    """Whether to use the kernels for an MDP or a task.

    A tiny problem is faster in JAX, which unrolls its steps and vectorises across runs.
    """
    return not _is_tiny(problem) and backend() == "native"


def advise(problems: list[Any]) -> None:
    """Say how to get the kernels, if they are missing and one of these MDPs would gain from them."""
    if _wanted() and not all(map(_is_tiny, problems)) and isinstance(reason := load(), str):
        warnings.warn(
            f"this sweep would run several times faster with rsjax's native kernels, but {reason}. Install a C++ "
            "compiler and run `python -m rsjax.native`, or set RSJAX_NATIVE=0 to go on without this message.",
            RsjaxWarning,
            stacklevel=4,
        )


def dispatch(kernel: Callable[..., T], definition: Callable[..., T], *arguments: PyTree) -> T:
    """``kernel(*arguments)`` on a CPU. Other devices, and derivatives, get ``definition(*arguments)``.

    Neither function may close over a traced value.
    """

    @jax.custom_jvp
    def call(*arguments: PyTree) -> T:
        return jax.lax.platform_dependent(*arguments, cpu=kernel, default=definition)

    call.defjvp(lambda primals, tangents: jax.jvp(definition, primals, tangents))
    # `custom_jvp` refuses a NumPy array that `vmap` has wrapped, so each is copied. Compiled, the copy is nothing.
    return call(*jax.tree.map(jax.numpy.array, arguments))


def _wanted() -> bool:
    switched_off = os.environ.get("RSJAX_NATIVE", "").strip().lower() in ("0", "false", "no", "off")
    return not switched_off and for_cpu()


def _is_tiny(problem: Any) -> bool:
    entries = problem.horizon * problem.num_states * problem.num_actions * problem.lattice.size
    return problem.horizon <= MOST_UNROLLED_STEPS and entries <= _MOST_TINY_ENTRIES
