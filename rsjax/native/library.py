"""Loading the compiled kernels, and registering them with XLA."""

import ctypes
import functools
from pathlib import Path

import jax

from rsjax.native.build import library_name

KERNELS = ("shortfall", "markov", "push", "rollout", "count", "grid_shortfall", "push_cells")
FOLDER = Path(__file__).parent


@functools.cache
def load() -> ctypes.CDLL | str:
    """The library, or the reason why there is none."""
    path = FOLDER / library_name()
    if not path.exists():
        return "they were not compiled when rsjax was installed"
    try:
        library = ctypes.CDLL(str(path))
        for name in KERNELS:
            handler = jax.ffi.pycapsule(getattr(library, f"rsjax_{name}"))
            jax.ffi.register_ffi_target(f"rsjax_{name}", handler, platform="cpu")
    except (OSError, RuntimeError) as error:
        return f"they were compiled for another system or another jaxlib ({error})"
    return library
