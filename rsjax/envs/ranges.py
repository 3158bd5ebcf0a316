"""The ranges that an environment states for its rewards and returns."""

from typing import Any

import numpy as np

from rsjax.core import InputError
from rsjax.core.user_code import is_array


def checked_range(name: str, bounds: Any, *, finite: bool = False) -> tuple[float, float]:
    """`bounds` as (low, high)."""
    listed = list(bounds) if isinstance(bounds, tuple | list) or (is_array(bounds) and np.ndim(bounds)) else []
    numeric = len(listed) == 2 and all(is_array(x) and not np.ndim(x) and not isinstance(x, bool) for x in listed)
    if not numeric or not listed[0] <= listed[1] or (finite and not np.isfinite(listed).all()):
        raise InputError(f"{name} is {bounds!r}; give (low, high){', finite and' * finite} with low at most high.")
    return float(listed[0]), float(listed[1])
