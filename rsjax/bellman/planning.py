"""The planner for each risk measure. They work in reward units, on the rewards as the MDP's lattice has them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.bellman.gradient import plan_by_gradient
from rsjax.bellman.markov import MarkovMeasure, plan_markov
from rsjax.bellman.responses import batch_size, member, respond, run_searches
from rsjax.bellman.searches import HUGE_PENALTY, search_oce, search_spectral
from rsjax.bellman.sizes import by_gradient, by_search, check_size, needed_bytes, search_budget
from rsjax.bellman.thresholds import ThresholdMeasure, best_cvars, plan_threshold, shortfall_penalty
from rsjax.bellman.tiles import minimise
from rsjax.core.checks import finite_array, is_traced
from rsjax.core.errors import InputError, TooLargeError
from rsjax.core.memory import format_bytes, memory_budget
from rsjax.core.node import Leaf, Node
from rsjax.core.numerics import once_on_host
from rsjax.mdp import MDP, TablePolicy
from rsjax.mdp.problem import ProblemLike, as_mdp
from rsjax.risk import OCE, CVaR, CVaRMixture, ExpectedUtility, RiskMeasure, SpectralMeasure, parse
from rsjax.risk.base import check_tau


class Plan(Node):
    """A policy and bounds on the optimum, in reward units and on the MDP's lattice.

    Attributes:
        value: The risk measure of the policy's return.
        lower: The same: no optimum is below it.
        upper: No optimum is above it. It equals `value` if the policy is optimal, and is infinite if no bound is known.
        policy: The policy.
    """

    value: Leaf
    lower: Leaf
    upper: Leaf
    policy: TablePolicy


@once_on_host
def plan(problem: ProblemLike, risk: RiskMeasure | str) -> Plan:
    """The best policy for `risk`. `solve` adds the return's law and the effect of rounding, in the problem's units.

    With concrete arguments it works in float64, even inside `jax.jit`. The MDP and the measure's numbers can be traced,
    except for an OCE, a mixture of CVaRs or a continuous spectrum, whose searches run on the host.

    >>> from rsjax.envs.linear import zero_mean
    >>> round(float(plan(zero_mean(), CVaR(0.2)).value), 6)
    -1.407335
    """
    mdp, risk = single(problem), single_risk(risk)
    if not is_traced(mdp, risk) and not isinstance(risk, MarkovMeasure):
        check_size(mdp, risk, memory_budget())
    return plan_unchecked(mdp, risk)


def can_trace(risk: RiskMeasure) -> bool:
    """Whether `plan` accepts a traced MDP, or traced parameters, for this measure."""
    return not by_search(risk)


def plan_unchecked(mdp: MDP, risk: RiskMeasure) -> Plan:
    """`plan`, for arguments that have been checked."""
    if by_search(risk):
        return jax.tree.map(lambda leaf: leaf[0], _search(jax.tree.map(lambda leaf: leaf[None], mdp), risk))
    if isinstance(risk, MarkovMeasure):
        value, upper, policy = plan_markov(mdp, risk, rounded=True)
        return Plan(value, value, upper, policy)
    if isinstance(risk, ThresholdMeasure):
        value, policy = plan_threshold(mdp, risk)
    elif isinstance(risk, ExpectedUtility):
        value, policy = _plan_utility(mdp, risk)
    else:
        value, policy = plan_by_gradient(mdp, risk)
    return Plan(value, value, np.float64(np.inf) if by_gradient(risk) else value, policy)


@once_on_host
def plan_stack(models: MDP, risk: RiskMeasure | str) -> Plan:
    """`plan` for every model of an `rsjax.mdp.stack`, with a leading axis on every leaf, the policy's included."""
    risk = single_risk(risk)
    if not isinstance(models, MDP) or np.ndim(models.start) != 2:
        raise InputError(f"models is {type(models).__name__} with no axis of models; pass rsjax.mdp.stack(mdps).")
    if not is_traced(models, risk) and not isinstance(risk, MarkovMeasure):
        _check_stack_size(models, risk)
    return _search(models, risk) if by_search(risk) else _map_models(plan_unchecked, models, risk)


@once_on_host
def optimal_cvar(problem: ProblemLike, taus: Any) -> Leaf:
    """The optimal CVaR at each of `taus`, all from one recursion. It can be traced.

    >>> from rsjax.envs.linear import zero_mean
    >>> optimal_cvar(zero_mean(), [0.2, 0.7]).round(4)
    array([-1.4073, -0.5402])
    """
    mdp, taus = single(problem), jnp.asarray(taus, float) if is_traced(taus) else finite_array("taus", taus)
    check_tau(taus, "taus")
    if not is_traced(mdp):
        check_size(mdp, CVaR(1.0), memory_budget())
    return best_cvars(mdp, taus)


def single(problem: ProblemLike) -> MDP:
    """The MDP of a problem, which must not be a stack."""
    mdp = as_mdp(problem)
    if np.ndim(mdp.start) != 1:
        raise InputError(f"the MDP is a stack of {len(mdp.start)} models; pick one, or use bellman.plan_stack.")
    return mdp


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


@jax.jit(static_argnums=0)
def _map_models(function: Callable[[MDP, Any], Any], models: MDP, argument: Any) -> Any:
    """`function` on every model. The last batch is padded, so that one batch is compiled."""
    count = len(models.start)
    batches = -(-count // (1 if isinstance(argument, RiskMeasure) and by_gradient(argument) else batch_size(models)))
    indices = np.minimum(np.arange(batches * -(-count // batches)), count - 1).reshape(batches, -1)
    results = jax.lax.map(jax.vmap(lambda index: function(member(models, index), argument)), indices)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], results)


def _check_stack_size(models: MDP, risk: RiskMeasure) -> None:
    lattice, count = models.lattice, len(models.start)
    table = models.horizon * models.num_states * lattice.size * (8 * models.num_actions if by_gradient(risk) else 1)
    working = 32 * models.num_states * models.num_actions * lattice.size * batch_size(models)
    needed = (
        2 * count * table
        + max(working, needed_bytes(member(models, 0), risk))
        + by_search(risk) * count * 160 * lattice.size
    )
    if needed > memory_budget():
        raise TooLargeError(
            f"the policies of {count:,} models with {lattice.size:,} possible returns need {format_bytes(needed)}, and "
            f"the limit is {format_bytes(memory_budget())}. Use fewer models or a coarser resolution."
        )


def _plan_utility(mdp: MDP, risk: ExpectedUtility) -> tuple[Leaf, TablePolicy]:
    """A return whose utility is NaN is avoided like one whose utility is −∞. Penalties have to stay finite."""
    penalty = -risk.utility(mdp.lattice.atoms)
    huge = HUGE_PENALTY if penalty.dtype == jnp.float64 else 1e36
    response, policy = respond(mdp, risk, jnp.clip(jnp.where(jnp.isnan(penalty), huge, penalty), -huge, huge))
    return response.value, policy


def _search(models: MDP, risk: RiskMeasure) -> Plan:
    if is_traced(models, risk):
        raise InputError(
            f"the planner for {type(risk).__name__} searches on the host, so the MDP and the measure cannot be traced. "
            "Close over them instead of passing them through jit or vmap; bellman.plan_stack plans many models."
        )
    first, count = member(models, 0), len(models.start)
    budget = search_budget(first)
    if isinstance(risk, OCE):
        searches = [search_oce(risk, models.lattice, budget) for _ in range(count)]
    else:
        assert isinstance(risk, SpectralMeasure)
        shortfalls = [_shortfall(first)] if count == 1 else np.asarray(_map_models(_shortfall, models, None))
        searches = [search_spectral(risk, models.lattice, np.asarray(curve), budget) for curve in shortfalls]
    value, upper, policy = run_searches(models, risk, searches)
    return Plan(value, value, upper, policy)


def _shortfall(mdp: MDP, _: None = None) -> Leaf:
    """The least expected shortfall below each level."""
    found = minimise(mdp, shortfall_penalty())
    columns = -found.first - np.arange(mdp.lattice.size)
    expected = found.expected if is_traced(found) else np.asarray(found.expected)
    return expected[np.clip(columns, 0, len(expected) - 1)] - np.minimum(columns, 0)
