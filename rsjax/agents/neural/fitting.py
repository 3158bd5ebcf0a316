"""The augmented Bellman target, and the two ways to fit a member to it."""

import jax
import jax.numpy as jnp

from rsjax.agents.neural.policy import NeuralPolicy
from rsjax.agents.neural.replay import Transition
from rsjax.agents.neural.support import Support
from rsjax.core.numerics import cumulate


def bellman_target(policy: NeuralPolicy, transition: Transition, surplus: jax.Array) -> jax.Array:
    """The CDF of r + Z_{h+1}(s′, surplus + r, a′), with a′ the greedy action of `policy` there (Definition 5.1).

    `surplus` is the reward so far less the threshold, before this transition.
    """
    support = policy._architecture.support
    step = jnp.minimum(transition.step + 1, policy.horizon - 1)
    law = policy._greedy(step, transition.next_observation, surplus + transition.reward)[1]
    return support.shift(jnp.where(transition.last, support.atoms >= 0, cumulate(law)), transition.reward)


def cross_entropy(logits: jax.Array, target_cdf: jax.Array) -> jax.Array:
    """The expected negative log-likelihood of a draw from the target (Algorithm 9)."""
    return -(jnp.diff(target_cdf, prepend=jnp.zeros(1, target_cdf.dtype)) * jax.nn.log_softmax(logits)).sum()


def squared_cdf_error(logits: jax.Array, target_cdf: jax.Array) -> jax.Array:
    """The squared error of Algorithm 8, summed over every atom x."""
    return ((cumulate(jax.nn.softmax(logits)) - target_cdf) ** 2).sum()


LOSSES = {"mle": cross_entropy, "lsr": squared_cdf_error}


def training_thresholds(draws: jax.Array, support: Support, favourite: jax.Array) -> jax.Array:
    """A threshold for each transition, from random words: three in four near `favourite`, the others anywhere.

    The dynamics do not depend on the threshold, so a transition is evidence for all of them.
    """
    uniform = draws.astype(jnp.float32) / 2.0**32
    near = favourite + support.width / 8 * (2 * uniform - 1)
    return jnp.where(draws % 4 == 0, support.atoms[0] + support.width * uniform, near)
