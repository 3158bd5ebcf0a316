"""The optional C++ kernels for the CPU, and the choice between them and the JAX forms. It is private."""

from rsjax.native.select import advise, backend, dispatch, pinned, serves

__all__ = ["advise", "backend", "dispatch", "pinned", "serves"]
