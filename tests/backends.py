"""Choosing the back end within a test."""

import contextlib
import os
from unittest import mock

from rsjax import native


@contextlib.contextmanager
def using(backend):
    """The JAX forms, or the kernels even for tiny problems."""
    with (
        mock.patch.dict(os.environ, RSJAX_NATIVE=str(int(backend == "native"))),
        mock.patch.object(native, "_MOST_TINY_ENTRIES", 0 if backend == "native" else native._MOST_TINY_ENTRIES),
        native._PINNED(backend),
    ):
        assert native.backend() == backend
        yield
