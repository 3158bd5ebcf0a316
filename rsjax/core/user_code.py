"""Calling users' code: what it must offer and return, and whose fault an error in it is."""

import contextlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from rsjax.errors import OWN_CODE, InputError

LIBRARIES = {
    "rsjax", "jax", "jaxlib", "numpy", "scipy", "chex", "flax", "optax", "pandas", "pydantic", "gymnasium", "xarray",
    "gymnax", "matplotlib", "tqdm", *sys.stdlib_module_names,
}  # fmt: skip
"""The packages that are not the user's own code."""


def package_of(code: Any) -> str:
    """The top-level package of a class or a function."""
    return str(getattr(code, "__module__", "")).partition(".")[0]


def is_built_in(code: Any) -> bool:
    """Whether a class or a function is part of rsjax."""
    return package_of(code) == "rsjax"


def own_frames(error: BaseException) -> traceback.StackSummary:
    """The frames of an error's traceback that lie in the user's code."""
    return traceback.StackSummary.extract(
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in LIBRARIES
    )


@contextlib.contextmanager
def attributed(owner: str) -> Iterator[None]:
    """Put `owner` ahead of an `InputError`. Any other error from the user's code gets a note that says whose it is."""
    try:
        yield
    except InputError as error:
        error.args = (f"{owner}: {error}",)
        raise
    except Exception as error:
        note_own_code(error, owner)
        raise


def note_own_code(error: Exception, owner: str) -> None:
    """If the error arose in the user's code, note where, and what that code was called for."""
    if (frames := own_frames(error)) and not any(OWN_CODE in note for note in getattr(error, "__notes__", [])):
        error.add_note(f"{OWN_CODE}, {frames[-1].name} at line {frames[-1].lineno} of {frames[-1].filename} ({owner}).")


def check_arguments(name: str, function: Callable[..., Any], arguments: Sequence[str]) -> None:
    """Require that `function` can be called with these positional arguments."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # A function written in C may have none.
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        raise InputError(f"{name} takes {signature}; it must take ({', '.join(arguments)}).") from None


def check_methods(instance: Any, base: type, required: Sequence[str], optional: Sequence[str] = ()) -> None:
    """Require the class of `instance` to give these methods of `base`, with the same arguments."""
    for name in (*required, *optional):
        inherited, title = getattr(base, name), f"{type(instance).__name__}.{name}"
        arguments = list(inspect.signature(inherited).parameters)[1:]
        if not callable(method := getattr(instance, name)):
            raise InputError(f"{title} is {method!r}, which hides the method of that name; rename the field.")
        if name in required and getattr(method, "__func__", None) is inherited:
            raise InputError(f"{title} is missing; define {name}({', '.join(['self', *arguments])}).")
        check_arguments(title, method, arguments)


def check_returned(name: str, value: Any, kind: type, advice: str) -> None:
    """Require what the method `name` returned to be a `kind`."""
    if not isinstance(value, kind):
        raise InputError(f"{name} returned {outline(value)}; {advice}")


def is_array(value: Any) -> bool:
    """Whether JAX takes `value` as one array of numbers."""
    if isinstance(value, np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct):
        return any(jax.dtypes.issubdtype(value.dtype, kind) for kind in (np.number, np.bool_))
    return isinstance(value, int | float)


def outline(value: Any) -> str:
    """What `value` is, in a few words.

    >>> outline(None), outline((1, 2)), outline(jax.numpy.ones(3, "int32"))
    ('None', 'a tuple of 2', 'an array int32[3]')
    """
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"an array {value.dtype}{list(value.shape)}"
    length = f" of {len(value)}" if isinstance(value, tuple | list) else ""
    return "None" if value is None else f"a {type(value).__name__}{length}"
