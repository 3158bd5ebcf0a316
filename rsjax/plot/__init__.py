"""Pictures. Each function takes axes to draw on, and returns them."""

from rsjax.plot.confidence import bound, set_size
from rsjax.plot.curves import regret
from rsjax.plot.exponents import scaling
from rsjax.plot.files import save
from rsjax.plot.look import Look
from rsjax.plot.settings import sensitivity
from rsjax.plot.solution import distribution, frontier, policy

__all__ = [
    "Look", "bound", "distribution", "frontier", "policy", "regret", "save", "scaling", "sensitivity", "set_size",
]  # fmt: skip
