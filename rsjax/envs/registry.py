"""The built-in problems by name."""

from collections.abc import Callable
from typing import Any, TypeVar

Builder = TypeVar("Builder", bound=Callable[..., Any])

PROBLEMS: dict[str, Callable[..., Any]] = {}
"""Each builder takes keyword arguments only. One that takes `seed` is a generator of instances."""


def built_in(name: str) -> Callable[[Builder], Builder]:
    """Register a builder under the name that commands and configuration files use."""

    def register(builder: Builder) -> Builder:
        PROBLEMS[name] = builder
        return builder

    return register
