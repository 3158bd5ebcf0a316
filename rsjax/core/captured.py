# OLD: use rsjax.core.user_code
"""The values that users' code captures: finding that code in a pytree, and noticing that they have changed.

JAX keeps the trace of a function, with the values that the function read, for as long as the function is the same
object. After ``settings.k = 2``, a utility that reads ``settings.k`` would go on being computed with the old k.
"""

import functools
import gc
import inspect
import numbers
import operator
import sys
import types
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from rsjax.core.user_code import LIBRARIES, call_on_copies, user_parts  # noqa: F401

T = TypeVar("T")

_IMMUTABLE = (types.NoneType, numbers.Number, str, bytes, range, np.generic, jax.Array)
_MOST_WATCHED = 50_000

_Seen = tuple[Any, list[Any], int]
_watched: dict[int, _Seen] = {}
"""By identity, each object that users' code can read: itself, what it held when last seen, and an array's checksum."""
_caches: list[Any] = []


def package_of(code: Any) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]


def cached_like_a_trace(function: Callable[..., T]) -> Callable[..., T]:
    """Cache a function of users' code until `forget_stale_traces` finds a change."""
    _caches.append(functools.lru_cache(maxsize=64)(function))
    return _caches[-1]


def forget_stale_traces(*values: Any) -> None:
    """Empty JAX's caches if anything that the users' code in `values` can read has changed since it was last here.

    It errs on the safe side: a false alarm costs only the time to compile again.
    """
    now: dict[int, _Seen] = {}
    waiting = user_parts(values)
    while waiting and len(now) <= _MOST_WATCHED:
        item = waiting.pop()
        if id(item) not in now and type(item) not in weakref.ProxyTypes and not isinstance(item, _IMMUTABLE):
            held = list(_held(item))
            now[id(item)] = item, held, zlib.crc32(np.asarray(item).tobytes()) if isinstance(item, np.ndarray) else 0
            waiting += held
    changed = any(_differs(_watched[key], seen) for key, seen in now.items() if key in _watched)
    if changed or len(_watched) + len(now.keys() - _watched.keys()) > _MOST_WATCHED:
        jax.clear_caches()
        for cache in _caches:
            cache.cache_clear()
        _watched.clear()
    _watched.update(now if len(now) <= _MOST_WATCHED else {})


def _differs(old: _Seen, new: _Seen) -> bool:
    return old[2] != new[2] or len(old[1]) != len(new[1]) or not all(map(operator.is_, old[1], new[1]))


def _held(item: Any) -> Iterator[Any]:
    """What code can reach in one step from `item`. The libraries' own modules and classes are taken to be constant."""
    if isinstance(item, types.ModuleType):
        if item.__name__.partition(".")[0] not in LIBRARIES:
            yield from (value for name, value in list(vars(item).items()) if not name.startswith("__"))
    elif isinstance(item, type):
        for owner in (owner for owner in item.__mro__ if package_of(owner) not in LIBRARIES):
            yield from (value for name, value in vars(owner).items() if callable(value) or not name.startswith("__"))
    elif inspect.isfunction(item):
        yield from (item.__code__, item.__defaults__, item.__kwdefaults__, item.__closure__, vars(item))
        if str(item.__globals__.get("__name__")).partition(".")[0] not in LIBRARIES:
            names = _names(item.__code__)
            named = [space[name] for space in (item.__globals__, sys.modules) for name in names if name in space]
            yield from named
            for module in (module for module in named if issubclass(type(module), types.ModuleType)):
                yield from (vars(module)[name] for name in names if name in vars(module))
    elif isinstance(item, dict | types.MappingProxyType):
        yield from (*item, *item.values())
    elif not isinstance(item, types.FrameType | types.CodeType):
        attributes = getattr(item, "__dict__", None)
        if package_of(type(item)) in LIBRARIES and isinstance(attributes, Mapping) and "__wrapped__" in attributes:
            yield attributes["__wrapped__"]  # A jitted function also holds its caches.
        else:
            yield from gc.get_referents(item)


def _names(code: types.CodeType) -> list[str]:
    """The globals, attributes and modules that a function and its inner functions name."""
    return [*code.co_names, *(name for const in code.co_consts if inspect.iscode(const) for name in _names(const))]
