"""What the learners' operators do at their entry: check their arrays, and choose the back end."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import native
from rsjax.core import InputError, Node, Scalar, check_shapes
from rsjax.mdp import Task, Trajectory
from rsjax.operators.outcomes import OutcomeWeights, RealWeights


def by_pair(task: Task, name: str, array: Scalar) -> jax.Array:
    """`array` as [T, S, A] floats."""
    array, pairs = jnp.asarray(array, float), (task.num_states, task.num_actions)
    shape = (len(array) if array.ndim == 3 else 1, *pairs)
    fits = all(length in (1, wanted) for length, wanted in zip(array.shape[::-1], shape[::-1], strict=False))
    if array.ndim > 3 or not fits or shape[0] not in (1, task.horizon):
        raise InputError(f"{name} has shape {array.shape}; it must broadcast to (H, S, A) = {(task.horizon, *pairs)}.")
    return jnp.broadcast_to(array, shape)


def checked(task: Task, model: OutcomeWeights, bonus: Any) -> OutcomeWeights:
    """`model`, if it has the task's sizes, with its divisor and its radius as [T, S, A]."""
    if not isinstance(model, OutcomeWeights):
        raise InputError(f"the model is a {type(model).__name__}; give OutcomeWeights, such as counts.model().")
    if isinstance(bonus, Node) and (model.features is not None or model.radius is not None):
        raise InputError("a Bernstein bonus needs a model with no features and no radius, such as counts.model().")
    rows, codes = ("T S A C", "T S A C") if model.features is None else ("T D C", "T C")
    check_shapes(task, features=(model.features, "S A D"), weight=(model.weight, rows), code=(model.code, codes))
    span, columns = 1 if isinstance(model, RealWeights) else task.lattice.span, model.weight.shape[-1]
    if model.span != span or (model.code is None and columns != task.num_states * span):
        raise InputError(
            f"the model has span {model.span} and {columns} columns; this task needs span {span} and, in a model "
            f"without codes, {task.num_states * span} columns."
        )
    given = {name: array for name in ("divisor", "radius") if (array := getattr(model, name)) is not None}
    return model.replace(**{name: by_pair(task, name, array) for name, array in given.items()})


def check_episode(task: Task, trajectory: Trajectory) -> None:
    """Require one episode of the task's horizon."""
    check_shapes(task, observation=(trajectory.observation, "H+1"), action=(trajectory.action, "H"))
    if task.true_rewards and trajectory.paid is None:
        raise InputError("this task is paid its true rewards, so the trajectory needs them as its field paid.")


def has_kernel(task: Task, model: OutcomeWeights) -> bool:
    """Whether a kernel serves this model. Features, and real weights on every outcome, leave it nothing to skip."""
    sparse = jnp.issubdtype(model.weight.dtype, jnp.integer) if model.code is None else np.ndim(model.code) == 4
    return model.features is None and model.reward is None and bool(sparse) and native.serves(task)


def sizes_of(task: Task) -> Task:
    """`task` without the arrays that no operator reads."""
    return task.replace(features=None, models=None, values=None, policies=None)
