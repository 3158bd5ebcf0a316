"""A policy's score: its exact regret, free of rounding errors that would pile up, or else a Monte Carlo value."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.bellman.planners import planner_for
from rsjax.bellman.planners.entropic import hinges_on_underflow
from rsjax.core import Scalar
from rsjax.core.numerics import map_in_batches, total
from rsjax.core.xla.branches import replace_if
from rsjax.mdp import MDP, Environment, Lattice, Policy, tabulate
from rsjax.mdp.rollout import play_environment
from rsjax.operators import forward_push
from rsjax.risk import Entropic, EVaR, RiskMeasure, VaR
from rsjax.sweep.episode import faults

SAMPLED_NAMES = ("monte_carlo_value", "monte_carlo_lower", "monte_carlo_upper")
_RESAMPLES = 200
_ROLLOUTS_AT_ONCE = 125


def reference_return(lattice: Lattice, risk: RiskMeasure) -> float:
    """The return from which values are measured: the nearest to 0, so that a large constant costs no precision."""
    return min(max(0.0, lattice.lowest), lattice.highest) if risk.monetary else 0.0


def score(
    mdp: MDP, risk: RiskMeasure, target: Scalar, policy: Policy, prepared: Any = None
) -> tuple[jax.Array, jax.Array]:
    """The return law of `policy`, and its regret against `target`, the optimum less the `reference_return`."""
    table, reference = tabulate(mdp, policy), reference_return(mdp.lattice, risk)
    probs, atoms = forward_push(mdp, table, prepared), jnp.asarray(mdp.lattice.atoms - reference)
    probs = probs / (mass := total(probs))
    value, size = risk.value(atoms, probs), jnp.abs(target) + total(jnp.abs(atoms) * probs)
    if type(risk) is VaR:
        # The planner has settled in float64 that no return above the optimum is admitted, however near the tie.
        value = risk._at_most(atoms, probs, target + mdp.lattice.step / 2)
    elif type(risk) in (Entropic, EVaR):

        def in_log_space() -> tuple[jax.Array, jax.Array]:
            planner: Any = planner_for(risk)
            value = planner.score(mdp, table, risk, rounded=True)
            return value - reference, size + (1 + mdp.horizon / 16) * jnp.abs(value)

        value, size = replace_if(hinges_on_underflow(mdp, table, risk, atoms, probs), in_log_space, (value, size))
    gap = target - value
    noise = max(8 * float(jnp.finfo(gap.dtype).eps), 1e-13) * size
    # More mass than rounding explains is lost when a policy takes an action that does not exist.
    whole = jnp.abs(mass - 1) <= 8 * np.finfo(np.float32).eps * (mdp.horizon + 4)
    return probs, jnp.where(whole, jnp.where(jnp.abs(gap) <= noise, 0, gap), jnp.nan)


@jax.jit
def score_menu(mdp: MDP, risk: RiskMeasure, target: Scalar, menu: Policy) -> tuple[jax.Array, jax.Array]:
    """`score` for a stack of policies. This runs once, so it takes the sparse form, which compiles faster."""
    entries = mdp.num_states * mdp.num_actions * mdp.lattice.size
    return map_in_batches(lambda policy: score(mdp, risk, target, policy), (menu,), entries)


def monte_carlo(
    world: Environment, policy: Policy, risk: RiskMeasure, key: jax.Array, rollouts: int
) -> tuple[dict[str, jax.Array], jax.Array]:
    """The measure of `rollouts` returns with its 95% percentile bootstrap interval, and the kind of any fault."""
    play_key, resample_key = jax.random.split(key)

    def play(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        trajectory, flaw = play_environment(world, policy, key, stop_early=True)
        return jnp.asarray(trajectory.so_far[-1]), flaw

    def resample(key: jax.Array) -> jax.Array:
        picks = jax.random.randint(key, (rollouts,), 0, rollouts, jnp.int32)
        return risk.value(returns, jnp.bincount(picks, length=rollouts) / rollouts)

    with jax.default_matmul_precision("highest"):
        keys = jax.random.split(play_key, rollouts)
        returns, flaws = jax.lax.map(play, keys, batch_size=_ROLLOUTS_AT_ONCE)
        returns = jnp.sort(returns)
        values = jax.lax.map(resample, jax.random.split(resample_key, _RESAMPLES))
        value = risk.value(returns, jnp.full(rollouts, 1 / rollouts))
    fault = faults.first_of(faults.play_fault(flaws, returns, faults.FINAL), faults.NOT_FINITE * ~jnp.isfinite(value))
    return dict(zip(SAMPLED_NAMES, (value, *jnp.quantile(values, jnp.array([0.025, 0.975]))), strict=True)), fault
