"""The trade between the mean and CVaR."""

import dataclasses
import heapq

import numpy as np

from rsjax.bellman.planners.thresholds import MeanCVaRPlanner
from rsjax.bellman.planning import single_risk
from rsjax.bellman.solution import on_affordable_lattice
from rsjax.core import check_count
from rsjax.core.numerics import once_on_host
from rsjax.mdp import MDP, Distribution, ProblemLike, Sense, TablePolicy
from rsjax.operators.forward.host import push_on_host
from rsjax.risk import CVaR, MeanCVaR

_END_WEIGHT = 1e-7  # At each end the other objective keeps this weight, to choose among the policies that tie.


@dataclasses.dataclass(frozen=True, eq=False)
class Frontier:
    """Policies that each maximise a weighted sum of the mean and CVaR, from the best mean to the best CVaR.

    Attributes:
        tau: The level of the CVaR.
        mean: [K], on the lattice and in the problem's own units.
        cvar: [K], likewise. The true figures differ from these by at most ``mdp.lattice.error``.
        weight: [K]. Policy k is optimal for ``MeanCVaR(tau, weight[k])``.
        policies: The K policies.
        sense: "reward" or "cost".
        mdp: The MDP, on the lattice that was used.
    """

    tau: float
    mean: np.ndarray
    cvar: np.ndarray
    weight: np.ndarray
    policies: tuple[TablePolicy, ...]
    sense: Sense
    mdp: MDP


def frontier(
    problem: ProblemLike,
    tau: float,
    *,
    points: int = 12,
    resolution: float | None = None,
    memory: int | str | None = None,
) -> Frontier:
    """At most `points` corners of the upper convex hull of all policies' (mean, CVaR).

    Each new weight is the one at which two neighbouring corners tie, so fewer points means that there are no more
    corners. An efficient policy that lies under the hull is not found. The other options are those of `solve`.
    """
    points, cvar = check_count("points", points, at_least=2, at_most=1000), single_risk(CVaR(tau))
    mdp = on_affordable_lattice(problem, MeanCVaR(tau, 0.5), resolution, memory, points)
    noise, found = 1e-11 * mdp.lattice.width, {}
    spans: dict[float, list[float]] = {}  # The weights between which each corner is known to be optimal.

    def corner(weight: float) -> np.ndarray:
        policy = once_on_host(MeanCVaRPlanner().plan)(mdp, MeanCVaR(tau, weight)).policy
        law = Distribution(mdp.lattice.atoms, push_on_host(mdp, policy).probs)
        found[weight] = np.array([law.atoms @ law.probs, cvar(law)]), policy
        spans[weight] = [weight, weight]
        return found[weight][0]

    def gap(low: float, high: float) -> tuple[float, float, float]:
        return -float(np.prod(np.abs(found[low][0] - found[high][0]))), low, high

    ends = (_END_WEIGHT, 1 - _END_WEIGHT)
    if np.abs(corner(ends[0]) - corner(ends[1])).min() <= noise:
        del found[min(ends, key=lambda weight: found[weight][0].sum())]
        spans[next(iter(found))] = list(ends)
    gaps = [gap(*ends)] if len(found) == 2 else []
    while gaps and len(found) < points:
        _, low, high = heapq.heappop(gaps)
        lost, gained = np.abs(found[high][0] - found[low][0])
        if min(lost, gained) <= noise or not low < (weight := lost / (lost + gained)) < high:
            continue
        if (corner(weight) - found[low][0]) @ [1 - weight, weight] <= noise:
            del found[weight]
            spans[low][1] = spans[high][0] = weight
            continue
        heapq.heappush(gaps, gap(low, weight))
        heapq.heappush(gaps, gap(weight, high))

    weights, sense = sorted(found), mdp.labels.sense
    means, cvars = np.array([found[weight][0] for weight in weights]).T * (1 if sense == "reward" else -1) + 0.0
    shown = np.array([_shortest_between(*spans[weight]) for weight in weights])
    return Frontier(float(tau), means, cvars, shown, tuple(found[weight][1] for weight in weights), sense, mdp)


def _shortest_between(low: float, high: float) -> float:
    """The midpoint, with as few decimals as keep it well inside."""
    middle = (low + high) / 2
    return next((w for digits in range(1, 13) if abs((w := round(middle, digits)) - middle) < (high - low) / 4), middle)
