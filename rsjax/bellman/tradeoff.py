"""The trade between the mean and CVaR."""

import dataclasses
import heapq

import numpy as np

from rsjax.bellman.accuracy import DEFAULT_SECONDS, Accuracy, value_of
from rsjax.bellman.on_lattice import law_on_lattice, on_affordable_lattice
from rsjax.bellman.planners.thresholds import MeanCVaRPlanner
from rsjax.bellman.planning import concrete, single_risk
from rsjax.bellman.solution import find, takes_budgets
from rsjax.core import check_count
from rsjax.core.numerics import once_on_host
from rsjax.mdp import MDP, Policy, ProblemLike, Sense
from rsjax.mdp.dominance import without_penalties
from rsjax.risk import CVaR, MeanCVaR

_END_WEIGHT = 1e-7  # At each end the other objective keeps this weight, to choose among the policies that tie.


@dataclasses.dataclass(frozen=True, eq=False)
class Frontier:
    """Policies that each maximise a weighted sum of the mean and CVaR, from the best mean to the best CVaR.

    Attributes:
        tau: The tail mass of the CVaR.
        mean: [K], in the problem's own units.
        cvar: [K], likewise. If the rewards were rounded to a `resolution`, both are on that lattice.
        weight: [K]. Policy k is optimal for ``MeanCVaR(tau, weight[k])``.
        policies: The K policies.
        sense: "reward" or "cost".
        mdp: The MDP, on the lattice that was used.
    """

    tau: float
    mean: np.ndarray
    cvar: np.ndarray
    weight: np.ndarray
    policies: tuple[Policy, ...]
    sense: Sense
    mdp: MDP


def frontier(
    problem: ProblemLike,
    tau: float,
    *,
    points: int = 12,
    resolution: float | None = None,
    memory: int | str | None = None,
    tolerance: float | str | None = None,
    seconds: float = DEFAULT_SECONDS,
    progress: bool | None = None,
) -> Frontier:
    """At most `points` corners of the upper convex hull of all policies' (mean, CVaR).

    Each new weight is the one at which two neighbouring corners tie, so fewer points means that there are no more
    corners. An efficient policy that lies under the hull is not found. The other options are those of `solve`.
    Where that would plan on the true rewards, so does this, and it adds no point after `seconds`.
    """
    points, cvar = check_count("points", points, at_least=2, at_most=1000), single_risk(CVaR(tau))
    accuracy, mixed = Accuracy.of(tolerance, seconds, memory, progress), MeanCVaR(tau, 0.5)
    mdp = without_penalties(concrete(problem, cvar))
    unrounded = mdp.endless or (
        resolution is None and mdp.lattice.automatic and takes_budgets(mdp, mixed, accuracy.memory)
    )
    mdp = mdp if unrounded else on_affordable_lattice(mdp, mixed, resolution, accuracy.memory, points)
    noise, found = 1e-11 * mdp.lattice.width * (not unrounded), {}
    spans: dict[float, list[float]] = {}  # The weights between which each corner is known to be optimal.

    def corner(weight: float) -> np.ndarray:
        nonlocal noise
        if unrounded:  # Corners that lie within the brackets of each other are not told apart.
            best = find(mdp, MeanCVaR(tau, 0.0 if weight <= _END_WEIGHT else weight), resolution, accuracy)
            policy, law, noise = (
                best.policy,
                best.law,
                max(noise, (best.upper - best.lower) / 4, 1e-9 * abs(best.value)),
            )
        else:
            policy = once_on_host(MeanCVaRPlanner().plan)(mdp, MeanCVaR(tau, weight)).policy
            law = law_on_lattice(mdp, policy)[0]
        found[weight] = np.array([law.atoms @ law.probs, value_of(cvar, law)]), policy
        spans[weight] = [weight, weight]
        return found[weight][0]

    def gap(low: float, high: float) -> tuple[float, float, float]:
        return -float(np.prod(np.abs(found[low][0] - found[high][0]))), low, high

    ends = (_END_WEIGHT, 1 - _END_WEIGHT)
    if np.abs(corner(ends[0]) - corner(ends[1])).min() <= noise:
        del found[min(ends, key=lambda weight: found[weight][0].sum())]
        spans[next(iter(found))] = list(ends)
    gaps = [gap(*ends)] if len(found) == 2 else []
    while gaps and len(found) < points and not (unrounded and accuracy.limit(0, 0)):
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
