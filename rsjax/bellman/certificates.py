"""What is done with every answer before a user sees it: the safety net, the warnings, and the user's units."""

import math
import warnings
from typing import Any

import jax
import numpy as np

from rsjax.bellman.accuracy import Accuracy, Found
from rsjax.core import RsjaxWarning
from rsjax.core.numerics import digest
from rsjax.mdp import MDP, BudgetPolicy
from rsjax.risk import RiskMeasure

_ADVICE = {
    "time": "time ran out. Allow more seconds",
    "memory": "memory ran out. Allow more of it",
    "method": "refining does not narrow it, as with rewards of very different sizes or a loop that costs very little",
}


def check_consistent(found: Found, risk: RiskMeasure) -> None:
    """Raise if a value lies outside its own bracket or a law's mass is not 1. Only a bug can cause either."""
    law, value = found.law, found.value
    noise, mass = 1e-7 * (abs(value) + np.abs(law.atoms) @ law.probs), law.probs.sum()
    if not found.lower - noise <= value <= found.upper + noise:
        fault = f"the value {value:.10g} lies outside its own bounds, {found.lower:.10g} and {found.upper:.10g}"
    elif not abs(mass - 1) <= 1e-4 * min(found.mdp.horizon, 10):
        fault = f"the probabilities of the return sum to {mass:.10g}"
    else:
        return
    raise ArithmeticError(
        f"for {risk.spec}, {fault}. If the measure, its planner or the MDP's arrays are your own, check them. "
        "Otherwise this is a bug in rsjax: please report it."
    )


def warn_of_limit(found: Found, risk: RiskMeasure, accuracy: Accuracy) -> None:
    """Say so if the bracket is wider than was asked."""
    if found.limit:
        wanted, width = accuracy.width(found.value, found.law), found.upper - found.lower
        what = f"is {width:.3g} wide, where {wanted:.3g} was wanted" if math.isfinite(width) else "is open"
        warnings.warn(f"the bracket for {risk.spec} {what}: {_ADVICE[found.limit]}.", RsjaxWarning, stacklevel=3)


def in_units(mdp: MDP, value: float, lower: float, upper: float) -> tuple[float, float | None, float | None]:
    """A value and its bounds as rewards or as costs. A bound that is not known becomes None."""
    lower, upper = min(lower, value), max(upper, value)  # `check_consistent` allows them to cross by rounding.
    if mdp.labels.sense == "cost":
        value, lower, upper = -value, -upper, -lower
    low, high = (float(bound) + 0.0 if math.isfinite(bound) else None for bound in (lower, upper))
    return float(value) + 0.0, low, high


def with_certificate(found: Found, risk: RiskMeasure) -> Any:
    """The policy. One that acts on the true rewards keeps its bracket, which cannot be had from its runs alone."""
    if not isinstance(found.policy, BudgetPolicy):
        return found.policy
    return found.policy.replace(certificate=(name_of(found.mdp), risk.spec, float(found.lower), float(found.upper)))


def certified_bounds(mdp: MDP, policy: BudgetPolicy, risk: RiskMeasure) -> tuple[float, float]:
    """The policy's bracket, if it was proved for this MDP and this measure."""
    if policy.certificate is None or tuple(policy.certificate[:2]) != (name_of(mdp), risk.spec):
        return -math.inf, math.inf
    return policy.certificate[2], policy.certificate[3]


def name_of(mdp: MDP) -> str:
    """A hash of the true problem, whatever its lattice."""
    parts = jax.tree.leaves(mdp._with(shift=None))
    return digest(*(np.ascontiguousarray(part).tobytes() for part in (*parts, mdp.horizon, mdp.discount)))
