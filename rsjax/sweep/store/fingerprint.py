"""Plain-text descriptions of a sweep's settings, to tell whether two sweeps are the same."""

import dataclasses
import dis
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rsjax.core.numerics import digest

_DEEPEST = 24


def describe(value: Any, path: str, *, source: bool = False) -> dict[str, str]:
    """Text for each part of `value`, by its path. Numbers and names stand as they are, and arrays as hashes.

    With `source`, users' code is followed and its text is hashed. That is all that the first release stored of it.
    """
    return dict(_describe(value, path, set() if source else None))


def _describe(value: Any, path: str, seen: set[int] | None) -> Iterator[tuple[str, str]]:
    """`seen` holds the code that has been followed, and is None if code is not followed."""
    parts: Mapping[str, Any] = {}
    if value is None or isinstance(value, str | bool):
        text = repr(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare}
        text = type(value).__name__ if seen is None else _code(type(value))
        parts = parts | ({"class": type(value)} if seen is not None and _in_script(type(value)) else {})
    elif seen is None and (callable(value) or inspect.ismodule(value)):
        text = "code"
    elif seen is not None and (isinstance(value, type) or inspect.isfunction(value) or inspect.ismodule(value)):
        text, parts = _code(value), {} if id(value) in seen else _reached(value)
        seen.add(id(value))
    elif isinstance(value, functools.partial):
        text, parts = "partial", {"func": value.func, "args": value.args, "keywords": value.keywords}
    elif isinstance(value, Mapping):
        text, parts = f"keys {list(map(str, value))}", {str(key): item for key, item in value.items()}
    elif isinstance(value, tuple | list):
        if all(isinstance(item, int | str) for item in value):
            text = repr(list(value)) if len(value) <= 8 else f"{len(value)} items {digest(repr(list(value)).encode())}"
        else:
            text, parts = f"{len(value)} items", {str(index): item for index, item in enumerate(value)}
    elif isinstance(value, int | float) or hasattr(value, "__array__"):
        text = _numbers(np.asarray(value))
    elif seen is None:
        text = getattr(value, "__name__", None) or type(value).__name__
    else:  # Perhaps a method, a property or a jitted function.
        text = getattr(value, "__name__", None) or _code(type(value))
        parts = {name: getattr(value, name) for name in ("__wrapped__", "fget", "__func__") if hasattr(value, name)}
    yield path, text
    for name, part in parts.items() if path.count(".") < _DEEPEST else ():
        yield from _describe(part, f"{path}.{name}", seen)


def _numbers(array: np.ndarray) -> str:
    """The last few bits are left out, since they may differ between the machines that build one problem."""
    if array.dtype.kind not in "biuf":
        return digest(repr(array.tolist()).encode())
    if array.ndim == 0:
        return f"{array.item():.11g}"
    fraction, exponent = np.frexp(array.astype(np.float64))
    rounded = np.ldexp(np.round(fraction * 2**32), exponent - 32) + 0.0
    return f"array{list(array.shape)} {digest(rounded.tobytes())}"


def _module(value: Any) -> str:
    return getattr(value, "__module__", None) or value.__name__


def _in_library(value: Any) -> bool:
    return _module(value).partition(".")[0] in ("rsjax", "jax", "jaxlib", "numpy", *sys.stdlib_module_names)


def _file(value: Any) -> Path | None:
    file = getattr(sys.modules.get(_module(value)), "__file__", None)
    return Path(file) if file is not None and _module(value) != "__main__" and Path(file).is_file() else None


def _in_script(value: Any) -> bool:
    """Whether a class or function was defined in a script or a notebook."""
    return not _in_library(value) and _file(value) is None


def _code(value: Any) -> str:
    """The name of a class or function, and a hash of its source if it is the user's own.

    A module is hashed whole. A script or notebook also holds the call that runs the sweep, which changes when the
    sweep is extended. There, each function is hashed alone, and `_reached` follows what it uses.
    """
    owners = [item for item in getattr(value, "__mro__", [value]) if not _in_library(item)]
    sources = [file.read_bytes() for item in owners if (file := _file(item))]
    if inspect.isfunction(value) and _in_script(value):
        try:
            sources.append(inspect.getsource(value).encode())
        except OSError:
            sources.append(_bytecode(value.__code__))
    return value.__name__ + (f" (code {digest(*sources)})" if sources else "")


def _bytecode(code: Any) -> bytes:
    constants = [_bytecode(const) if inspect.iscode(const) else const for const in code.co_consts]
    return code.co_code + repr([code.co_names, constants]).encode()


def _reached(value: Any) -> dict[str, Any]:
    """The members of a script's class, or the defaults, closure and globals of a function."""
    if isinstance(value, type):
        owners = [owner for owner in reversed(value.__mro__) if _in_script(owner)]
        members = {name: item for owner in owners for name, item in vars(owner).items()}
        kept = [name for name in members if not name.startswith("__") or name in ("__call__", "__post_init__")]
        return {"members": sorted(kept), **{name: members[name] for name in kept}} if owners else {}
    if not inspect.isfunction(value):
        return {}
    used = {} if _in_library(value) else {name: value.__globals__.get(name) for name in _names(value.__code__)}
    own = {name: item for name, item in used.items() if item is not None and not inspect.ismodule(item)}
    return {"defaults": value.__defaults__, **inspect.getclosurevars(value).nonlocals, **own}


def _names(code: Any) -> list[str]:
    """The globals that a function and its inner functions read."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    return names + [name for const in code.co_consts if inspect.iscode(const) for name in _names(const)]
