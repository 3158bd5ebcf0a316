"""Pictures. Each function takes axes to draw on, and returns them."""

from rsjax.plot.confidence import bound, set_size
from rsjax.plot.curves import regret
from rsjax.plot.solution import distribution, frontier, policy

__all__ = ["bound", "distribution", "frontier", "policy", "regret", "set_size"]
