"""Scoring a policy by sampled episodes, for problems with no table."""

import jax
import jax.numpy as jnp

from rsjax.mdp import MDP, Environment, Policy, rollout
from rsjax.risk import RiskMeasure

NAMES = ("monte_carlo_value", "monte_carlo_lower", "monte_carlo_upper")
_RESAMPLES = 200
_ROLLOUTS_AT_ONCE = 125


def monte_carlo(
    world: MDP | Environment, policy: Policy, risk: RiskMeasure, key: jax.Array, rollouts: int
) -> dict[str, jax.Array]:
    """The measure of the empirical law of `rollouts` returns, and a 95% percentile bootstrap interval, by `NAMES`."""
    play_key, resample_key = jax.random.split(key)

    def resample(key: jax.Array) -> jax.Array:
        picks = jax.random.randint(key, (rollouts,), 0, rollouts, jnp.int32)
        return risk.value(returns, jnp.bincount(picks, length=rollouts) / rollouts)

    with jax.default_matmul_precision("highest"):
        keys = jax.random.split(play_key, rollouts)
        play = lambda key: rollout(world, policy, key).so_far[-1]  # noqa: E731
        returns = jnp.sort(jax.lax.map(play, keys, batch_size=_ROLLOUTS_AT_ONCE))
        values = jax.lax.map(resample, jax.random.split(resample_key, _RESAMPLES))
        value = risk.value(returns, jnp.full(rollouts, 1 / rollouts))
    return dict(zip(NAMES, (value, *jnp.quantile(values, jnp.array([0.025, 0.975]))), strict=True))
