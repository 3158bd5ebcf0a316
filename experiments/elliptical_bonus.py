"""NeuralDisRL on an MDP with an elliptical bonus on a network's last layer, in place of its counts.

With φ the last hidden layer of the first member, scaled to length 1, and Λ = I + Σ φφᵀ over all the steps taken, a
step earns a multiple of ‖φ‖ in the Λ⁻¹ norm. What lies ahead of it is learned in a table, as it is for the counts.
"""

import jax
import jax.numpy as jnp
from flax import linen

from rsjax import agents
from rsjax.agents.neural.experience import Novelty
from rsjax.agents.neural.network import Architecture


class Ellipsoid(Novelty):
    features: jax.Array  # [H, S, A, width], by the present weights.
    ahead: jax.Array  # [H, S, A], the bonuses of the later steps.

    def add(self, trajectory, unit):
        horizon, phi = len(self.visits), self.features
        steps, states, ended = jnp.arange(horizon), trajectory.observation[:-1], trajectory.terminated
        taken, live = (steps, states, trajectory.action), ~jnp.append(False, ended[:-1])
        visits = self.visits.at[taken].add(live)
        inverse = jnp.linalg.inv(jnp.eye(phi.shape[-1]) + jnp.einsum("hsa,hsai,hsaj->ij", visits, phi, phi))
        own = unit * jnp.sqrt(jnp.einsum("hsai,ij,hsaj->hsa", phi, inverse, phi))
        rates = (live * (horizon + 1) / (horizon + visits[taken]))[:, None] * jax.nn.one_hot(taken[2], own.shape[-1])

        def revise(following, step):
            row, rate, own, ended = step
            row += rate * (jnp.where(ended, 0, following) - row)
            return (own + row).max(), row

        rows = self.ahead[steps, states], rates, own[steps, states], ended
        ahead = self.ahead.at[steps, states].set(jax.lax.scan(revise, jnp.float32(0), rows, reverse=True)[1])
        return self.replace(visits=visits, bonuses=own + ahead, ahead=ahead)


class Elliptical(agents.NeuralDisRL):
    def init(self, context, key):
        state = super().init(context, key)
        zeros, features = jnp.zeros_like(state.novelty.bonuses), self.last_layer(context.task, state)
        return state.replace(novelty=Ellipsoid(None, state.novelty.visits, zeros, features, zeros))

    def update(self, context, state, decision, trajectory, key):
        novelty = state.novelty.replace(features=self.last_layer(context.task, state))
        return super().update(context, state.replace(novelty=novelty), decision, trajectory, key)

    def last_layer(self, task, state):
        """φ of every step, state and action, where the reward so far equals the threshold."""
        sizes = Architecture(task.horizon, task.num_actions, task.num_states, (), self._support(task), self.width)

        def at(step, observation):
            inputs = []

            def note(method, arguments, keywords, context):
                if context.module.name == "output" and context.module.parent.role == "fitted":
                    inputs.extend(arguments)
                return method(*arguments, **keywords)

            with linen.intercept_methods(note):
                weights = state.ensemble.averaged[0], state.ensemble.prior[0]
                sizes.logits(*weights, step, observation, 0.0, jnp.arange(task.num_actions))
            return inputs[-1] / (jnp.linalg.norm(inputs[-1], axis=-1, keepdims=True) + 1e-6)

        return jax.vmap(jax.vmap(at, (None, 0)), (0, None))(jnp.arange(task.horizon), jnp.arange(task.num_states))
