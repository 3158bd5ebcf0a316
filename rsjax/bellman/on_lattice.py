"""Solving on a lattice: choosing it, refining it until the rounding is small enough, and allowing for the rest."""

import dataclasses
import math
import time

import numpy as np

from rsjax.bellman.accuracy import Accuracy, Found, noise_of, value_of
from rsjax.bellman.neutral import Neutral, plan_neutral
from rsjax.bellman.planners import planner_for
from rsjax.bellman.planners.base import Plan
from rsjax.bellman.resources import check_fits, coarsen_to_afford, coarsen_to_fit, pass_work
from rsjax.core import InputError
from rsjax.core.numerics import once_on_host
from rsjax.mdp import MDP, TablePolicy
from rsjax.mdp.reach import exact_step, is_resolved, rounding_error
from rsjax.mdp.resolution import MOST_ATOMS, round_up
from rsjax.operators.forward.host import push_on_host
from rsjax.operators.forward.particles import TrueLaw, push_points
from rsjax.risk import OCE, RiskMeasure, SpectralMeasure

NEUTRAL_METHOD = "the risk-neutral policy, which is at least as good as the planner's"
_MEAN_WEIGHTS = (1e-7, 1e-10)
_TARGET_SECONDS = 10  # About what a planner takes for the work that it aims at.


def on_affordable_lattice(mdp: MDP, risk: RiskMeasure, resolution: float | None, memory: int, policies: int = 1) -> MDP:
    """The MDP on a lattice on which its planner is affordable, and this many policies fit in `memory` bytes.

    A resolution that the user chose is kept. So is an exact lattice, unless planning on it would take too long.
    """
    planner = planner_for(risk)
    bytes_for = lambda mdp: planner.memory(mdp, risk, policies)  # noqa: E731
    if resolution is not None:
        mdp = mdp.with_resolution(resolution)
    elif mdp.lattice.automatic:
        mdp = coarsen_to_afford(mdp, *planner._affordable_work)
        if not mdp.lattice.exact and bytes_for(mdp) > memory:
            mdp = coarsen_to_fit(mdp, bytes_for, memory) or mdp
        mdp = _as_automatic(mdp)
    check_fits(mdp, bytes_for, memory)
    return mdp


def solve_on_lattice(mdp: MDP, risk: RiskMeasure, resolution: float | None, accuracy: Accuracy) -> Found:
    """The planner's policy, or the risk-neutral one if that is as good. A lattice that no user chose is refined."""
    mdp, planner = on_affordable_lattice(mdp, risk, resolution, accuracy.memory), planner_for(risk)
    if mdp.lattice.automatic and mdp.lattice.size > accuracy.first_returns and not is_resolved(mdp):
        mdp = _as_automatic(mdp.with_resolution(round_up(mdp.lattice.width / accuracy.first_returns)))
    while True:
        began = time.monotonic()
        found, (below, above), limit = once_on_host(planner.plan)(mdp, risk), rounding_error(mdp), None
        law, mean = law_on_lattice(mdp, found.policy)
        law = law if is_resolved(mdp) else push_points(mdp, found.policy)
        wanted = accuracy.width(float(found.value) if risk.monetary else mean, law)
        if not mdp.lattice.automatic or above - below <= wanted:
            break
        steps = mdp.lattice.step * wanted / (above - below), wanted / mdp.horizon  # A likely one, and a sure one.
        finer, limit = _finer(mdp, risk, steps, time.monotonic() - began, accuracy)
        if finer is None:
            break
        mdp = finer
    if not math.isfinite(found.value):
        raise InputError(
            f"{risk.spec} is {found.value} for the best policy found. Make the function finite on the returns that "
            f"can occur, which lie from {mdp.lattice.lowest:g} to {mdp.lattice.highest:g} in reward units."
        )
    neutral, method = plan_neutral(mdp), planner.method
    on_lattice = float(found.value), float(found.upper)
    best = bounded(mdp, risk, found.policy, law, mean, on_lattice, (below, above), not is_resolved(mdp))
    if mean < neutral.mean(mdp) - noise_of(mean, law) or best.lower != best.upper:
        best, method = _with_a_better_mean(best, risk, found, neutral, (below, above))
    if isinstance(risk, SpectralMeasure | OCE) and neutral.mean(mdp) < best.upper - noise_of(best.value, law):
        best = best._replace(upper=max(neutral.mean(mdp), best.value))  # None of these exceeds the mean.
    return best._replace(method=method, limit=limit if best.upper - best.lower > wanted else None)


def law_on_lattice(mdp: MDP, policy: TablePolicy) -> tuple[TrueLaw, float]:
    """The law of a table's return on the lattice, and its unrounded mean."""
    probs, mean, unfinished = push_on_host(mdp, policy)
    return TrueLaw(mdp.lattice.atoms, probs, False, unfinished, on_lattice=True), mean


def bounded(
    mdp: MDP,
    risk: RiskMeasure,
    policy: TablePolicy,
    law: TrueLaw,
    mean: float,
    on_lattice: tuple[float, float | None],
    error: tuple[float, float],
    unrounded: bool,
) -> Found:
    """A policy's certificate, from its value on the lattice and a bound on the optimum there, or None for no optimum.

    If `unrounded`, the law is that on the true rewards, and it gives the value.
    """
    value, optimum = on_lattice
    lower, upper = value, value if optimum is None else optimum
    if error[1] - error[0] > noise_of(value, law) * risk.monetary:
        lower, upper = (lower + error[0], upper + error[1]) if risk.monetary else (-math.inf, math.inf)
    if unrounded:
        value = value_of(risk, law)
        value = value if law.exact else min(max(value, lower), upper)
        lower, upper = value if law.exact else lower, value if law.exact and optimum is None else upper
    return Found(mdp, policy, law, mean, value, lower, upper, "")


def _with_a_better_mean(
    best: Found, risk: RiskMeasure, found: Plan, neutral: Neutral, error: tuple[float, float]
) -> tuple[Found, str]:
    """The first policy that is as good as the planner's: the risk-neutral one, or one that leans to the mean."""
    mdp, planner, resolved = best.mdp, planner_for(risk), is_resolved(best.mdp)
    lean = once_on_host(lambda *arguments: planner._leaning_to_the_mean(*arguments))
    for weight in (None, *_MEAN_WEIGHTS * resolved):
        policy = neutral.policy(mdp) if weight is None else lean(mdp, risk, found, best.law.probs, weight)
        if policy is None:
            break
        law, mean = law_on_lattice(mdp, policy)
        value = value_of(risk, law)
        law = law if resolved else push_points(mdp, policy)
        other = bounded(mdp, risk, policy, law, mean, (value, max(float(found.upper), value)), error, not resolved)
        noise = 1e-12 * (risk.monetary and resolved) * mdp.lattice.step + noise_of(best.value, best.law, 1e-12)
        if other.value > best.value + noise and best.lower != best.upper:
            return other, planner.method if weight else NEUTRAL_METHOD
        if other.value >= best.value - noise:
            same = best._replace(policy=policy, law=law, mean=mean) if resolved else other
            return same if mean > best.mean + noise_of(mean, law) else best, planner.method
    return best, planner.method


def _finer(
    mdp: MDP, risk: RiskMeasure, steps: tuple[float, ...], seconds: float, accuracy: Accuracy
) -> tuple[MDP | None, str | None]:
    """The MDP on a finer lattice, as near to one of `steps` as is affordable; or else None, and what rules that out."""
    planner, step, unit = planner_for(risk), mdp.lattice.step, exact_step(mdp) or 0
    seconds = min(seconds, _TARGET_SECONDS * pass_work(mdp) / min(planner._affordable_work[1], 1e10))
    limit: str | None = None
    for wanted in (wanted for wanted in steps if mdp.lattice.width < MOST_ATOMS * max(wanted, unit)):
        target = max(round_up(np.clip(wanted / 2.5, step / MOST_ATOMS, step / 2.6)), unit)
        while target < step:
            size = max(mdp.lattice.size, mdp.horizon) * step / target
            if not (
                short := accuracy.limit(2 * seconds * step / target, 128 * size if size < MOST_ATOMS else math.inf)
            ):
                finer = _as_automatic(mdp.with_resolution(target))
                if finer.lattice.step == step:  # Every reward still rounds as it did.
                    break
                if not (short := accuracy.limit(0, planner.memory(finer, risk))):
                    return finer, None
            target, limit = round_up(1.01 * target), short
    return None, limit or "method"


def _as_automatic(mdp: MDP) -> MDP:
    return mdp if mdp.lattice.automatic else mdp._with(lattice=dataclasses.replace(mdp.lattice, resolution=None))
