"""Pictures. Each function takes axes to draw on, and returns them."""

from rsjax.plot.curves import bound, regret, set_size
from rsjax.plot.layout import save
from rsjax.plot.look import Look
from rsjax.plot.solution import distribution, frontier, policy
from rsjax.plot.swept import scaling, sensitivity

__all__ = [
    "Look", "bound", "distribution", "frontier", "policy", "regret", "save", "scaling", "sensitivity", "set_size",
]  # fmt: skip
