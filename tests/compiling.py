"""How hard XLA optimises the tests' programs, most of which run for milliseconds."""

import contextlib

import jax
from jax._src import compiler

from rsjax.core.xla.compiling import BRIEF_OPTIONS

# XLA splits a program into 32 parts to compile them side by side, which is more work in all, and the cores are busy.
_QUICK = BRIEF_OPTIONS | {"xla_cpu_parallel_codegen_split_count": 1, "xla_llvm_disable_expensive_passes": True}
OPTIONS = {
    "quick": _QUICK,
    "light": _QUICK | {"xla_backend_optimization_level": 1},
    "full": {},
}

_effort = jax.make_user_context("light")
"""JAX keys its caches by this, so that a test never gets a program that was compiled with another effort."""


def install():
    """JAX has no switch for the code generator, so the options are added where it gathers them."""
    gather = compiler.get_compile_options

    def with_effort(*arguments, env_options_overrides=None, **others):
        options = OPTIONS[_effort.value] | (env_options_overrides or {})
        return gather(*arguments, env_options_overrides=options, **others)

    compiler.get_compile_options = with_effort


@contextlib.contextmanager
def effort(name):
    """Compile with these `OPTIONS`, in every thread."""
    before = _effort.get_global()
    _effort.set_global(name)
    try:
        yield
    finally:
        _effort.set_global(before)
