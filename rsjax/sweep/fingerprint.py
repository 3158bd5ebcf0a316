"""Plain-text descriptions of pytrees and of users' code, to tell whether two sweeps are the same."""

import dataclasses
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np


def digest(*parts: bytes) -> str:
    """A short hash."""
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def describe(value: Any, path: str) -> dict[str, str]:
    """Text for each part of `value`, by its path. Numbers and names stand as they are; arrays and code as hashes."""
    return dict(_describe(value, path, 0))


def _describe(value: Any, path: str, depth: int) -> Iterator[tuple[str, str]]:
    parts: Mapping[str, Any] = {}
    if value is None or isinstance(value, str | bool):
        text = repr(value)
    elif isinstance(value, type) or inspect.isroutine(value) or inspect.ismodule(value):
        text, parts = _code(value), _captured(value)
    elif isinstance(value, functools.partial):
        text, parts = "partial", {"func": value.func, "args": value.args, "keywords": value.keywords}
    elif dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value) if field.compare]
        text, parts = _code(type(value)), {name: getattr(value, name) for name in fields}
    elif isinstance(value, Mapping):
        text, parts = f"keys {list(map(str, value))}", {str(key): item for key, item in value.items()}
    elif isinstance(value, tuple | list):
        if all(isinstance(item, int | str) for item in value):
            text = repr(list(value)) if len(value) <= 8 else f"{len(value)} items {digest(repr(list(value)).encode())}"
        else:
            text, parts = f"{len(value)} items", {str(index): item for index, item in enumerate(value)}
    elif isinstance(value, int | float) or hasattr(value, "__array__"):
        text = _numbers(np.asarray(value))
    else:
        text, parts = _code(type(value)), {"wrapped": getattr(value, "__wrapped__", None)}
    yield path, text
    if depth < 12:
        for name, part in parts.items():
            yield from _describe(part, f"{path}.{name}", depth + 1)


def _numbers(array: np.ndarray) -> str:
    """The last few bits are left out, since they may differ between the machines that build one problem."""
    if array.dtype.kind not in "biuf":
        return digest(repr(array.tolist()).encode())
    if array.ndim == 0:
        return f"{array.item():.11g}"
    fraction, exponent = np.frexp(array.astype(np.float64))
    rounded = np.ldexp(np.round(fraction * 2**32), exponent - 32) + 0.0
    return f"array{list(array.shape)} {digest(rounded.tobytes())}"


def _code(value: Any) -> str:
    """The name of a class or function, and a hash of its source if it is the user's own.

    A module is hashed whole. A script or notebook also holds the call that runs the sweep, which changes when the
    sweep is extended, so only the definition itself is hashed there.
    """
    sources = []
    for item in value.__mro__ if isinstance(value, type) else [value]:
        module = getattr(item, "__module__", None) or item.__name__
        if module.partition(".")[0] in ("rsjax", "jax", "jaxlib", "numpy", *sys.stdlib_module_names):
            continue
        file = getattr(sys.modules.get(module), "__file__", None)
        if module != "__main__" and file is not None and Path(file).is_file():
            sources.append(Path(file).read_bytes())
        else:
            members = vars(item).values() if isinstance(item, type) else [item]
            sources += [_definition(member) for member in members if inspect.isfunction(member)]
    return value.__name__ + (f" (code {digest(*sources)})" if sources else "")


def _definition(function: Any) -> bytes:
    if function.__name__.startswith("__") and function.__name__ != "__call__":
        return b""
    try:
        return inspect.getsource(function).encode()
    except OSError:
        code = function.__code__
        return code.co_code + repr([const for const in code.co_consts if not inspect.iscode(const)]).encode()


def _captured(value: Any) -> dict[str, Any]:
    """The defaults, closure and numeric globals of a function."""
    if not inspect.isfunction(value):
        return {}
    names = inspect.getclosurevars(value)
    numbers = {name: item for name, item in names.globals.items() if isinstance(item, int | float | np.ndarray)}
    return {"defaults": value.__defaults__, **names.nonlocals, **numbers}
