"""`score`: the risk of any policy on a user's problem, in its own units and with bounds."""

import dataclasses
import math
import warnings
from typing import Any

import numpy as np

from rsjax.bellman.accuracy import Accuracy, Found, value_of
from rsjax.bellman.budget.refine import objective_of, solve_on_budgets
from rsjax.bellman.certificates import certified_bounds, check_consistent, in_units, warn_of_limit
from rsjax.bellman.evaluation import as_planned, check_mass, checked_table, needs_true_rewards, true_law
from rsjax.bellman.neutral import plan_neutral
from rsjax.bellman.on_lattice import bounded, law_on_lattice
from rsjax.bellman.planners import planner_for
from rsjax.bellman.planners.entropic import EntropicPlanner, hinges_on_underflow
from rsjax.bellman.planning import concrete, single_risk
from rsjax.bellman.without_lattice import solve_endless
from rsjax.core import RsjaxWarning, check_memory
from rsjax.core.numerics import once_on_host
from rsjax.mdp import MDP, BudgetPolicy, EndlessPolicy, Policy, ProblemLike, TablePolicy, tabulate
from rsjax.mdp.dominance import without_penalties
from rsjax.mdp.horizon import MOST_STEPS
from rsjax.mdp.reach import rounding_error
from rsjax.operators.forward.particles import TrueLaw
from rsjax.risk import Entropic, EVaR, Mean, RiskMeasure


@dataclasses.dataclass(frozen=True)
class Score:
    """A policy's risk, in the problem's own units. Its true risk lies between `lower` and `upper`.

    All three agree if the value is exact. A bound that is not known is None.
    """

    value: float
    lower: float | None
    upper: float | None


def score(problem: ProblemLike, policy: Policy, risk: RiskMeasure | str) -> Score:
    """The risk of any policy's return.

    A Markov policy's mean, entropic risk and EVaR use the true rewards, and so does its CVaR if the lattice is too
    coarse for them. A `BudgetPolicy` has bounds if its law is exact, or if it was planned for this problem and
    measure, and a `GridPolicy` only if its law is exact. Everything else uses the lattice that the policy was planned
    on, with the rounding in the bounds.
    """
    risk, accuracy = single_risk(risk), Accuracy.of()
    mdp = concrete(problem, risk)
    markov = isinstance(policy, TablePolicy | EndlessPolicy) and policy.is_markov
    exponential, unrounded = isinstance(planner_for(risk), EntropicPlanner), needs_true_rewards(mdp, policy)
    if markov and (exponential or (unrounded and objective_of(risk))):
        found = _score_markov(mdp, policy, risk, accuracy)
    elif unrounded and (mdp.endless or not isinstance(policy, TablePolicy)):
        found = _score_by_law(mdp, policy, risk, true_law(mdp, policy))
    else:
        found = _score_on_lattice(mdp, policy, risk, unrounded)
    check_consistent(found, risk)
    warn_of_limit(found, risk, accuracy)
    return Score(*in_units(mdp, found.value, found.lower, found.upper))


def _score_markov(mdp: MDP, policy: Any, risk: RiskMeasure, accuracy: Accuracy) -> Found:
    """Solve the problem in which the policy is the only choice."""
    law = true_law(mdp, policy, effort=0.05)  # This also checks the policy.
    if law.exact and not mdp.endless and not isinstance(planner_for(risk), EntropicPlanner):
        return _score_by_law(mdp, policy, risk, law)
    if isinstance(policy, EndlessPolicy):
        rules = np.asarray(policy.rules)
    else:
        rules = np.concatenate([np.asarray(block)[:, :, 0] for block in policy.blocks])
    rules = rules[:1] if (rules == rules[0]).all() else rules
    if mdp.endless and len(rules) > 1:
        if mdp.discount == 1 or (steps := int(math.log(1e-13) / math.log(mdp.discount)) + 1) > MOST_STEPS:
            return _score_by_law(mdp, policy, risk, true_law(mdp, policy))
        mdp, rules = mdp._with(horizon=steps), rules[np.minimum(np.arange(steps), len(rules) - 1)]
    chain = _following(mdp, rules)
    if mdp.endless:
        return solve_endless(chain, risk, accuracy)
    if not isinstance(planner := planner_for(risk), EntropicPlanner):
        return solve_on_budgets(chain, plan_neutral(chain), risk, accuracy)
    only = TablePolicy.markov(np.broadcast_to(chain.allowed.argmax(-1), (mdp.horizon, mdp.num_states)))
    value = float(once_on_host(planner.score)(chain, only, risk, rounded=False))
    return Found(mdp, policy, law, value, value, value, value, "")


def _following(mdp: MDP, rules: np.ndarray) -> MDP:
    """The MDP whose states have only what the [T, S] actions or [T, S, A] probabilities do. It has no lattice."""
    if rules.ndim == 2:
        taken = rules[..., None] == np.arange(mdp.num_actions)
        # A state that is never reached may have a rule for an action that it lacks.
        taken = np.where((taken & mdp.allowed).any(-1, keepdims=True), taken, mdp.allowed)
        return mdp._with(allowed=taken, shift=None)
    shape = (max(len(rules), len(mdp.probability)), *mdp.probability.shape[1:])
    check_memory("the outcomes of a policy that randomises", 24 * math.prod(shape), "Use a shorter horizon.")
    tables = {"next_state": mdp.next_state, "probability": rules[..., None] * mdp.probability, "reward": mdp.reward}
    joined = {name: np.broadcast_to(table, shape).reshape(*shape[:2], 1, -1) for name, table in tables.items()}
    return mdp._with(**joined, allowed=np.ones((1, mdp.num_states, 1), bool), shift=None)


def _score_by_law(mdp: MDP, policy: Policy, risk: RiskMeasure, law: TrueLaw) -> Found:
    value, lower, upper = value_of(risk, law), -math.inf, math.inf
    if law.exact and not (isinstance(risk, Entropic | EVaR) and mdp.endless):
        lower = upper = value
    elif isinstance(risk, Entropic | EVaR):
        _warn_of_tail(risk)
    elif isinstance(policy, BudgetPolicy):
        lower, upper = certified_bounds(without_penalties(mdp), policy, risk)
    return Found(mdp, policy, law, value, min(max(value, lower), upper), lower, upper, "")


def _score_on_lattice(given: MDP, policy: Policy, risk: RiskMeasure, unrounded: bool) -> Found:
    mdp = as_planned(given, policy)
    truth = true_law(given, policy) if unrounded else None  # That checks the policy too.
    table = once_on_host(tabulate)(mdp, policy) if unrounded else checked_table(mdp, policy)
    (law, mean), planner = law_on_lattice(mdp, table), planner_for(risk)
    check_mass(law.probs)
    if isinstance(risk, Mean):
        return Found(mdp, policy, law, mean, mean, mean, mean, "")
    value = value_of(risk, law)
    if once_on_host(hinges_on_underflow)(mdp._with(shift=None), table, risk, law.atoms, law.probs):
        if isinstance(planner, EntropicPlanner):
            entries = mdp.lattice.size * mdp.probability[0].size / (1 if table.randomised else mdp.num_actions)
            check_memory(f"the recursion for {risk.spec}", 40 * entries, "Use a coarser resolution.")
            value = float(once_on_host(planner.score)(mdp, table, risk, rounded=False))
            return Found(mdp, policy, law, mean, value, value, value, "")
        if law.probs[law.probs > 0].min() < 1e-200:
            _warn_of_tail(risk)
            return Found(mdp, policy, law, mean, value, -math.inf, math.inf, "")
    return bounded(mdp, risk, table, truth or law, mean, (value, None), rounding_error(mdp), truth is not None)


def _warn_of_tail(risk: RiskMeasure) -> None:
    message = (
        f"{risk.spec} depends on returns that are too rare for this policy's law to hold; its score may be far off."
    )
    warnings.warn(message, RsjaxWarning, stacklevel=4)
