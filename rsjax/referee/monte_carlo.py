"""The referee of a problem with no table. It has no regret, and scores the final policy by sampling its returns."""

import jax
import jax.numpy as jnp

from rsjax.agents import Context, Decision
from rsjax.core import Array, PyTree
from rsjax.core.user_code import user_parts
from rsjax.io.policy_file import check_savable
from rsjax.mdp import Environment, Policy
from rsjax.mdp.problem import World, table_of
from rsjax.mdp.rollout import play_environment
from rsjax.referee import base
from rsjax.referee.base import Episode, EpisodeScore, Referee, RunParameters, first_of, keys_for
from rsjax.risk import RiskMeasure

SAMPLED_NAMES = ("monte_carlo_value", "monte_carlo_lower", "monte_carlo_upper")
_RESAMPLES = 200
_ROLLOUTS_AT_ONCE = 125


class MonteCarloReferee(Referee[Environment]):
    """It sees a policy's flaws only in the episodes that it plays."""

    @staticmethod
    def accepts(world: World) -> bool:
        return table_of(world) is None

    def play(
        self,
        run: RunParameters,
        context: Context,
        state: PyTree,
        decision: Decision,
        last: EpisodeScore | None,
        key: jax.Array,
    ) -> Episode:
        if (stack := decision.executed) is None:  # A user's agent may learn from the actions that follow termination.
            trajectory, flaws = play_environment(self.world, decision.policy, key, stop_early=not user_parts(run.agent))
        else:
            trajectory, flaws = jax.vmap(play_environment, (None, 0, 0))(self.world, stack, keys_for(stack, key))
        return Episode(trajectory, _fault(flaws, trajectory.reward, 0 if stack is None else base.EXECUTED))

    def rollouts(self, wanted: int) -> int:
        return wanted

    def sample(
        self, risk: RiskMeasure, policy: Policy, key: jax.Array, rollouts: int
    ) -> tuple[dict[str, jax.Array], jax.Array]:
        """The measure of `rollouts` returns, with its 95% percentile bootstrap interval."""
        play_key, resample_key = jax.random.split(key)

        def play(key: jax.Array) -> tuple[jax.Array, jax.Array]:
            trajectory, flaw = play_environment(self.world, policy, key, stop_early=True)
            return jnp.asarray(trajectory.so_far[-1]), flaw

        def resample(key: jax.Array) -> jax.Array:
            picks = jax.random.randint(key, (rollouts,), 0, rollouts, jnp.int32)
            return risk.value(returns, jnp.bincount(picks, length=rollouts) / rollouts)

        with jax.default_matmul_precision("highest"):
            returns, flaws = jax.lax.map(play, jax.random.split(play_key, rollouts), batch_size=_ROLLOUTS_AT_ONCE)
            returns = jnp.sort(returns)
            values = jax.lax.map(resample, jax.random.split(resample_key, _RESAMPLES))
            value = risk.value(returns, jnp.full(rollouts, 1 / rollouts))
        fault = first_of(_fault(flaws, returns, base.FINAL), base.NOT_FINITE * ~jnp.isfinite(value))
        return dict(zip(SAMPLED_NAMES, (value, *jnp.quantile(values, jnp.array([0.025, 0.975]))), strict=True)), fault

    def flaw(self, policy: Policy, key: jax.Array | None = None) -> jax.Array:
        assert key is not None
        return play_environment(self.world, policy, key)[1]

    def check_storable(self, policy: Policy) -> None:
        check_savable(policy)


def _fault(flaws: jax.Array, rewards: Array, offset: int) -> jax.Array:
    """The kind of fault in some episodes. `offset` says which of the agent's policies they are of."""
    return first_of((flaws.max() > 0) * (offset + flaws.max()), base.REWARD_NOT_FINITE * ~jnp.isfinite(rewards).all())
