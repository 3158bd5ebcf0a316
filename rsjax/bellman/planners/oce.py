"""The planner for optimised certainty equivalents."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.bellman.penalties.responses import Search
from rsjax.bellman.planners.search import Incumbent, SearchPlanner, branch_and_bound
from rsjax.bellman.planners.utility import huge_penalty
from rsjax.core import Scalar
from rsjax.mdp import MDP, Lattice
from rsjax.risk import OCE

_OCE_GAP = 1e-9


class OCEPlanner(SearchPlanner):
    """The optimum is the maximum over b of b + max_π E[u(Z − b)]. The threshold b need not lie on the lattice."""

    method = "branch and bound over thresholds"

    def _searches(self, models: MDP, risk: OCE, budget: int) -> list[Search]:
        return [_search(risk, models.lattice, budget) for _ in models.start]


def _search(risk: OCE, lattice: Lattice, budget: int) -> Search:
    best = Incumbent(lattice, budget)
    # No OCE exceeds the mean.
    (for_mean,) = yield from best.ask([lattice.highest - lattice.atoms])
    upper, gap = lattice.highest - float(for_mean.expected), max(_OCE_GAP * lattice.width, best.noise)
    root = (lattice.lowest - lattice.step, lattice.highest)
    return (yield from branch_and_bound(best, _Intervals(risk, lattice.atoms), root, upper, gap))


class _Intervals:
    """Intervals (low, high] of an OCE's threshold."""

    def __init__(self, risk: OCE, atoms: np.ndarray) -> None:
        self.risk, self.atoms = risk, atoms

    def tangent(self, cell: tuple[float, float]) -> tuple[np.ndarray, float]:
        return np.asarray(tangent_penalty(self.risk, self.atoms, *cell)), cell[1]

    def split(self, cell: tuple[float, float], value: float) -> Iterable[tuple[float, float]]:
        middle = (cell[0] + cell[1]) / 2
        return (cell[0], middle), (middle, cell[1])


@jax.jit
def tangent_penalty(risk: OCE, atoms: jax.Array, low: Scalar, high: Scalar) -> jax.Array:
    """A penalty with b + E[u(Z − b)] ≤ high − E[penalty] on (low, high], or else ≤ its own value at b = low."""
    utility, slope = jax.jvp(risk.utility, (atoms - low,), (jnp.ones_like(atoms),))
    # Any lower penalty keeps the bound valid: a slope that is not a number counts as 0.
    return jnp.minimum(jnp.where(jnp.isfinite(slope), slope, 0) * (high - low) - utility, huge_penalty(utility))
