"""Gymnasium's toy-text environments, read from their table of outcomes."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from rsjax.core import InputError, unknown
from rsjax.io.termination import end_episodes
from rsjax.mdp import MDP, Labels, Start, from_outcomes
from rsjax.mdp.build import start_law


def is_environment(source: Any) -> bool:
    """Whether `source` is a Gymnasium environment. This never imports Gymnasium."""
    return "gymnasium" in sys.modules and isinstance(source, sys.modules["gymnasium"].Env)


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
    except (gymnasium.error.Error, TypeError, ValueError, KeyError, AssertionError, ImportError) as error:
        given = f" with params {dict(params)}" if params else ""
        raise InputError(f"Gymnasium cannot make {name}{given}: {type(error).__name__}: {error}") from None
    with contextlib.closing(env):
        return read_environment(env, **options)


def read_environment(env: Any, *, horizon: int | None, start: Start, **options: Any) -> MDP:
    """The MDP of an environment with a table ``P[state][action] = [(probability, next, reward, terminated), ...]``."""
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
    first = start_law(start, Labels(tuple(states), tuple(actions)))

    kept = probability != 0
    to[kept], first, ids, terminal = end_episodes(state[kept], to[kept], ends[kept].astype(bool), first, states)
    outcomes = (state, action, to, probability, reward)
    return from_outcomes(
        *outcomes, horizon=horizon, start=first, terminal=terminal, states=ids, actions=actions, **options
    )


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
    while env is not inner:
        if isinstance(env, gymnasium.ObservationWrapper | gymnasium.RewardWrapper | gymnasium.ActionWrapper):
            raise InputError(f"the table of {name} leaves out its {type(env).__name__} wrapper; pass env.unwrapped.")
        env = env.env


def _time_limit(env: Any) -> int | None:
    try:
        return int(env.get_wrapper_attr("_max_episode_steps"))
    except AttributeError:
        return None


def _ids(space: Any) -> range:
    return range(int(space.start), int(space.start + space.n))
