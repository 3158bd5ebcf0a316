"""Solving on the true rewards: the mean, entropic risk, EVaR and the CVaR family, with a horizon or without."""

import numpy as np

from rsjax.bellman.accuracy import Accuracy, Found, value_of
from rsjax.bellman.budget.refine import objective_of, solve_on_budgets
from rsjax.bellman.endless.exponential import plan_exponential
from rsjax.bellman.endless.mean import is_certain, plan_endless_mean
from rsjax.bellman.endless.structure import surely_ending
from rsjax.bellman.neutral import markov, plan_neutral
from rsjax.bellman.on_lattice import law_on_lattice, on_affordable_lattice
from rsjax.bellman.planners import planner_for
from rsjax.core import InputError
from rsjax.core.numerics import once_on_host
from rsjax.mdp import MDP
from rsjax.mdp.reach import exact_step, is_resolved, reachable_returns
from rsjax.operators.forward.particles import push_points
from rsjax.risk import Entropic, EVaR, RiskMeasure


def solve_exponential(mdp: MDP, risk: RiskMeasure, resolution: float | None, accuracy: Accuracy) -> Found:
    """The mean, entropic risk or EVaR with a horizon. Only the law of the return may be on the lattice."""
    planner = planner_for(risk)
    if resolution is not None or is_resolved(mdp):
        mdp = on_affordable_lattice(mdp, risk, resolution, accuracy.memory)
    found = once_on_host(planner.plan)(mdp._with(shift=None), risk, rounded=False)  # type: ignore[call-arg]
    if is_resolved(mdp):
        law, mean = law_on_lattice(mdp, found.policy)
    else:
        law = push_points(mdp, found.policy)
        mean = float(law.atoms @ law.probs)
    value, upper = float(found.value), float(found.upper)
    limit = "method" if upper - value > accuracy.width(value, law) else None
    return Found(mdp, found.policy, law, mean, value, value, upper, planner.method, limit)


def has_two_returns(mdp: MDP) -> bool:
    """Whether an episode can only succeed or fail. The best mean is then best for every monotone measure."""
    if (step := exact_step(mdp)) is None:
        return False
    lowest, highest = reachable_returns(mdp)
    return highest - lowest < 1.5 * step


def solve_two_returns(mdp: MDP, risk: RiskMeasure) -> Found:
    """The answer for an MDP that `has_two_returns`."""
    neutral = plan_neutral(mdp)
    value = value_of(risk, law := push_points(mdp, neutral.policy(mdp)))
    method = "a recursion over states, since there are only two returns"
    return Found(mdp, neutral.policy(mdp), law, neutral.mean(mdp), value, value, value, method)


def solve_endless(mdp: MDP, risk: RiskMeasure, accuracy: Accuracy) -> Found:
    """The best policy with no horizon. With no discount either, it is the best of those that surely end."""
    if type(risk) not in (Entropic, EVaR) and objective_of(risk) is None:
        raise InputError(
            f"with no horizon, {risk.spec} cannot be optimised; give a horizon, or use mean, cvar, mean-cvar, entropic "
            "or evar."
        )
    ending = surely_ending(mdp)
    neutral = plan_endless_mean(ending)
    certain = is_certain(ending, neutral) and getattr(risk, "aversion", 1) > 0
    if not certain and (objective := objective_of(risk)) and objective.weight:
        return solve_on_budgets(ending, neutral, risk, accuracy)._replace(mdp=mdp)
    law, mean = push_points(ending, neutral.policy(mdp), to_go=neutral.value[0]), neutral.mean(mdp)
    if not isinstance(risk, Entropic | EVaR) or certain or vars(risk) in ({"aversion": 0}, {"tau": 1}):
        return Found(mdp, neutral.policy(mdp), law, mean, mean, mean, mean, "policy iteration")
    width = accuracy.width(mean, law) or 1e-9
    actions, value, lower, upper = plan_exponential(ending, neutral, risk, width, accuracy)
    if not np.array_equal(actions, neutral.action):
        law = push_points(ending, markov(mdp, actions), to_go=neutral.value[0])
        mean = float(law.atoms @ law.probs)
    if law.exact and upper > lower:
        value = lower = value_of(risk, law)
    limit = accuracy.limit(0, 0) or "method" if not upper - lower <= accuracy.width(value, law) else None
    return Found(mdp, markov(mdp, actions), law, mean, value, lower, upper, planner_for(risk).method, limit)
