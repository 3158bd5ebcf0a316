"""The optimum on the true rewards, as narrowly as a regret needs it."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import numpy as np

from rsjax import bellman
from rsjax.bellman.accuracy import DEFAULT_SHARE, Accuracy, Found, quantile, spread_of, value_of
from rsjax.bellman.budget.refine import objective_of
from rsjax.bellman.certificates import check_consistent, name_of
from rsjax.bellman.planners import planner_for
from rsjax.bellman.planners.entropic import EntropicPlanner
from rsjax.bellman.solution import find, is_monotone
from rsjax.core import RsjaxWarning, TooLargeError, is_traced
from rsjax.core.numerics import at_step_on_host, once_on_host
from rsjax.core.user_code import user_parts
from rsjax.mdp import MDP
from rsjax.mdp.reach import rounding_error
from rsjax.operators.host_push import TrueLaw
from rsjax.referee.marks import every_sum, usual_range
from rsjax.risk import ExpectedUtility, Mean, RiskMeasure

SHARE = 0.99 * DEFAULT_SHARE  # Of the spread. The optimum's bracket aims at half of this, and a score's at the rest.
_SECONDS = 300.0
_MOST_REMEMBERED = 8
_SOLVED: dict[Any, "Solved"] = {}


class Solved(NamedTuple):
    """The best value that was found and bounds on the optimum, in reward units."""

    value: Any
    lower: Any
    upper: Any
    spread: float  # Of the best policy's return.
    scale: float  # The same in the measure's own units.
    slack: float  # An episode's error may be `SHARE` of this, however small its regret.
    usual: np.ndarray  # The answer of `usual_range` for that policy.


def solve_for_regret(mdp: MDP, risk: RiskMeasure, widest: np.ndarray, memory: int) -> Solved:
    """The solver's answer. `widest` [H + 1, 2] bounds the reward so far.

    The solver cannot be traced. A traced problem or measure gets the optimum of its lattice, widened by the rounding.
    """
    reach = float(np.ptp(widest[-1]))
    if not is_traced(mdp, risk):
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
    if isinstance(planner := planner_for(risk), EntropicPlanner):
        plan, error = planner.plan(mdp, risk, rounded=False), (0.0, 0.0)
    else:
        plan, error = bellman.plan(mdp, risk), mdp.lattice.error if risk.monetary else (0.0, np.inf)
    return like._replace(value=plan.value, lower=plan.value + error[0], upper=plan.upper + error[1])


@dataclasses.dataclass(frozen=True)
class _OfTheSpread(Accuracy):
    first_returns: float = 20_000
    reach: float = np.inf  # The width of the range of possible returns.

    def width(self, value: float, law: TrueLaw) -> float:
        return self.share * self.spread(value, law)

    def spread(self, value: float, law: TrueLaw) -> float:
        """The return's spread. If nine episodes in ten have the same return, the size of the value stands in for it."""
        return spread_of(value, law) or min(abs(value), self.reach or np.inf) or float(np.ptp(law.atoms))


@once_on_host
def _solve(mdp: MDP, risk: RiskMeasure, reach: float, memory: int) -> Solved:
    """The answer is remembered, since a study prepares each problem several times."""
    key = None if user_parts(risk) or user_parts(planner_for(risk)) else (name_of(mdp), risk.spec, memory)
    if key in _SOLVED:
        return _SOLVED[key]
    accuracy = dataclasses.replace(_OfTheSpread.of(f"{50 * SHARE}%", _SECONDS, memory), reach=reach)
    found = find(mdp := mdp.with_resolution(None), risk, None, accuracy)
    check_consistent(found, risk)
    if found.lower < found.upper and (exact := _best_on_sums(mdp, risk)) is not None:
        found = found._replace(value=exact, lower=exact, upper=exact)
    (lower, upper), law = _bounds(found, risk), found.law
    spread = accuracy.spread(found.value if risk.monetary else found.mean, law)
    sure = (law._replace(atoms=np.array([quantile(law, share)]), probs=np.ones(1)) for share in (0.05, 0.95))
    scale = spread if risk.monetary else np.ptp([value_of(risk, one) for one in sure]) or abs(found.value)
    if found.limit in ("time", "memory") and np.inf > upper - lower > 1.5 * SHARE * scale:
        raise TooLargeError(
            f"the optimum is known only to within {upper - lower:.3g}, where {1.5 * SHARE * scale:.3g} is needed to "
            f"bound the regret, since the solver ran out of {found.limit}. "
            f"{'Give more memory, or set' if found.limit == 'memory' else 'Set'} resolution to ask for the problem "
            "with rounded rewards."
        )
    slack = scale if spread_of(found.value, law) else min(scale, 2 * (upper - lower) / SHARE)
    solved = Solved(found.value, lower, upper, spread or 1.0, scale, slack, usual_range(mdp, found.policy))
    if key is not None:
        _SOLVED[key] = solved
        for oldest in list(_SOLVED)[:-_MOST_REMEMBERED]:
            del _SOLVED[oldest]
    return solved


def _best_on_sums(mdp: MDP, risk: RiskMeasure) -> float | None:
    """The exact optimum of CVaR or mean-CVaR, if the possible sums are few. Its threshold is one of the returns."""
    if (objective := objective_of(risk)) is None or (sums := every_sum(mdp)) is None:
        return None
    (tau, weight), returns, thresholds = objective, sums[-1][:, None], np.unique(sums[-1])
    if (size := mdp.probability[0].size * len(returns) * len(thresholds)) > 2e7 or size * mdp.horizon > 5e8:
        return None
    value = weight * (thresholds - np.maximum(thresholds - returns, 0) / tau) + (1 - weight) * returns
    value = np.broadcast_to(value, (mdp.num_states, *value.shape))
    for step in range(mdp.horizon)[::-1]:
        to, chance, allowed = (at_step_on_host(table, step) for table in (mdp.next_state, mdp.probability, mdp.allowed))
        totals = mdp.discount**step * mdp._rewards_at(step)[..., None] + sums[step]
        nearest = np.searchsorted((sums[step + 1, 1:] + sums[step + 1, :-1]) / 2, totals)
        q = np.einsum("sao,saokb->sakb", chance, value[to[..., None], nearest])
        value = np.where(allowed[..., None, None], q, -np.inf).max(1)
    return float((mdp.start @ value[:, 0]).max())


def _bounds(found: Found, risk: RiskMeasure) -> tuple[float, float]:
    """The solver's bounds. It has none for a utility of rounded rewards, but an increasing one can be moved."""
    lower, upper = found.lower, found.upper
    if upper == np.inf and type(risk) is ExpectedUtility and is_monotone(risk, found.mdp):
        below, above = (
            float(bellman.plan(found.mdp, ExpectedUtility(lambda x, by=error: risk.utility(x + by))).value)
            for error in rounding_error(found.mdp)
        )
        lower, upper = max(lower, below), above if np.isfinite(above) else np.inf
    return min(lower, found.value) if lower > -np.inf else found.value, max(upper, found.value)
