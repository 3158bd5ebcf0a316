"""Planning with the planner of a measure's family: in reward units, on the rewards as the MDP's lattice has them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.bellman.penalties.responses import batch_size
from rsjax.bellman.planners import planner_for
from rsjax.bellman.planners.base import Plan, Planner
from rsjax.bellman.planners.thresholds import best_cvars, shortfall_penalty
from rsjax.bellman.resources import check_fits, recursion_bytes
from rsjax.core import Array, InputError, check_memory, finite_array, is_traced, memory_budget
from rsjax.core.numerics import member, once_on_host, to_host
from rsjax.core.xla.programs import make_room_to_compile
from rsjax.mdp import MDP, ProblemLike, as_mdp
from rsjax.mdp.dominance import without_penalties
from rsjax.mdp.model import require_horizon
from rsjax.risk import CVaRMixture, RiskMeasure, parse
from rsjax.risk.base import check_tau


@once_on_host
def plan(problem: ProblemLike, risk: RiskMeasure | str) -> Plan:
    """The best policy for `risk`. `solve` adds the return's law and the effect of rounding, in the problem's units.

    With concrete arguments it works in float64, even inside `jax.jit`. The MDP and the measure's numbers can be traced,
    except for an OCE, a mixture of CVaRs or a continuous spectrum, whose searches run on the host.

    >>> from rsjax.envs.linear import zero_mean
    >>> round(float(plan(zero_mean(), "cvar:0.2").value), 6)
    -1.407335
    """
    mdp, risk = require_horizon(single(problem)), single_risk(risk)
    make_room_to_compile()
    planner = _checked_planner(mdp, risk)
    if not is_traced(mdp) and not mdp.lattice.exact and risk.monetary:
        mdp = without_penalties(mdp)
    if not is_traced(mdp, risk) and planner._uses_lattice:
        check_fits(mdp, lambda mdp: planner.memory(mdp, risk), memory_budget())
    return planner.plan(mdp, risk)


@once_on_host
def plan_stack(models: MDP, risk: RiskMeasure | str) -> Plan:
    """`plan` for every model of an `rsjax.mdp.stack`, with a leading axis on every leaf, the policy's included."""
    risk = single_risk(risk)
    if not isinstance(models, MDP) or np.ndim(models.start) != 2:
        raise InputError(f"models is {type(models).__name__} with no axis of models; pass rsjax.mdp.stack(mdps).")
    planner, count, size = _checked_planner(models, risk), len(models.start), models.lattice.size
    if not is_traced(models, risk) and planner._uses_lattice:
        pairs, table = models.num_states * models.num_actions, 2 * models.horizon * models.num_states
        table *= 8 * models.num_actions if planner._randomises else 1
        working = max(32 * pairs * size * batch_size(models), planner.memory(member(models, 0), risk))
        what = f"the policies of {count:,} models with {size:,} possible returns"
        check_memory(what, count * (table + 160) * size + working, "Use fewer models or a coarser resolution.")
    return planner._plan_stack(models, risk)


@once_on_host
def optimal_cvar(problem: ProblemLike, taus: Any) -> Array:
    """The optimal CVaR at each of `taus`, all from one recursion. It can be traced.

    >>> from rsjax.envs.linear import zero_mean
    >>> optimal_cvar(zero_mean(), [0.2, 0.7]).round(4)
    array([-1.4073, -0.5402])
    """
    mdp = require_horizon(single(problem))
    taus = jnp.asarray(taus, float) if is_traced(taus) else finite_array("taus", taus)
    check_tau(taus, "taus")
    if not is_traced(mdp):
        mdp = mdp if mdp.lattice.exact else without_penalties(mdp)
        check_fits(mdp, lambda mdp: recursion_bytes(mdp, shortfall_penalty(), 1), memory_budget())
    return best_cvars(mdp, taus)


def single(problem: ProblemLike) -> MDP:
    """The MDP of a problem, which must not be a stack."""
    mdp = as_mdp(problem)
    if np.ndim(mdp.start) != 1:
        raise InputError(f"the MDP is a stack of {len(mdp.start)} models; pick one, or use bellman.plan_stack.")
    return mdp


def concrete(problem: ProblemLike, risk: RiskMeasure) -> MDP:
    """The MDP of a problem, in NumPy, for work on the host."""
    make_room_to_compile()
    mdp = single(problem)
    if is_traced(mdp, risk):
        raise InputError("this function works on the host; inside jit or vmap, use bellman.plan and evaluate.")
    return mdp if all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(mdp)) else to_host(mdp)


def single_risk(risk: RiskMeasure | str) -> RiskMeasure:
    """The measure, which must not hold a batch of parameters."""
    risk = parse(risk)
    if type(risk).__module__.startswith("rsjax.risk"):
        for field in dataclasses.fields(risk):
            if np.ndim(value := getattr(risk, field.name)) > isinstance(risk, CVaRMixture):
                raise InputError(
                    f"{field.name} has shape {np.shape(value)}; give one number. For several, use jax.vmap or, for "
                    "CVaR values, bellman.optimal_cvar."
                )
    return risk


def _checked_planner(mdp: MDP, risk: RiskMeasure) -> Planner:
    if not (planner := planner_for(risk)).traceable and is_traced(mdp, risk):
        raise InputError(
            f"the planner for {type(risk).__name__} searches on the host, so the MDP and the measure cannot be traced. "
            "Close over them instead of passing them through jit or vmap; bellman.plan_stack plans many models."
        )
    return planner
