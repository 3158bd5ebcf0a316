"""Users' own classes and functions, named in a configuration file. Loading one runs its code."""

import importlib
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rsjax.cli.paths import located
from rsjax.core import InputError, unknown
from rsjax.core.numerics import digest
from rsjax.core.user_code import own_frames
from rsjax.sweep.play.executors import PLUGIN_PREFIX


def load_class(reference: str, folder: Path, base: type) -> Any:
    """The subclass of `base` that "file.py:Name" (relative to `folder`) or "package.module:Name" names."""
    what = f"subclass of {base.__name__}"
    return _load(reference, folder, what, lambda item: isinstance(item, type) and issubclass(item, base))


def load_function(reference: str, folder: Path) -> Callable[..., Any]:
    """The function that "file.py:name" (relative to `folder`) or "package.module:name" names."""
    if ":" not in reference:
        raise InputError(f'{reference!r} names no function; write "file.py:name" or "package.module:name".')
    return _load(reference, folder, "function", callable)


def _load(reference: str, folder: Path, what: str, fits: Callable[[Any], bool]) -> Any:
    home, _, name = reference.rpartition(":")
    if home.endswith(".py"):
        module = _run_file(located(home, folder))
    else:
        try:
            module = importlib.import_module(home)
        except (ModuleNotFoundError, ValueError, TypeError) as error:
            if own_frames(error):
                raise _failed(home, error) from None
            raise InputError(f'cannot import {home!r}: {error}. For a file, write "{home}.py:{name}".') from None
        except (Exception, SystemExit) as error:
            raise _failed(home, error) from None
    found = {key: item for key, item in vars(module).items() if fits(item)}
    if name not in found:
        raise unknown(f"{what} in {home}", name, found)
    return found[name]


def _run_file(path: Path) -> types.ModuleType:
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        raise InputError(f"there is no file {path}; a path is relative to the configuration file.")
    source = path.read_bytes()
    name = PLUGIN_PREFIX + digest(bytes(path.resolve()), source)
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path.resolve())
        sys.path.append(str(path.resolve().parent))  # It may import its neighbours.
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, Exception | SystemExit):
                raise _failed(path, error) from None
            raise
    return sys.modules[name]


def _failed(home: object, error: BaseException) -> InputError:
    """The error for a module whose own code failed as it was imported, with that code's frames."""
    frames = "".join(own_frames(error).format()).rstrip()
    return InputError(f"{home} cannot be loaded, since it raised {type(error).__name__}: {error}\n{frames}".rstrip())
