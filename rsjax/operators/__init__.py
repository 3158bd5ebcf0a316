"""The public parts from which the learners, the planners and the scorer are built.

Each is written for one run, and works under `jax.jit`, `jax.vmap` and `jax.grad`. Each checks the shapes of its arrays.
On a CPU, those that can skip work use a native kernel.
"""

from rsjax.native import backend
from rsjax.operators.binomial import binomial, multinomial
from rsjax.operators.induction import Induction, best_threshold
from rsjax.operators.markov import value_iteration
from rsjax.operators.outcomes import OutcomeWeights, expectation
from rsjax.operators.push import forward_push
from rsjax.operators.shortfall import backward_induction
from rsjax.operators.statistics.counts import BernsteinBonus, Counts, bernstein_bonus, hoeffding_bonus
from rsjax.operators.statistics.dirichlet import sample_dirichlet
from rsjax.operators.statistics.finite import Ranking, most_optimistic
from rsjax.operators.statistics.ridge import Ridge

__all__ = [
    "BernsteinBonus", "Counts", "Induction", "OutcomeWeights", "Ranking", "Ridge", "backend",
    "backward_induction", "bernstein_bonus", "best_threshold", "binomial", "expectation", "forward_push",
    "hoeffding_bonus", "most_optimistic", "multinomial", "sample_dirichlet", "value_iteration",
]  # fmt: skip
