"""Gymnasium's toy-text environments, read from their table of outcomes."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from rsjax.core import InputError, unknown
from rsjax.io.termination import end_episodes
from rsjax.mdp import MDP, Labels, Start, TerminalReward, from_outcomes

# The wrappers that leave an episode as the table gives it. A subclass of one may do anything, so it is not among them.
_HARMLESS = (
    "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics",
    "RenderCollection", "RecordVideo", "HumanRendering", "AddWhiteNoise", "ObstructView",
)  # fmt: skip


def is_environment(source: Any) -> bool:
    """Whether `source` is a Gymnasium environment. This never imports Gymnasium."""
    gymnasium = sys.modules.get("gymnasium")
    return gymnasium is not None and isinstance(source, gymnasium.Env | gymnasium.vector.VectorEnv)


def read_registered(name: str, params: Mapping[str, Any], **options: Any) -> MDP:
    """The MDP of ``gymnasium.make(name, **params)``."""
    try:
        import gymnasium
    except ImportError:
        raise InputError(f"gym:{name} needs Gymnasium; install it with: pip install 'gymnasium>=1.1'") from None
    if name not in gymnasium.registry:  # This also keeps "module:name" from importing a module.
        toy_text = [key for key, spec in gymnasium.registry.items() if "toy_text" in str(spec.entry_point)]
        raise unknown("Gymnasium environment", name, [key for key in toy_text if "Blackjack" not in key])
    for key, value in params.items():
        if isinstance(value, str) and value.lower() in ("true", "false"):  # Any text would count as true.
            raise InputError(f"the parameter {key} is the text {value!r}; write it without quotes.")
    try:
        env = gymnasium.make(name, **params)
    except (gymnasium.error.Error, TypeError, ValueError, LookupError, AssertionError, ImportError) as error:
        given = f" with params {dict(params)}" if params else ""
        raise InputError(f"Gymnasium cannot make {name}{given}: {type(error).__name__}: {error}") from None
    with contextlib.closing(env):
        return read_environment(env, **options)


def read_environment(
    env: Any, *, horizon: int | None, start: Start, terminal_reward: TerminalReward, **options: Any
) -> MDP:
    """The MDP of an environment with a table ``P[state][action] = [(probability, next, reward, terminated), ...]``."""
    if hasattr(env, "single_observation_space"):
        raise InputError(f"{type(env).__name__} is a vector of environments; pass one, from gymnasium.make.")
    name, inner = env.spec.id if env.spec else type(env.unwrapped).__name__, env.unwrapped
    _check_table_is_all(name, env)
    if horizon is None and (horizon := _time_limit(env)) is None:
        raise InputError(f"{name} has no time limit; give a horizon (--horizon), the number of steps to plan for.")
    states = _ids(inner.observation_space)
    actions = _ids(inner.action_space)
    try:
        table = [
            (state - states[0], action - actions[0], to - states[0], probability, reward, terminated)
            for state in states
            for action in actions
            for probability, to, reward, terminated in inner.P[state][action]
        ]
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"the table of {name} cannot be read ({error!r}); P[state][action] must list (probability, next state, "
            "reward, terminated) for every state and action."
        ) from None
    state, action, to, probability, reward, ends = map(np.array, zip(*table, strict=True))
    if (outside := (to < 0) | (to >= len(states))).any():
        raise InputError(f"the table of {name} leads to {to[outside][0] + states[0]}, outside its observation space.")
    if start is None and (start := getattr(inner, "initial_state_distrib", None)) is None:
        raise InputError(f"{name} has no initial_state_distrib; give a start (--start).")

    kept, labels = probability > 0, Labels(tuple(states), tuple(actions))
    to[kept], ending = end_episodes(state[kept], to[kept], ends[kept].astype(bool), labels, start, terminal_reward)
    return from_outcomes(state, action, to, probability, reward, horizon=horizon, actions=actions, **ending, **options)


def _check_table_is_all(name: str, env: Any) -> None:
    import gymnasium

    inner = env.unwrapped
    spaces = (inner.observation_space, inner.action_space)
    if not hasattr(inner, "P") or not all(isinstance(space, gymnasium.spaces.Discrete) for space in spaces):
        raise InputError(
            f"{name} has no table of outcomes (env.unwrapped.P). Use a toy-text environment such as FrozenLake-v1, "
            "or write the problem as an rsjax.Environment."
        )
    if getattr(inner, "fickle_passenger", False):
        raise InputError(f"the table of {name} leaves out its fickle passenger; set fickle_passenger to false.")
    harmless = [gymnasium.Wrapper, *(getattr(gymnasium.wrappers, kind, None) for kind in _HARMLESS)]
    for wrapper in _layers(env)[:-1]:
        if type(wrapper) not in harmless:
            raise InputError(
                f"the table of {name} leaves out whatever its {type(wrapper).__name__} wrapper does. To solve the "
                "environment without it, pass env.unwrapped and a horizon; or write the changed problem as a table."
            )
    for method in ("step", "reset"):
        owners = [
            kind.__name__
            for kind in type(inner).__mro__
            if kind is not gymnasium.Env
            and method in vars(kind)
            and not getattr(vars(kind)[method], "__isabstractmethod__", False)
        ]
        if len(owners) > 1 or any(method in vars(layer) for layer in _layers(env)):
            changer = f"{owners[0]}, which overrides that of {owners[1]}," if owners[1:] else "this object"
            raise InputError(
                f"the table of {name} leaves out whatever the {method} method of {changer} does. Leave {method} as it "
                "was and make the change in P or initial_state_distrib, or write the problem as a table."
            )


def _layers(env: Any) -> list[Any]:
    """The wrappers from the outermost in, and then the environment itself."""
    return [env, *_layers(env.env)] if isinstance(env, sys.modules["gymnasium"].Wrapper) else [env]


def _time_limit(env: Any) -> int | None:
    """The least of the time limits, since the first to run out ends the episode."""
    limits = (getattr(layer, "_max_episode_steps", None) for layer in _layers(env))
    return min((int(limit) for limit in limits if limit is not None), default=None)


def _ids(space: Any) -> range:
    return range(int(space.start), int(space.start + space.n))
