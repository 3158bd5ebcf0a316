"""Grids of a problem's parameters."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from rsjax.core import InputError, check_memory
from rsjax.core.xla.memory import tree_bytes
from rsjax.mdp import ProblemLike
from rsjax.sweep.request.grid import checked_values, with_settings

MOST_PROBLEMS = 100_000
INSTANCE = "seed"


class ProblemGrid(Mapping[str, ProblemLike]):
    """A problem for every combination of some parameters: ``ProblemGrid(envs.riverswim, horizon=[10, 20, 40])``.

    Each parameter becomes a coordinate of the results. The parameter `seed` is the exception: its values give instances
    of one problem, over which intervals are taken and settings are tuned. A grid has at most 100,000 problems, and each
    is built only when it is read.

    Args:
        build: A function from these keyword arguments to a problem.
        name: The start of each label, as in ``riverswim[horizon=10]``. By default, the function's name.
        values: The values of each parameter.
    """

    def __init__(self, build: Callable[..., ProblemLike], name: str | None = None, /, **values: Iterable[Any]) -> None:
        if not callable(build):
            raise InputError(f"build is {build!r}; give a function that makes a problem, such as envs.riverswim.")
        own = getattr(getattr(build, "func", build), "__name__", "")
        name = name or (own if own.isidentifier() else "problem")
        self._build, self._values = build, checked_values(values, MOST_PROBLEMS, "problems")
        combinations = (dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*self._values.values()))
        self._settings = {with_settings(name, settings): settings for settings in combinations}

    def __len__(self) -> int:
        return len(self._settings)

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings)

    def __getitem__(self, label: str) -> ProblemLike:
        problem = self._build(**self._settings[label])
        check_memory(f"{len(self):,} problems like {label}", len(self) * tree_bytes(problem), "Use fewer of them.")
        return problem

    def __repr__(self) -> str:
        return f"ProblemGrid({', '.join(f'{name}={values}' for name, values in self._values.items())})"


def variants_of(problems: Any) -> list[dict[str, Any]]:
    """For each problem of a grid, its swept parameters apart from the instance's seed. Other problems give no list."""
    listed = problems._settings.values() if isinstance(problems, ProblemGrid) else []
    return [{name: value for name, value in settings.items() if name != INSTANCE} for settings in listed]


def count_instances(problems: Any) -> int:
    """How many instances a grid has of each variant, or 0 if it has none."""
    return len(problems._values.get(INSTANCE, ())) if isinstance(problems, ProblemGrid) else 0
