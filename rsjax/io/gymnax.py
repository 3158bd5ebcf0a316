"""gymnax's environments by their IDs."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from rsjax.core import InputError, finite_array, unknown
from rsjax.core.user_code import is_array
from rsjax.envs import GymnaxEnvironment, from_gymnax


def read_registered(name: str, params: Mapping[str, Any], horizon: int | None) -> GymnaxEnvironment:
    """``gymnax.make(name)``. Each of `params` is a field of its parameters, or else an argument of its constructor."""
    try:
        import gymnax
    except ImportError as error:
        raise InputError(f"gymnax:{name} needs gymnax ({error}); install it with: pip install 'gymnax>=1.1'") from None
    if name not in gymnax.registered_envs:
        raise unknown("gymnax environment", name, gymnax.registered_envs)
    env, defaults = _make(gymnax, name, {})
    fields = [field.name for field in dataclasses.fields(defaults)]
    if arguments := {key: value for key, value in params.items() if key not in fields}:
        taken = inspect.signature(type(env)).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
            for key in sorted(arguments.keys() - taken.keys()):
                raise unknown(f"parameter of {name}", key, [*fields, *taken])
        env, defaults = _make(gymnax, name, arguments)
    changes = {key: _like(key, value, getattr(defaults, key)) for key, value in params.items() if key in fields}
    return from_gymnax(env, dataclasses.replace(defaults, **changes), horizon=horizon)


def _make(gymnax: Any, name: str, arguments: dict[str, Any]) -> tuple[Any, Any]:
    for key, value in arguments.items():
        if isinstance(value, str) and value.lower() in ("true", "false"):  # Any text would count as true.
            raise InputError(f"the parameter {key} is the text {value!r}; write it without quotes.")
    try:
        return gymnax.make(name, **arguments)
    except (TypeError, ValueError, LookupError, AssertionError, NotImplementedError, ImportError) as error:
        given = f" with params {arguments}" if arguments else ""
        raise InputError(f"gymnax cannot make {name}{given}: {type(error).__name__}: {error}") from None


def _like(key: str, value: Any, default: Any) -> Any:
    """`value` as numbers of the kind that `default` holds, since gymnax's code can depend on their type."""
    if not is_array(default):
        return value
    if isinstance(value, str) or np.ndim(np.array(value, object)) != np.ndim(default):
        raise InputError(f"the parameter {key} is {value!r}; give a value like its default, {default!r}.")
    numbers = finite_array(f"the parameter {key}", np.array(value, float) if isinstance(value, bool) else value)
    cast = numbers.astype(np.asarray(default).dtype)
    cast = cast if np.allclose(cast, numbers, rtol=1e-6, atol=0) else numbers
    return cast if cast.ndim else cast.item()
