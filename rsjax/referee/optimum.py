"""The optimum on the true rewards, as narrowly as a regret needs it."""

import dataclasses
import itertools
import warnings
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from rsjax import bellman
from rsjax.bellman.planners import markov_planner, planner_for
from rsjax.bellman.solvers import choose
from rsjax.bellman.solvers.base import DEFAULT_SHARE, Accuracy, Request, name_of, quantile, spread_of, value_of
from rsjax.core import RsjaxWarning, Scalar, TooLargeError, is_traced
from rsjax.core.numerics import once_on_host
from rsjax.core.user_code import user_parts
from rsjax.mdp import MDP, Policy
from rsjax.operators.host_push import Push, TrueDistribution
from rsjax.risk import Mean, RiskMeasure
from rsjax.risk.base import as_it_is_now

SHARE = 0.99 * DEFAULT_SHARE  # Of the spread. The optimum's bracket aims at half of this, and a score's at the rest.
_SECONDS = 300.0
_MOST_REMEMBERED = 8
_SOLVED: dict[Hashable, "Solved"] = {}


class Solved(NamedTuple):
    """The best value that was found and bounds on the optimum, in reward units."""

    value: Scalar
    lower: Scalar
    upper: Scalar
    spread: float  # Of the best policy's return.
    scale: float  # The same in the measure's own units.
    slack: float  # An episode's error may be `SHARE` of this, however small its regret.
    usual: np.ndarray  # The answer of `_usual_range` for that policy.


def solve_for_regret(mdp: MDP, risk: RiskMeasure, widest: np.ndarray, memory: int) -> Solved:
    """The solver's answer. `widest` [H + 1, 2] bounds the reward so far.

    The solver cannot be traced. A traced problem or measure gets the optimum of its lattice, widened by the rounding.
    """
    reach = float(np.ptp(widest[-1]))
    if not is_traced(mdp, risk):
        with as_it_is_now(risk):
            solved = _solve(mdp, risk, reach, memory)
        if np.inf > (width := solved.upper - solved.lower) > 2 * SHARE * solved.scale:
            message = (
                f"the solver knows the optimum of {risk.spec} only to within {width:.3g}, and has no method that does "
                "better. An episode's regret_error may then exceed 2% of the return's spread."
            )
            warnings.warn(message, RsjaxWarning, stacklevel=2)
        return solved
    spread = reach / 8 or 1.0
    like = Solved(0, 0, 0, spread, spread, spread, widest) if is_traced(mdp) else _solve(mdp, Mean(), reach, memory)
    if planner := markov_planner(risk):
        plan, error = planner.plan(mdp, risk, rounded=False), (0.0, 0.0)
    else:
        plan, error = bellman.plan(mdp, risk), mdp.lattice.error if risk.monetary else (0.0, np.inf)
    return like._replace(value=plan.value, lower=plan.value + error[0], upper=plan.upper + error[1])


@dataclasses.dataclass(frozen=True)
class _OfTheSpread(Accuracy):
    reach: float = np.inf  # The width of the range of possible returns.

    def width(self, value: float, returns: TrueDistribution) -> float:
        return self.share * self.spread(value, returns)

    def spread(self, value: float, returns: TrueDistribution) -> float:
        """The return's spread. If nine episodes in ten have the same return, the size of the value stands in for it."""
        return spread_of(value, returns) or min(abs(value), self.reach or np.inf) or float(np.ptp(returns.atoms))


@once_on_host
def _solve(mdp: MDP, risk: RiskMeasure, reach: float, memory: int) -> Solved:
    """The answer is remembered, since a study prepares each problem several times."""
    key = None if user_parts(risk) or user_parts(planner_for(risk)) else (name_of(mdp), risk.spec, memory)
    if key in _SOLVED:
        return _SOLVED[key]
    accuracy = dataclasses.replace(_OfTheSpread.of(f"{50 * SHARE}%", _SECONDS, memory), reach=reach)
    found = choose(Request.of(mdp := mdp.with_resolution(None), risk, accuracy)).optimum()
    lower = min(found.lower, found.value) if found.lower > -np.inf else found.value
    upper, returns = max(found.upper, found.value), found.distribution
    spread = accuracy.spread(found.value if risk.monetary else found.mean, returns)
    sure = (returns._replace(atoms=np.array([quantile(returns, share)]), probs=np.ones(1)) for share in (0.05, 0.95))
    scale = spread if risk.monetary else np.ptp([value_of(risk, one) for one in sure]) or abs(found.value)
    if found.limit in ("time", "memory") and np.inf > upper - lower > 1.5 * SHARE * scale:
        raise TooLargeError(
            f"the optimum is known only to within {upper - lower:.3g}, where {1.5 * SHARE * scale:.3g} is needed to "
            f"bound the regret, since the solver ran out of {found.limit}. "
            f"{'Give more memory, or set' if found.limit == 'memory' else 'Set'} resolution to ask for the problem "
            "with rounded rewards."
        )
    slack = scale if spread_of(found.value, returns) else min(scale, 2 * (upper - lower) / SHARE)
    solved = Solved(found.value, lower, upper, spread or 1.0, scale, slack, _usual_range(mdp, found.policy))
    if key is not None:
        _SOLVED[key] = solved
        for oldest in list(_SOLVED)[:-_MOST_REMEMBERED]:
            del _SOLVED[oldest]
    return solved


def _usual_range(mdp: MDP, policy: Policy) -> np.ndarray:
    """[H + 1, 2]: the 5% and the 95% quantile of the reward so far, in the episodes that are still going on."""
    push, ends = Push(mdp, policy, effort=0.02), np.zeros((mdp.horizon + 1, 2))
    for step, _ in enumerate(itertools.chain(push, ["after the last step"])):
        order = np.argsort(push.points.so_far)
        if len(mass := push.points.mass[order].cumsum()):
            ends[step:] = push.points.so_far[order][np.searchsorted(mass, mass[-1] * np.array([0.05, 0.95]))]
    return ends
