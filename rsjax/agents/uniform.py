"""The agent that does not learn."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from rsjax.agents.protocol import Agent, Context, Decision
from rsjax.core import Index, Scalar, static
from rsjax.core.numerics.loops import as_stack
from rsjax.mdp import Policy, TablePolicy, Trajectory, Visits


class Uniform(Agent):
    """Every action that a state has, with equal probability. Its regret is the scale for that of the others."""

    needs_table: ClassVar[bool] = False

    def init(self, context: Context, key: jax.Array) -> None:
        return None

    def plan(self, context: Context, state: None, key: jax.Array) -> Decision:
        task = context.task
        if not task.tabular:
            return Decision(UniformPolicy(task.num_actions))
        probs = task.allowed / task.allowed.sum(-1, keepdims=True, dtype=float)
        policy = TablePolicy.markov(jnp.broadcast_to(probs, (task.horizon, *probs.shape[1:])))
        return Decision(policy, choice=0 if task.true_rewards else None)

    def menu(self, context: Context) -> Policy | None:
        """On true rewards a score is costly, so its one policy is scored once."""
        return as_stack(self.plan(context, None, jax.random.key(0)).policy) if context.task.true_rewards else None

    def update(
        self, context: Context, state: None, decision: Decision, trajectory: Trajectory | Visits, key: jax.Array
    ) -> None:
        return None

    update_many = update


class UniformPolicy(Policy):
    """Random actions on a problem with no table."""

    num_actions: int = static()

    def action_probs(self, step: Index, observation: Index, so_far: Scalar) -> jax.Array:
        return jnp.full(self.num_actions, 1 / self.num_actions)
