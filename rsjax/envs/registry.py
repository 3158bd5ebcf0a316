"""The built-in problems by the names that commands and configuration files use."""

from collections.abc import Callable
from typing import Any

from rsjax import envs

PROBLEMS: dict[str, Callable[..., Any]] = {
    name.replace("_", "-"): getattr(envs, name) for name in envs.__all__ if name.islower() and name != "from_gymnax"
}
"""Every problem that `rsjax.envs` builds. Each takes keywords only, and one that takes `seed` generates instances."""
