"""Trying an environment before any learner meets it: its shapes, and a few episodes of random actions."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Index, InputError, RsjaxWarning, Scalar, is_traced, static
from rsjax.core.captured import forget_stale_traces
from rsjax.core.numerics import new_views
from rsjax.core.user_code import check_methods, is_array, outline, own_frames
from rsjax.core.xla.programs import BRIEF_OPTIONS
from rsjax.envs import GymnaxEnvironment
from rsjax.features.pairs import PairFeatures, check_values
from rsjax.mdp import Environment, Policy, Problem, Trajectory, as_problem
from rsjax.mdp.environment import reward_range_of
from rsjax.mdp.rollout import play_environment
from rsjax.sweep.episode.trial import check_fields, is_data, layout

_MOST_EPISODES, _MOST_STEPS, _MOST_NUMBERS = 32, 10**4, 10**7  # The trial plays one episode in any case.
_structure: Any = jax.tree.structure


class AtRandom(Policy):
    """Every action with the same probability."""

    num_actions: int = static()

    def action_probs(self, step: Index, observation: Index, so_far: Scalar) -> jax.Array:
        return jnp.full(self.num_actions, 1 / self.num_actions)


def check_environment(env: Environment | Problem) -> Trajectory:
    """Try an environment with random actions, and raise an `InputError` that names the first thing wrong with it.

    It finds wrong shapes, code that cannot be traced, rewards and observations that are not finite, and rewards outside
    `reward_range`. It also tries a problem's features. It plays up to 32 episodes, and fewer where they would pass
    10,000 steps.

    Returns:
        The episodes, stacked on a leading axis.
    """
    problem = as_problem(env)
    if not isinstance(problem.mdp, Environment):
        raise InputError("this problem has a table, which was checked when it was built; give an Environment.")
    forget_stale_traces(problem)
    played = _play(problem.mdp)
    if not is_traced(played) and (fault := _not_finite(problem.mdp, played) or _out_of_range(problem.mdp, played)):
        raise InputError(fault)
    _check_features(problem, played)
    return played


def try_environment(problem: Problem, own_agent: bool, pooled: bool = False) -> Trajectory | None:
    """`check_environment` before a run, which refuses only what the run depends on. It gives None under a trace.

    An agent of the user's own may avoid what random actions meet, so with one a number that is not finite is a warning.
    So is a reward outside `reward_range`, where nothing reads that attribute: it may mean something else.
    A `pooled` agent also needs the features of the observation after the last step.
    """
    env = problem.mdp
    if is_traced(env):
        _check_shapes(env)
        return None
    if is_traced(played := _play(env)):
        return None
    if fault := _not_finite(env, played):
        _report(fault, error=not own_agent)
    no_returns = (problem.return_range or getattr(env, "return_range", None)) is None
    read = no_returns or problem.features is not None or isinstance(env, GymnaxEnvironment)
    with contextlib.nullcontext() if read else contextlib.suppress(InputError):
        if fault := _out_of_range(env, played):
            _report(fault, error=read)
    _check_features(problem, played, pooled)
    return played


def _check_features(problem: Problem, played: Trajectory, last: bool = False) -> None:
    if problem.features is not None and not is_traced(problem.features, played):
        seen = np.asarray(played.observation)[np.c_[_under_way(played), last & ~played.terminated[:, -1]]]
        check_values(new_views(PairFeatures.of(problem.features, problem.mdp.num_actions, seen[0])), seen)


def _report(fault: str, error: bool) -> None:
    if error:
        raise InputError(fault)
    warnings.warn(fault, RsjaxWarning, stacklevel=3)


def _play(env: Environment) -> Trajectory:
    size = _check_shapes(env).size
    episodes = min(_MOST_EPISODES, _MOST_STEPS // env.horizon, _MOST_NUMBERS // (env.horizon * size + 1))
    key = jax.random.key(0)
    wander = _wander if is_traced(key) else _wander_briefly  # Only an outermost jit takes options.
    with _traceable(type(env).__name__):  # Here its fields are traced too.
        played = wander(new_views(env), key, max(episodes, 1))
    return played if is_traced(played) else jax.device_get(played)


def _wander(env: Environment, key: jax.Array, episodes: int) -> Trajectory:
    keys = jax.random.split(key, episodes)
    return jax.lax.map(lambda key: play_environment(env, AtRandom(env.num_actions), key)[0], keys)


_wander_briefly = jax.jit(_wander, static_argnums=2, compiler_options=BRIEF_OPTIONS)


def _under_way(played: Trajectory) -> np.ndarray:
    """[episodes, H], whether each step is taken before termination."""
    return ~np.pad(np.asarray(played.terminated)[:, :-1], ((0, 0), (1, 0)))


def _earliest(wrong: np.ndarray) -> tuple[int, int] | None:
    """The episode and the step of the fault at the earliest step."""
    return next(((int(episode), int(step)) for step, episode in np.argwhere(wrong.T)), None)


def _not_finite(env: Environment, played: Trajectory) -> str | None:
    """The first reward, or observation that a policy acts on, which is NaN or infinite."""
    observation, taken = np.asarray(played.observation)[:, :-1], _under_way(played)
    entries = observation.reshape(*taken.shape, -1)
    seen = _earliest(taken & ~np.isfinite(entries).all(-1))
    paid = _earliest(taken & ~np.isfinite(played.reward))
    if seen and not (paid and paid[1] < seen[1]):
        (episode, step), entry = seen, np.isfinite(entries[seen]).argmin()
        origin = _step(env, played, episode, step - 1) if step else f"{type(env).__name__}.reset"
        return f"{origin} gave an observation whose entry {entry} is {entries[seen][entry]}; it must be finite."
    return paid and f"{_step(env, played, *paid)} gave the reward {played.reward[paid]}; it must be finite."


def _out_of_range(env: Environment, played: Trajectory) -> str | None:
    low, high = reward_range_of(env)
    reward = np.asarray(played.reward, float)
    noise = 1e-6 * np.abs(np.where(np.isfinite(reward), reward, 0))
    place = _earliest(_under_way(played) & ((reward + noise < low) | (reward - noise > high)))
    return place and (
        f"{_step(env, played, *place)} gave the reward {reward[place]:.7g}, outside its reward_range of "
        f"({low:g}, {high:g}). Widen the range; either end may be infinite."
    )


def _step(env: Environment, played: Trajectory, episode: int, step: int) -> str:
    seen = np.array2string(np.ravel(played.observation[episode, step]), precision=4, threshold=8)
    where = f"at step {step} with action {played.action[episode, step]} and observation {seen}"
    return f"in a trial with random actions, {type(env).__name__}.step, {where},"


@contextlib.contextmanager
def _traceable(method: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        place = "".join(
            f" at line {frame.lineno} of {frame.filename}" + f", `{frame.line}`" * bool(frame.line)
            for frame in own_frames(error)[-1:]
        )
        raise InputError(
            f"{method} cannot be traced by JAX{place} ({type(error).__name__}). Its key, state, action and fields are "
            "traced: use jnp.where in place of if, and jax.numpy in place of NumPy, int and float. Declare a field "
            "that sets a shape with rsjax.static()."
        ) from error


def _check_shapes(env: Environment) -> jax.ShapeDtypeStruct:
    """Require `reset` and `step` to return what `Environment` describes, and give the shape of an observation."""
    name = type(env).__name__
    check_methods(env, Environment, ["reset", "step"])
    check_fields(env)

    def unpack(method: str, values: Any, *parts: str) -> Any:
        if not isinstance(values, tuple | list) or len(values) != len(parts):
            raise InputError(f"{name}.{method} returned {outline(values)}; it must return ({', '.join(parts)}).")
        for part, value in zip(parts, values, strict=True):
            if not all(map(is_data, jax.tree.leaves(value)) if part == "state" else [is_array(value)]):
                raise InputError(f"the {part} from {name}.{method} is {outline(value)}; make it of JAX arrays.")
        return jax.tree.map(jnp.asarray, list(values))

    def call(key: jax.Array) -> jax.Array:
        with _traceable(f"{name}.reset"):
            first = unpack("reset", env.reset(key), "observation", "state")
        with _traceable(f"{name}.step"):
            moved = env.step(key, first[1], jnp.int32(0))
        *after, reward, ended = unpack("step", moved, "observation", "state", "reward", "terminated")
        if reward.ndim or ended.ndim or ended.dtype != bool:
            raise InputError(
                f"{name}.step gives {outline(reward)} as its reward and {outline(ended)} as terminated; they must be "
                "one number and one boolean."
            )
        for part, old, new in zip(("observation", "state"), first, after, strict=True):
            both = f"{name}.reset gives {layout(part, old)}, and step gives {layout(part, new)}"
            if _structure(old) != _structure(new) or not jax.tree.all(jax.tree.map(_fits, old, new)):
                raise InputError(f"{both}; give both the same shapes.")
            if any(jax.tree.leaves(jax.tree.map(_is_cut, old, new))):
                advice = "In reset, write 0.0 for a number that does not stay whole."
                warnings.warn(f"{both}, which is cut to the type of reset. {advice}", RsjaxWarning, stacklevel=2)
        return first[0]

    return jax.eval_shape(call, jax.random.key(0))


def _fits(old: jax.Array, new: jax.Array) -> bool:
    return new.shape in ((), old.shape)


def _is_cut(old: jax.Array, new: jax.Array) -> bool:
    return jnp.issubdtype(new.dtype, jnp.floating) and not jnp.issubdtype(old.dtype, jnp.floating)
