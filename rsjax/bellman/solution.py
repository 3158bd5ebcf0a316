"""Solving and scoring on a user's problem: in its own units, and with the effect of rounding in the bounds."""

import dataclasses
import math

import numpy as np

from rsjax.bellman.evaluation import as_planned, evaluate
from rsjax.bellman.planners import planner_for
from rsjax.bellman.planners.entropic import EntropicPlanner
from rsjax.bellman.planning import single, single_risk
from rsjax.bellman.resources import check_fits, coarsen_to_afford, coarsen_to_fit
from rsjax.core import InputError, Scalar, is_traced, memory_budget
from rsjax.core.numerics import once_on_host
from rsjax.mdp import MDP, Distribution, Policy, ProblemLike, Sense, TablePolicy, tabulate
from rsjax.operators.forward.host import push_on_host
from rsjax.risk import Mean, RiskMeasure


@dataclasses.dataclass(frozen=True)
class Score:
    """A policy's risk, in the problem's own units. Its true risk lies between `lower` and `upper`.

    All three agree unless the rewards were rounded. A bound that is not known is None.
    """

    value: float
    lower: float | None
    upper: float | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """A policy and its certificate, in the problem's own units: rewards, or costs if `sense` is "cost".

    Attributes:
        value: The risk of the policy's return. It is on the lattice, except for the mean, entropic risk and EVaR.
        lower: The optimum and the policy's true risk are at least this. None if no bound is known.
        upper: They are at most this. None if no bound is known.
        policy: The policy. It acts on the sum of the discounted rewards as the lattice has them.
        distribution: The law of its return, on the lattice.
        mean: The mean of its return, without rounding.
        risk: The measure that was optimised.
        sense: "reward" or "cost".
        mdp: The MDP, on the lattice that was used.
    """

    value: float
    lower: float | None
    upper: float | None
    policy: TablePolicy
    distribution: Distribution
    mean: float
    risk: RiskMeasure
    sense: Sense
    mdp: MDP

    @property
    def exact(self) -> bool:
        """Whether the policy is known to be optimal, and `value` to be the optimum."""
        return self.lower is not None and self.lower == self.upper

    @property
    def method(self) -> str:
        """How the policy was found, in words."""
        return planner_for(self.risk).method

    def __repr__(self) -> str:
        lower, upper = ("unknown" if bound is None else f"{bound:.8g}" for bound in (self.lower, self.upper))
        certificate = "optimal" if self.exact else f"optimum from {lower} to {upper}"
        if planner_for(self.risk)._uses_lattice and not (self.exact or self.mdp.lattice.exact):
            certificate += f" at resolution {self.mdp.lattice.step:g}"
        return f"Solution({self.risk.spec} {self.sense} {self.value:.8g}, {certificate}, mean {self.mean:.8g})"


def solve(
    problem: ProblemLike, risk: RiskMeasure | str, *, resolution: float | None = None, memory: int | str | None = None
) -> Solution:
    """The best policy for `risk`, the law of its return, and bounds on the optimum.

    Args:
        problem: An MDP or a problem.
        risk: A measure, or its SPEC.
        resolution: Round the discounted rewards to multiples of this. By default the MDP's own lattice is used; one
            that the library chose is made coarser if this planner needs that.
        memory: The most memory for arrays, in bytes or as "2GB". By default half of the machine's.

    Raises:
        TooLargeError: Before anything large is allocated, with a resolution that would fit.

    >>> from rsjax.envs.linear import zero_mean
    >>> solution = solve(zero_mean(), "cvar:0.2")
    >>> round(solution.value, 6), solution.exact
    (-1.407335, True)
    """
    risk = single_risk(risk)
    mdp, planner = on_affordable_lattice(problem, risk, resolution, memory), planner_for(risk)
    if isinstance(planner, EntropicPlanner):  # It can work on the unrounded rewards.
        found = once_on_host(planner.plan)(mdp, risk, rounded=False)
        bounds = _in_units(mdp, found.value, found.lower, found.upper)
    else:
        found = once_on_host(planner.plan)(mdp, risk)
        bounds = _allow_for_rounding(mdp, risk, found.value, found.upper)
    if not math.isfinite(bounds.value):
        raise InputError(
            f"{risk.spec} is {bounds.value} for the best policy found. Make the function finite on the returns that "
            f"can occur, which lie from {mdp.lattice.lowest:g} to {mdp.lattice.highest:g} in reward units."
        )
    probs, mean = push_on_host(mdp, policy := found.policy)
    sense = mdp.labels.sense
    law = Distribution(mdp.lattice.atoms, probs).in_sense(sense)
    mean = mean if sense == "reward" else 0.0 - mean
    return Solution(bounds.value, bounds.lower, bounds.upper, policy, law, mean, risk, sense, mdp)


def on_affordable_lattice(
    problem: ProblemLike, risk: RiskMeasure, resolution: float | None, memory: int | str | None, policies: int = 1
) -> MDP:
    """The MDP on a lattice on which its planner is affordable, and this many policies fit in `memory`.

    A resolution that the user chose is kept. So is an exact lattice, unless planning on it would take too long.
    """
    mdp, budget, planner = _concrete(problem, risk), memory_budget(memory), planner_for(risk)
    bytes_for = lambda mdp: planner.memory(mdp, risk, policies)  # noqa: E731
    if resolution is not None:
        mdp = mdp.with_resolution(resolution)
    elif mdp.lattice.automatic:
        mdp = coarsen_to_afford(mdp, *planner._affordable_work)
        if not mdp.lattice.exact and bytes_for(mdp) > budget:
            mdp = coarsen_to_fit(mdp, bytes_for, budget) or mdp
    check_fits(mdp, bytes_for, budget)
    return mdp


def score(problem: ProblemLike, policy: Policy, risk: RiskMeasure | str) -> Score:
    """The risk of any policy's return.

    The mean of any policy, and the entropic risk and EVaR of a Markov policy, use the unrounded rewards. Everything
    else uses the lattice that the policy was planned on, with the rounding in the bounds.
    """
    risk = single_risk(risk)
    mdp, planner = as_planned(_concrete(problem, risk), policy), planner_for(risk)
    if isinstance(policy, TablePolicy) and policy.is_markov and isinstance(planner, EntropicPlanner):
        # Evaluating with no rewards costs little, and checks that the policy takes only actions that exist.
        evaluate(
            mdp._with(reward=0 * mdp.reward, terminal_reward=None).with_resolution(None),
            TablePolicy(policy.blocks, policy.offset, policy.num_actions),
        )
        value = once_on_host(planner.score)(mdp, policy, risk, rounded=False)
        return _in_units(mdp, value, value, value)
    value = risk(evaluate(mdp, policy).in_sense("reward"))
    if isinstance(risk, Mean) and not mdp.lattice.exact:
        value = push_on_host(mdp, once_on_host(tabulate)(mdp, policy)).mean
        return _in_units(mdp, value, value, value)
    return _allow_for_rounding(mdp, risk, value, value)


def _concrete(problem: ProblemLike, risk: RiskMeasure) -> MDP:
    mdp = single(problem)
    if is_traced(mdp, risk):
        raise InputError("this function works on the host; inside jit or vmap, use bellman.plan and evaluate.")
    return mdp


def _allow_for_rounding(mdp: MDP, risk: RiskMeasure, value: Scalar, upper: Scalar) -> Score:
    """Bounds on the truth from a value and an upper bound on the lattice."""
    if not (risk.monetary or mdp.lattice.exact):
        return _in_units(mdp, value, -math.inf, math.inf)
    return _in_units(mdp, value, value + mdp.lattice.error[0], upper + mdp.lattice.error[1])


def _in_units(mdp: MDP, value: Scalar, lower: Scalar, upper: Scalar) -> Score:
    if mdp.labels.sense == "cost":
        value, lower, upper = -value, -upper, -lower
    return Score(float(value) + 0.0, *(float(bound) + 0.0 if np.isfinite(bound) else None for bound in (lower, upper)))
