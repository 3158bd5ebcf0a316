"""Pictures. Each function takes axes to draw on, and returns them."""

from rsjax.plot.curves import regret
from rsjax.plot.solution import distribution, frontier, policy

__all__ = ["distribution", "frontier", "policy", "regret"]
