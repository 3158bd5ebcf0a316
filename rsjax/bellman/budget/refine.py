"""Solving for CVaR or mean-CVaR on the true rewards: finer and wider grids, until the bracket is narrow enough."""

import functools
import math
import time
from collections.abc import Generator
from typing import Any

import jax
import numpy as np

from rsjax.bellman.accuracy import CLOSED, Accuracy, Found, noise_of, quantile, scale_of, value_of
from rsjax.bellman.budget.recursion import STEP_WORK, Bracket, BudgetGrid, Objective, Pass
from rsjax.bellman.neutral import Neutral, markov
from rsjax.core import check_memory
from rsjax.mdp import MDP
from rsjax.mdp.reach import exact_step
from rsjax.operators.forward.particles import TrueLaw, push_points
from rsjax.risk import CVaR, CVaRMixture, Mean, MeanCVaR, RiskMeasure
from rsjax.risk.cvar import FiniteMixture

METHOD = "a recursion over state and budget, on the true rewards"

# Work is counted in outcomes times grid points. Work that is cheap goes on past the tolerance, down to _FINE.
_FIRST_WORK, _CHEAP_WORK, _FINE = 1e8, 1.5e9, 1e-3
_FEWEST_POINTS, _MOST_FIRST_POINTS, _MOST_POINTS = 64, 2048, 2**20


def objective_of(risk: RiskMeasure) -> Objective | None:
    """The measure as a weight on one CVaR and the rest on the mean, if it is that."""
    if not isinstance(risk, FiniteMixture) or type(risk) not in (Mean, CVaR, MeanCVaR, CVaRMixture):
        return None
    with jax.enable_x64(True):
        taus, weights = map(np.asarray, risk.mixture())
    tail = (taus < 1) & (weights > 0)
    objective = Objective(float(taus[tail].min(initial=1)), float(weights[tail].sum()))
    return objective if len(set(taus[tail])) < 2 else None


def solve_on_budgets(mdp: MDP, neutral: Neutral, risk: RiskMeasure, accuracy: Accuracy) -> Found:
    """The best policy that the refinement finds, or the risk-neutral one if that is as good."""
    objective, best_mean = objective_of(risk), neutral.mean(mdp)
    assert objective is not None
    law_of = functools.partial(push_points, mdp, to_go=neutral.value[0])
    plain = law_of(neutral.policy(mdp), effort=0.2)
    estimate = value_of(risk, plain)
    if not objective.weight or (plain.exact and estimate >= best_mean - noise_of(best_mean, plain)):
        return Found(mdp, neutral.policy(mdp), plain, best_mean, best_mean, best_mean, best_mean, METHOD)
    passes, wanted = _refine(mdp, neutral, objective, plain, estimate, accuracy), None
    while True:  # The width that is wanted follows the best policy's spread, which may be far below the neutral one's.
        with jax.enable_x64(True):
            (runs, lower, upper, _), grid, limit, more = passes.send(wanted)
        policy: Any = markov(mdp, np.reshape(runs.action, runs.edge.shape)) if runs.is_markov else runs
        law = law_of(policy)
        value, mean = value_of(risk, law), float(law.atoms @ law.probs)
        if not more or upper - lower <= (wanted := accuracy.width(min(max(value, lower), upper), law)):
            break
    if not plain.exact and (value - (upper - lower) < estimate <= upper):
        estimate = value_of(risk, plain := law_of(neutral.policy(mdp)))
    # An estimate above the optimum is less accurate than the bracket, and so cannot tell the two policies apart.
    if max(value, lower) - noise_of(value, plain) <= estimate and (plain.exact or estimate <= upper):
        if not plain.exact and mdp.allowed.sum(-1).max() > 1:  # The lower bound must be this policy's own.
            only = mdp._with(allowed=neutral.action[..., None] == np.arange(mdp.num_actions))
            with jax.enable_x64(True):
                lower = Pass(only, neutral, objective, grid, 0.0, accuracy).bracket().lower
        policy, law, value, mean = neutral.policy(mdp), plain, estimate, best_mean
    value, lower = (value, value) if law.exact else (min(max(value, lower), upper), lower)
    if abs(upper - lower) <= _closed(value, plain, grid):
        lower = upper = value
    limit = None if upper - lower <= accuracy.width(value, law) else limit or "method"
    return Found(mdp, policy, law, mean, value, lower, upper, METHOD, limit)


def _closed(value: float, law: TrueLaw, grid: BudgetGrid) -> float:
    """The width at which a bracket counts as exact."""
    return max(noise_of(value, law), 10 * CLOSED * grid.spacing * grid.aligned)


def _refine(
    mdp: MDP, neutral: Neutral, objective: Objective, plain: TrueLaw, estimate: float, accuracy: Accuracy
) -> Generator[tuple[Bracket, BudgetGrid, str | None, bool], Any, None]:
    """The best bracket, its last grid, what stopped the search short, and whether it can go on.

    It goes on when it is sent a narrower width. `plain` is the risk-neutral law.
    """
    mean, scale = neutral.mean(mdp), scale_of(estimate, plain)
    unit, work = exact_step(mdp), _work(mdp)
    points = int(np.clip(2 ** np.floor(np.log2(_FIRST_WORK / work)), _FEWEST_POINTS, _MOST_FIRST_POINTS))
    while points > _FEWEST_POINTS and _bytes(mdp, points) > accuracy.memory:
        points //= 2
    check_memory("the coarsest grid of budgets", _bytes(mdp, points), "Allow more memory.", budget=accuracy.memory)
    wanted = accuracy.width(estimate, plain)
    shortfall = plain.atoms, np.append(0, (plain.probs.cumsum()[:-1] * np.diff(plain.atoms)).cumsum())
    low, high = _window(mdp, objective.tau, plain, shortfall, min(wanted, 2 * scale / points))
    best, gap, widened, spent, failures = None, math.inf, False, 0.0, 0
    most = math.inf
    while True:
        grid, began = _grid(low, high, points, unit), time.monotonic()
        nudge = CLOSED / 10 if grid.aligned else 0.05 * min(4 / grid.points, wanted / (scale or 1))
        found = (recursion := Pass(mdp, neutral, objective, grid, nudge, accuracy)).bracket()
        seconds, spent = time.monotonic() - began, spent + work * grid.points + STEP_WORK * recursion.steps
        upper = min(found.upper, mean, math.inf if best is None else best.upper)
        best = (found if best is None or found.lower >= best.lower else best)._replace(upper=upper)
        wanted, margin = min(most, accuracy.width(best.lower, plain)), recursion.noise_margin()
        cheap = spent + 4 * work * grid.points <= _CHEAP_WORK
        aim = (
            min(wanted, _closed(best.lower, plain, grid) if grid.aligned else _FINE * min(scale, high - low))
            if cheap
            else wanted
        )
        if not grid.aligned and best.upper - best.lower > max(aim, 1.5 * margin) and margin < wanted:
            best = best._replace(upper=min(upper, recursion.interpolated_upper()))
        gap, before = best.upper - best.lower, gap
        failures = (failures + 1) * (gap > 0.95 * before)
        if gap <= max(_closed(best.lower, plain, grid), wanted if failures > 1 else aim):
            most = wanted = yield best, grid, None, gap > _closed(best.lower, plain, grid)
        # The window holds the bracket open if the spacing cannot account for it, or if a finer one gained little.
        wider = grid.aligned or (not widened if gap > 0.7 * before else 4 * margin < min(gap, 4 * wanted))
        growth = 1 if wider and not grid.aligned and 4 * margin < gap else 4 if cheap else 2
        limit = accuracy.limit(growth * seconds, _bytes(mdp, points := growth * grid.points))
        if limit or failures > 4 or points > _MOST_POINTS:
            yield best, grid, limit, False
        if grid.aligned:
            low, high = (points - 8) * grid.spacing * np.array([low, high]) / (high - low)
        elif wider:
            low, high = 2 * low, 2 * high
        elif before == math.inf:  # The best policy's tail is often much thinner than the risk-neutral one's.
            low = max(low, _window(mdp, objective.tau, plain, found.shortfall, min(wanted, gap / growth**2))[0])
        widened = wider


def _window(
    mdp: MDP, tau: float, plain: TrueLaw, shortfall: tuple[np.ndarray, np.ndarray], error: float
) -> tuple[float, float]:
    """The budgets that a grid should cover, so that what lies beyond them widens the bracket by well under `error`.

    This is a guess, which decides how narrow the bracket is and never whether it holds. A budget falls below the
    window through good luck or, under a discount, by waiting. What is then lost is the shortfall at the edge.
    """
    mean, (thresholds, values) = float(plain.atoms @ plain.probs), shortfall
    best = (thresholds - values / tau).argmax()
    first, value = min(thresholds[best] - mean, 0), min(thresholds[best] - values[best] / tau - mean, 0)
    budgets = np.unique(np.append(thresholds - mean, max(value, -1e300) * 1.2 ** np.arange(-20, 60)))
    budgets = budgets[budgets >= thresholds[0] - mean]
    values = np.interp(mean + budgets, thresholds, values)
    luck = 2 * (1 - np.interp(mean + first - budgets, plain.atoms, plain.probs.cumsum(), left=0))
    reach = np.maximum(luck, (mdp.discount < 1) * first / np.minimum(budgets, first - 1e-300))
    costly = np.flatnonzero((np.minimum(reach, 1) * values > 0.1 * tau * error) | (budgets >= first))
    edge = min(budgets[max(costly.min(initial=len(budgets)) - 1, 0)], value)
    low = min(1.1 * float(edge), -1e-9 * abs(mean) - 1e-300)
    return low, max(1.1 * (quantile(plain, 0.998) - mean), -low / 8)


def _grid(low: float, high: float, points: int, unit: float | None) -> BudgetGrid:
    """A grid over the window. It takes the rewards' common step if that needs at most four times the points."""
    if unit is not None and (needed := (high - low) / unit + 7) <= 4 * points:
        points = max(2 ** math.ceil(math.log2(needed)), _FEWEST_POINTS)
        return BudgetGrid(unit, math.floor((points - 7) * low / (high - low)) - 3, points, True)
    spacing = float(high - low) / (points - 7)
    return BudgetGrid(spacing, math.floor(low / spacing) - 3, points, False)


def _work(mdp: MDP) -> float:
    """The work of one pass for each point of the grid."""
    steps = min(mdp.horizon, 5 / (1 - mdp.discount) if mdp.discount < 1 else 300 if mdp.endless else math.inf)
    return steps * float(np.count_nonzero(mdp.probability[0]) + 8 * mdp.num_states * mdp.num_actions)


def _bytes(mdp: MDP, points: int) -> float:
    """The rows of one step, the tables of outcomes, and two policies of a few runs for each step and state."""
    steps = 1 if mdp.endless else mdp.horizon
    return 8 * mdp.num_states * (points * (2 * mdp.num_actions + 24) + 12 * steps) + 160 * mdp.probability[0].size
