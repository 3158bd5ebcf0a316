"""A policy's Monte Carlo score, on a problem with no table."""

import jax
import jax.numpy as jnp

from rsjax.mdp import Environment, Policy
from rsjax.mdp.rollout import play_environment
from rsjax.risk import RiskMeasure
from rsjax.sweep.episode import faults

SAMPLED_NAMES = ("monte_carlo_value", "monte_carlo_lower", "monte_carlo_upper")
_RESAMPLES = 200
_ROLLOUTS_AT_ONCE = 125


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
