"""The theorems' curves in a panel of `bound`, and the words that say how to read them."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from rsjax.analysis import RegretBound, RegretRate

# An agent has a colour and a marker, and each of these curves has its dashes.
CURVES: dict[str, dict[str, Any]] = {
    "regret": {"linestyle": "-", "linewidth": 2},
    "L × CDF errors": {"linestyle": "-", "linewidth": 0.7, "markerfacecolor": "white"},
    "L × set widths": {"linestyle": ":", "linewidth": 1.2, "markerfacecolor": "white"},
    "theorem's bound": {"linestyle": "--", "linewidth": 1.2},
    "rate, not a bound": {"linestyle": "-.", "linewidth": 0.7, "markerfacecolor": "white"},
}
REGRET, ERRORS, WIDTHS, BOUND, RATE = CURVES
TRIVIAL = "above K × range"
SHADE: dict[str, Any] = {"color": "0.88", "linewidth": 0, "zorder": 0}


def note_on(found: RegretBound | RegretRate | str, episodes: np.ndarray) -> str:
    """What a reader must know of a cell's theorem, at the episodes that are shown."""
    if isinstance(found, str):
        return f"no theorem applies: {found}"
    name = f"Theorem {found.theorem}"
    if isinstance(found, RegretRate):
        return f"{name} gives a rate, not a bound"
    vacuous = episodes[found.vacuous[: len(episodes)]]
    if len(vacuous) == len(episodes):
        note = f"{name} is vacuous at every episode shown"
    elif len(vacuous):
        note = f"{name} is vacuous up to episode {vacuous.max():,}"
    else:
        note = f"{name} is under K × range at every episode shown"
    return note + ", and at this radius it assumes that the set keeps the truth" * (found.probability is None)


def shade_above(ax: Axes, episodes: np.ndarray, trivial: np.ndarray) -> None:
    """Shade the part of the panel that no regret can reach, and keep the limits."""
    limits = ax.get_ylim()
    ax.fill_between(episodes, trivial, np.maximum(trivial, limits[1]), **SHADE)
    ax.set_ylim(limits)
