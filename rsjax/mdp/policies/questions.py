"""Checks of what a user asks of a policy that computes its actions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Index, InputError, Scalar, check_count, finite_array, is_traced


def check_question(policy: Any, shape: tuple[int, ...], step: Index, observation: Index, so_far: Scalar) -> None:
    """Require one policy, one of its steps, an observation of this shape, and one reward so far."""
    if np.ndim(policy.threshold):
        raise InputError("this is a batch of policies; take one with jax.tree.map(lambda x: x[i], policy).")
    for name, value, wanted in ("step", step, ()), ("observation", observation, shape), ("so_far", so_far, ()):
        if (found := (jnp.asarray(value) if is_traced(value) else finite_array(name, value)).shape) != wanted:
            raise InputError(f"{name} has shape {found}; this policy takes {wanted}. Use jax.vmap for a batch.")
    check_index("step", step, policy.horizon)


def check_index(name: str, value: Scalar, count: int) -> None:
    """Require a whole number below `count`, unless it is traced."""
    if not is_traced(value):
        check_count(name, np.asarray(value).tolist(), at_least=0, at_most=count - 1)


def likeliest_action(probs: jax.Array) -> jax.Array:
    """The index of the likeliest action. Probabilities that are NaN are an error, or give −1 if they are traced."""
    if not is_traced(probs) and np.isnan(probs).any():
        raise InputError("the policy has no action here, since its values at this observation are NaN.")
    return jnp.where(jnp.isnan(probs).any(), -1, probs.argmax())
