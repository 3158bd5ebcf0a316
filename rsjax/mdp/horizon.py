"""Horizons: a number of steps, or `math.inf` for an episode that goes on until a terminal state or for ever."""

import math
from typing import Any

from rsjax.core import check_count

MOST_STEPS = 100_000


def check_horizon(horizon: Any) -> int:
    """Require a number of steps, or infinity, which is returned as it is."""
    if isinstance(horizon, float) and horizon == math.inf:
        return math.inf  # type: ignore[return-value]  # Only the code that asks `MDP.endless` ever meets it.
    return check_count("horizon", horizon, at_most=MOST_STEPS)
