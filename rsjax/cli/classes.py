"""Hypothesis classes from the [env.models], [env.policies] and [env.values] tables of a configuration."""

import dataclasses
import inspect
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from rsjax import hypotheses, io
from rsjax.core.errors import InputError, unknown
from rsjax.envs.registry import PROBLEMS
from rsjax.hypotheses import ModelClass, PolicyClass, ValueClass
from rsjax.mdp import MDP, Problem
from rsjax.mdp.problem import ProblemLike, as_mdp, as_problem


@dataclasses.dataclass(frozen=True)
class _Site:
    """The problem so far, whose horizon and start the models take, and the folder that paths start from."""

    problem: Problem
    folder: Path

    @property
    def options(self) -> dict[str, Any]:
        mdp = as_mdp(self.problem)
        return {
            "horizon": mdp.horizon,
            "start": {state: float(mass) for state, mass in zip(mdp.labels.states, mdp.start, strict=True) if mass},
            "discount": mdp.discount,
            "resolution": mdp.lattice.resolution,
        }

    def load(self, source: str, **params: Any) -> MDP:
        named = source in PROBLEMS or source.startswith("gym:")
        return as_mdp(io.load(source if named else self.folder / source, params=params or None, **self.options))

    def arrays(self, path: str, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Any]:
        try:
            with np.load(self.folder / path, allow_pickle=False) as archive:
                arrays = dict(archive)
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"path {path!r} cannot be read as an .npz file of numbers: {error}") from None
        for name in sorted(arrays.keys() - {*required, *optional}):
            raise unknown(f"array in {path}", name, [*required, *optional])
        if missing := [name for name in required if name not in arrays]:
            raise InputError(f"{path} has no array named {missing[0]!r}; it needs {', '.join(required)}.")
        return arrays

    def needs(self, name: str) -> Any:
        if (found := getattr(self.problem, name)) is None:
            raise InputError(f"this kind is built from the problem's {name}; add an [env.{name}] table.")
        return found


def _file_models(site: _Site, *, path: str) -> ModelClass:
    return ModelClass.of(io.load_models(site.folder / path, **site.options))


def _listed_models(site: _Site, *, sources: list[str]) -> ModelClass:
    return ModelClass.of([site.load(source) for source in sources])


def _product_models(site: _Site, *, sources: list[str]) -> ModelClass:
    return hypotheses.product_models([[site.load(source) for source in sources]] * site.problem.mdp.horizon)


def _grid_models(site: _Site, *, source: str, grid: dict[str, list[Any]]) -> ModelClass:
    return hypotheses.grid_models(lambda **point: site.load(source, **point), grid)


def _mixture_models(
    site: _Site, *, sources: list[str], divisions: int | None = None, weights: list[list[float]] | None = None
) -> ModelClass:
    return hypotheses.mixture_models([site.load(source) for source in sources], weights=weights, divisions=divisions)


def _low_rank_models(site: _Site, *, path: str) -> ModelClass:
    labels, arrays = site.problem.mdp.labels, site.arrays(path, ["phis", "psis", "rewards"], ["reward_probs"])
    return hypotheses.low_rank_models(**arrays, **dataclasses.asdict(labels), **site.options)


def _all_policies(site: _Site, *, markov: bool = False) -> PolicyClass:
    return hypotheses.all_policies(site.problem, markov=markov)


def _optimal_policies(site: _Site, *, risk: str | list[str]) -> PolicyClass:
    return hypotheses.optimal_policies(site.needs("models"), risk)


def _softmax_policies(site: _Site, *, path: str, sharpness: float = 1.0) -> PolicyClass:
    return hypotheses.softmax_policies(site.problem, site.arrays(path, ["utilities"])["utilities"], sharpness=sharpness)


def _listed_policies(site: _Site, *, paths: list[str]) -> PolicyClass:
    return PolicyClass.of(site.problem, [io.load_policy(site.folder / path) for path in paths])


def _closure_values(site: _Site) -> ValueClass:
    return hypotheses.closure_values(site.needs("models"), site.needs("policies"))


def _model_values(site: _Site) -> ValueClass:
    return hypotheses.model_values(site.needs("models"), site.needs("policies"))


def _file_values(site: _Site, *, path: str) -> ValueClass:
    names = [f"step_{step}" for step in range(site.problem.mdp.horizon)]
    arrays = site.arrays(path, names)
    return ValueClass.of(site.problem, [arrays[name] for name in names])


# In the order of building: policies may come from the models, and values from both.
KINDS: dict[str, dict[str, Callable[..., Any]]] = {
    "models": {
        "file": _file_models,
        "list": _listed_models,
        "product": _product_models,
        "grid": _grid_models,
        "mixture": _mixture_models,
        "low-rank": _low_rank_models,
    },
    "policies": {
        "all": _all_policies,
        "optimal": _optimal_policies,
        "softmax": _softmax_policies,
        "list": _listed_policies,
    },
    "values": {"closure": _closure_values, "models": _model_values, "file": _file_values},
}
"""The builder of each kind of class. Its keyword arguments are the keys of the table."""


def attach_classes(problem: ProblemLike, tables: Mapping[str, Any], folder: Path | str) -> Problem:
    """`problem` with the classes that `tables` describe, in place of any that it had. Paths start from `folder`."""
    problem = as_problem(problem)
    for name in sorted(tables.keys() - KINDS.keys()):
        raise unknown("table of [env]", name, KINDS)
    for name, kinds in KINDS.items():
        if name in tables:
            try:
                as_mdp(problem)
                builder, arguments = _read(tables[name], kinds)
                problem = problem.replace(**{name: builder(_Site(problem, Path(folder)), **arguments)})
            except InputError as error:
                raise type(error)(f"[env.{name}]: {error}") from None
    return problem


def _read(table: Any, kinds: Mapping[str, Callable[..., Any]]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The table's builder, and its checked arguments."""
    if not isinstance(table, Mapping) or not isinstance(table.get("kind"), str):
        raise InputError(f"it must be a table with a kind, one of: {', '.join(kinds)}.")
    arguments = dict(table)
    if (kind := arguments.pop("kind")) not in kinds:
        raise unknown("kind", kind, kinds)
    _, *parameters = inspect.signature(kinds[kind]).parameters.values()
    for key in sorted(arguments.keys() - {parameter.name for parameter in parameters}):
        raise unknown(f"key of kind {kind!r}", key, (parameter.name for parameter in parameters))
    for parameter in parameters:
        if (key := parameter.name) in arguments:
            try:
                pydantic.TypeAdapter(parameter.annotation).validate_python(arguments[key], strict=True)
            except pydantic.ValidationError as error:
                raise InputError(f"{key} is {arguments[key]!r}. {error.errors()[0]['msg']}.") from None
        elif parameter.default is parameter.empty:
            raise InputError(f"kind {kind!r} needs the key {key}; add it.")
    return kinds[kind], arguments
