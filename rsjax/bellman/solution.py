"""`solve`: the best policy for a user's problem, in its own units, with bounds on the optimum."""

import dataclasses
import math
import warnings

import numpy as np

from rsjax.bellman.accuracy import DEFAULT_SECONDS, Accuracy, Found
from rsjax.bellman.budget.refine import objective_of, solve_on_budgets
from rsjax.bellman.certificates import check_consistent, in_units, warn_of_limit, with_certificate
from rsjax.bellman.neutral import plan_neutral
from rsjax.bellman.on_lattice import solve_on_lattice
from rsjax.bellman.planners import planner_for
from rsjax.bellman.planners.entropic import EntropicPlanner
from rsjax.bellman.planners.spectral import MixturePlanner
from rsjax.bellman.planners.thresholds import CVaRPlanner
from rsjax.bellman.planning import concrete, single_risk
from rsjax.bellman.resources import pass_work
from rsjax.bellman.without_lattice import has_two_returns, solve_endless, solve_exponential, solve_two_returns
from rsjax.core import RsjaxWarning
from rsjax.mdp import MDP, BudgetPolicy, Distribution, EndlessPolicy, ProblemLike, Sense, TablePolicy
from rsjax.mdp.dominance import without_penalties
from rsjax.mdp.reach import is_exact, is_resolved
from rsjax.risk import ExpectedUtility, RiskMeasure

_QUICK_WORK = 1e10  # With a tolerance, an exact lattice is used only if it is this cheap.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """A policy and its certificate, in the problem's own units: rewards, or costs if `sense` is "cost".

    Attributes:
        value: The risk of the policy's return. If the rewards were rounded to a `resolution` it is on that lattice,
            except for the mean, entropic risk and EVaR.
        lower: The optimum and the policy's true risk are at least this. None if no bound is known.
        upper: They are at most this. None if no bound is known.
        policy: A `TablePolicy`, which acts on the rewards as the lattice has them; a `BudgetPolicy`, which acts on the
            true ones; or, for a Markov policy with no horizon, an `EndlessPolicy`.
        distribution: The law of its return, as `rsjax.evaluate` gives it.
        mean: The mean of its return, without rounding.
        risk: The measure that was optimised.
        sense: "reward" or "cost".
        mdp: The MDP, on the lattice that was used, and without the actions that a huge penalty forbids.
        method: How the policy was found, in words.
        limit: None if the bracket is as narrow as was asked. Otherwise what ran out: "time", "memory" or "method".
        unfinished: The probability of not having reached a terminal state at the horizon. None if the problem has no
            terminal state or no horizon.
        rounded: Whether the law of the return, or the reward so far on which the policy acts, has rounded rewards.
    """

    value: float
    lower: float | None
    upper: float | None
    policy: TablePolicy | BudgetPolicy | EndlessPolicy
    distribution: Distribution
    mean: float
    risk: RiskMeasure
    sense: Sense
    mdp: MDP
    method: str = ""
    limit: str | None = None
    unfinished: float | None = None
    rounded: bool = False

    @property
    def exact(self) -> bool:
        """Whether the policy is known to be optimal, and `value` to be the optimum."""
        return self.lower is not None and self.lower == self.upper

    def __repr__(self) -> str:
        lower, upper = ("unknown" if bound is None else f"{bound:.8g}" for bound in (self.lower, self.upper))
        certificate = "optimal" if self.exact else f"optimum from {lower} to {upper}"
        if planner_for(self.risk)._uses_lattice and self.rounded and not self.exact:
            certificate += f" at resolution {self.mdp.lattice.step:g}"
        certificate += f", limited by {self.limit}" if self.limit else ""
        return f"Solution({self.risk.spec} {self.sense} {self.value:.8g}, {certificate}, mean {self.mean:.8g})"


def solve(
    problem: ProblemLike,
    risk: RiskMeasure | str,
    *,
    resolution: float | None = None,
    memory: int | str | None = None,
    tolerance: float | str | None = None,
    seconds: float = DEFAULT_SECONDS,
    progress: bool | None = None,
) -> Solution:
    """The best policy for `risk`, the law of its return, and bounds on the optimum.

    The answer is exact where that is affordable. Otherwise it is refined until its bracket is within `tolerance`. The
    policy is never worse than the risk-neutral one, and of policies that tie it prefers the better mean.

    Args:
        problem: An MDP or a problem. Its horizon may be `math.inf`.
        risk: A measure, or its SPEC.
        resolution: Round the discounted rewards to multiples of this, and refine nothing.
        memory: The most memory for arrays, in bytes or as "2GB". By default half of the machine's.
        tolerance: The widest bracket that will do: a number in the problem's units, or a share such as "0.5%" of the
            value or of the return's spread, whichever is larger. By default "2%".
        seconds: No refinement is begun that would end later than this. The first pass always runs.
        progress: Whether to show a progress bar. By default, in a terminal or a notebook.

    Raises:
        TooLargeError: Before anything large is allocated, with a resolution that would fit.

    >>> from rsjax.envs.linear import zero_mean
    >>> solution = solve(zero_mean(), "cvar:0.2")
    >>> round(solution.value, 6), solution.exact
    (-1.407335, True)
    """
    risk, accuracy = single_risk(risk), Accuracy.of(tolerance, seconds, memory, progress)
    found = find(concrete(problem, risk), risk, resolution, accuracy, tolerance is not None)
    check_consistent(found, risk)
    warn_of_limit(found, risk, accuracy)
    mdp, sense = found.mdp, found.mdp.labels.sense
    unfinished = found.law.unfinished if mdp.terminal.any() and not mdp.endless else None
    _warn_of_idling(mdp, risk, unfinished or 0)
    value, lower, upper = in_units(mdp, found.value, found.lower, found.upper)
    law, mean = Distribution(*found.law[:2]).in_sense(sense), in_units(mdp, *[found.mean] * 3)[0]
    policy = with_certificate(found, risk)
    on_lattice = found.law.on_lattice or (isinstance(policy, TablePolicy) and not policy.is_markov)
    notes = found.method, found.limit, unfinished, on_lattice and not mdp.lattice.exact
    return Solution(value, lower, upper, policy, law, mean, risk, sense, mdp, *notes)


def find(mdp: MDP, risk: RiskMeasure, resolution: float | None, accuracy: Accuracy, hurried: bool = False) -> Found:
    """The answer of the solver that suits the problem and the measure, in reward units."""
    if mdp.endless:
        return solve_endless(mdp if resolution is None else mdp.with_resolution(resolution), risk, accuracy)
    monotone = is_monotone(risk, mdp)
    lighter = without_penalties(mdp) if monotone or not mdp.lattice.exact else mdp
    if isinstance(planner_for(risk), EntropicPlanner):
        return solve_exponential(lighter, risk, resolution, accuracy)
    if resolution is None and lighter.lattice.automatic:
        large = lighter.horizon * lighter.probability[0].size > 1e7
        if monotone and (large or not is_resolved(lighter)) and has_two_returns(lighter):
            return solve_two_returns(lighter, risk)
        if takes_budgets(lighter, risk, accuracy.memory, hurried):
            return solve_on_budgets(lighter, plan_neutral(lighter), risk, accuracy)
    found = solve_on_lattice(lighter, risk, resolution, accuracy)
    return found if monotone or lighter is mdp else found._replace(upper=math.inf)


def takes_budgets(mdp: MDP, risk: RiskMeasure, memory: int, hurried: bool = False) -> bool:
    """Whether to plan on the true rewards: the measure allows it, and the exact lattice is out of reach."""
    planner = planner_for(risk)
    if objective_of(risk) is None or not isinstance(planner, CVaRPlanner | MixturePlanner):
        return False
    if not is_exact(mdp):
        return True
    most = _QUICK_WORK if hurried else planner._affordable_work[0]
    return pass_work(mdp) > most or planner.memory(mdp, risk) > memory


def is_monotone(risk: RiskMeasure, mdp: MDP) -> bool:
    """Whether more reward is never worse. A utility is tried on the lattice and on returns of every size."""
    if not isinstance(risk, ExpectedUtility):
        return risk.monetary
    low, high, sizes = mdp.lattice.lowest, mdp.lattice.highest, np.geomspace(1e-9, 1e300, 40_000)
    returns = np.unique(np.concatenate([np.linspace(low, high, 10_001), sizes, -sizes]).clip(low, high))
    utility = np.nan_to_num(risk._utility_on_host(returns), nan=-1e300).clip(-1e300, 1e300)
    return bool((np.diff(utility) >= -1e-12 * np.abs(utility[1:])).all())


def _warn_of_idling(mdp: MDP, risk: RiskMeasure, unfinished: float) -> None:
    """Where steps only cost, a horizon caps the cost of never arriving, which can then beat trying."""
    if unfinished <= 0.1:
        return
    going_on = mdp.reward[(mdp.probability > 0) & ~mdp.terminal[mdp.next_state]]
    if going_on.max(initial=0) > 0 or not going_on.any():
        return
    arriving = mdp._with(reward=0 * mdp.reward, terminal_reward=1.0 * mdp.terminal, discount=1.0)
    if unfinished > (least := 1 - plan_neutral(arriving).mean(mdp)) + 0.1:
        warnings.warn(
            f"the best policy for {risk.spec} prefers never to arrive: it reaches no terminal state within the horizon "
            f"with probability {unfinished:.3g}, where {max(least, 0):.3g} is possible. If those states are goals, use "
            "the horizon inf, or charge a terminal cost for not arriving.",
            RsjaxWarning,
            stacklevel=3,
        )
