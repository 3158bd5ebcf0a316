"""Environments whose answers are known."""

import jax
import jax.numpy as jnp
import numpy as np

import rsjax
from rsjax.mdp.reach import lattice_rewards


class Disguised(rsjax.Environment):
    """A stationary MDP, seen as its state's index plus uniform noise, beside a number that means nothing."""

    mdp: rsjax.MDP
    noise: float

    horizon = property(lambda self: self.mdp.horizon)
    num_actions = property(lambda self: self.mdp.num_actions)
    resolution = property(lambda self: self.mdp.lattice.step)
    return_range = property(lambda self: (self.mdp.lattice.lowest, self.mdp.lattice.highest))
    reward_range = property(lambda self: tuple(bound / self.horizon for bound in self.return_range))

    def observe(self, key, state):
        return jnp.array([state, 0]) + jnp.array([self.noise, 1]) * jax.random.uniform(key, (2,), float, -1, 1)

    def reset(self, key):
        state = jnp.argmax(self.mdp.start)
        return self.observe(key, state), state

    def step(self, key, state, action):
        mdp, (draw, blur) = jax.tree.map(jnp.asarray, self.mdp), jax.random.split(key)
        action = jnp.where(mdp.allowed[0, state, action], action, 0)
        taken = 0, state, action, jax.random.choice(draw, mdp.num_outcomes, p=mdp.probability[0, state, action])
        state, reward = mdp.next_state[taken], lattice_rewards(mdp.lattice, 0, mdp.shift[taken])
        return self.observe(blur, state), state, reward, jnp.asarray(False)


class Drift(rsjax.Environment):
    """Real rewards, a random start, and episodes that end at random."""

    horizon, num_actions, reward_range, return_range, resolution = 3, 2, (-np.inf, np.inf), (-1.0, 1.5), 0.25

    def reset(self, key):
        position = jax.random.uniform(key, (1,), float, -1, 1)
        return position, position

    def step(self, key, position, action):
        draws = jax.random.normal(key, (3,))
        moved = jnp.tanh(position + draws[0] / 2 + action - 0.5)
        return moved, moved, position[0] * (action - 0.5) + draws[1] * (0.1 + action), draws[2] > 1


def polynomials(observation):
    x = observation[0]
    return jnp.array([[1, x, 0], [0.5, -x, x * x]]) / 2
