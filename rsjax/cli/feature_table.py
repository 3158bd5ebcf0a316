"""Features from the [env.features] table of a configuration."""

from pathlib import Path
from typing import Any

from rsjax.cli.plugins import load_function
from rsjax.core import InputError, unknown
from rsjax.core.checks import check_keywords
from rsjax.features.boxes import KINDS


def features_of(table: dict[str, Any], folder: Path) -> Any:
    """Ready features by their kind, or the function or `Basis` that "file.py:name" names."""
    parameters = dict(table)
    kind = parameters.pop("kind", None)
    if not isinstance(kind, str) or (kind not in KINDS and ":" not in kind):
        raise unknown("kind of features", kind, [*KINDS, "FILE.py:NAME"])
    maker = KINDS[kind] if kind in KINDS else load_function(kind, folder)
    if isinstance(maker, type):
        check_keywords("key", maker, parameters, ["kind"])
        return maker(**parameters)
    if parameters:
        raise InputError(f"{kind} is a function of the observation, and takes no key such as {next(iter(parameters))}.")
    return maker
