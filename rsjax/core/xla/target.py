"""The platform that a program is being traced for. Tuning that serves one platform asks here."""

import contextlib
from typing import Any

import jax

_TARGET = jax.make_user_context()


def for_cpu() -> bool:
    """Whether what is traced now will run on a CPU: by `targeting`, or else by JAX's default device."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return (_TARGET.value or getattr(default, "platform", default) or jax.default_backend()) == "cpu"


def targeting(platform: str) -> contextlib.AbstractContextManager[Any]:
    """A context in which functions are traced for `platform`, which this machine need not have."""
    # JAX keeps traces apart by context. Where a CPU is all there is, one trace serves inside this context and outside.
    return _TARGET(None if platform == "cpu" == jax.default_backend() else platform)
