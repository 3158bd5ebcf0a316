"""The operators from which the learners, the planners and the scorer are built.

Each is written for one run, and works under `jax.jit`, `jax.vmap` and `jax.grad`. On a CPU, those that can skip work
use a native kernel.
"""

from rsjax.native import backend
from rsjax.operators.counts import Counts
from rsjax.operators.induction import Induction, best_threshold
from rsjax.operators.markov import MarkovPlan, value_iteration
from rsjax.operators.outcomes import OutcomeWeights, expectation
from rsjax.operators.push import forward_push, prepare_push
from rsjax.operators.ridge import Ridge
from rsjax.operators.shortfall import backward_induction

__all__ = [
    "Counts",
    "Induction",
    "MarkovPlan",
    "OutcomeWeights",
    "Ridge",
    "backend",
    "backward_induction",
    "best_threshold",
    "expectation",
    "forward_push",
    "prepare_push",
    "value_iteration",
]
