"""Solving a user's problem, with a certificate."""

import dataclasses

from rsjax.bellman.evaluation import evaluate
from rsjax.bellman.planning import plan
from rsjax.mdp import MDP, Distribution, TablePolicy
from rsjax.mdp.model import Sense
from rsjax.mdp.problem import ProblemLike, as_mdp
from rsjax.risk import RiskMeasure, parse


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """A policy and its certificate, in the problem's own units (rewards or costs)."""

    value: float
    lower: float | None
    upper: float | None
    policy: TablePolicy
    distribution: Distribution
    mean: float
    risk: RiskMeasure
    sense: Sense
    mdp: MDP


def solve(
    problem: ProblemLike, risk: RiskMeasure | str, *, resolution: float | None = None, memory: int | str | None = None
) -> Solution:
    """The best policy for `risk`."""
    mdp, risk = as_mdp(problem), parse(risk)
    if resolution is not None:
        mdp = mdp.with_resolution(resolution)
    found = plan(mdp, risk)
    law = evaluate(mdp, found.policy)
    sign = 1 if mdp.labels.sense == "reward" else -1
    lower, upper = sorted(sign * (float(found.value) + error) for error in mdp.lattice.error)
    mean = float(law.atoms @ law.probs)
    return Solution(sign * float(found.value), lower, upper, found.policy, law, mean, risk, mdp.labels.sense, mdp)
