"""Hypothesis classes from the [env.models], [env.policies] and [env.values] tables of a configuration."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from rsjax import hypotheses, io
from rsjax.cli.paths import check_unpacked, located
from rsjax.cli.plugins import load_function
from rsjax.core import InputError, check_choice, unknown
from rsjax.core.checks import check_keywords
from rsjax.hypotheses import LinearMixture, ModelClass, ParametricModels, PolicyClass, ValueClass
from rsjax.io.archive import read_arrays
from rsjax.io.files import read_bytes
from rsjax.io.sources import is_named
from rsjax.mdp import MDP, Problem, ProblemLike, as_mdp, as_problem


@dataclasses.dataclass(frozen=True)
class _Basis:
    """The problem so far, whose horizon and start the models take, and the folder that paths start from."""

    problem: Problem
    folder: Path
    memory: int | str | None

    def path(self, name: str) -> Path:
        check_unpacked(path := located(name, self.folder), self.memory)
        return path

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
        return as_mdp(io.load(source if is_named(source) else self.path(source), params=params or None, **self.options))

    def arrays(self, path: str, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Any]:
        arrays = read_arrays(read_bytes(self.path(path), expansion=4), path)
        for name in sorted(arrays.keys() - {*required, *optional}):
            raise unknown(f"array in {path}", name, [*required, *optional])
        if missing := [name for name in required if name not in arrays]:
            raise InputError(f"{path} has no array named {missing[0]!r}; it needs {', '.join(required)}.")
        return arrays

    def needs(self, name: str) -> Any:
        if (found := getattr(self.problem, name)) is None:
            raise InputError(f"this kind is built from the problem's {name}; add an [env.{name}] table.")
        return found


def _file_models(basis: _Basis, *, path: str) -> ModelClass:
    return ModelClass.of(io.load_models(basis.path(path), **basis.options))


def _listed_models(basis: _Basis, *, sources: list[str]) -> ModelClass:
    return ModelClass.of([basis.load(source) for source in sources])


def _product_models(basis: _Basis, *, sources: list[str]) -> ModelClass:
    return hypotheses.product_models([[basis.load(source) for source in sources]] * basis.problem.mdp.horizon)


def _grid_models(basis: _Basis, *, source: str, grid: dict[str, list[Any]]) -> ModelClass:
    return hypotheses.grid_models(lambda **point: basis.load(source, **point), grid)


def _mixture_models(
    basis: _Basis, *, sources: list[str], divisions: int | None = None, weights: list[list[float]] | None = None
) -> ModelClass:
    return hypotheses.mixture_models([basis.load(source) for source in sources], weights=weights, divisions=divisions)


def _low_rank_models(basis: _Basis, *, path: str) -> ModelClass:
    labels, arrays = basis.problem.mdp.labels, basis.arrays(path, ["phis", "psis", "rewards"], ["reward_probs"])
    return hypotheses.low_rank_models(**arrays, **dataclasses.asdict(labels), **basis.options)


def _factored_models(basis: _Basis, *, path: str, parents: list[list[int]]) -> ModelClass:
    names = [f"factor_{index}" for index in range(len(parents))]
    labels, arrays = basis.problem.mdp.labels, basis.arrays(path, [*names, "rewards"], ["reward_probs"])
    factors = [arrays.pop(name) for name in names]
    return hypotheses.factored_models(factors, parents, **arrays, **dataclasses.asdict(labels), **basis.options)


def _linear_mixture(
    basis: _Basis, *, sources: list[str] | None = None, path: str | None = None, shared: bool = True
) -> LinearMixture:
    if (sources is None) == (path is None):
        raise InputError("give the bases either as a list of sources or as the path of a file of models.")
    bases = io.load_models(basis.path(path), **basis.options) if path else [basis.load(one) for one in sources or ()]
    return hypotheses.linear_mixture(bases, shared=shared)


def _parametric_models(basis: _Basis, *, family: str, bounds: list[list[float]]) -> ParametricModels:
    function = load_function(family, basis.folder)
    wanted = inspect.signature(function).parameters
    options = {name: value for name, value in basis.options.items() if name in wanted}
    return hypotheses.parametric_models(functools.partial(function, **options), bounds)


def _all_policies(basis: _Basis, *, markov: bool = False) -> PolicyClass:
    return hypotheses.all_policies(basis.problem, markov=markov)


def _optimal_policies(basis: _Basis, *, risk: str | list[str]) -> PolicyClass:
    return hypotheses.optimal_policies(basis.needs("models"), risk)


def _softmax_policies(basis: _Basis, *, path: str, sharpness: float = 1.0) -> PolicyClass:
    return hypotheses.softmax_policies(basis.problem, **basis.arrays(path, ["utilities"]), sharpness=sharpness)


def _listed_policies(basis: _Basis, *, paths: list[str]) -> PolicyClass:
    return PolicyClass.of(basis.problem, [io.load_policy(basis.path(path)) for path in paths])


def _closure_values(basis: _Basis) -> ValueClass:
    return hypotheses.closure_values(basis.needs("models"), basis.needs("policies"))


def _model_values(basis: _Basis) -> ValueClass:
    return hypotheses.model_values(basis.needs("models"), basis.needs("policies"))


def _greedy_closure_values(basis: _Basis, *, risk: str | list[str]) -> ValueClass:
    return hypotheses.greedy_closure(basis.needs("models"), risk)


def _optimal_values(basis: _Basis, *, risk: str | list[str]) -> ValueClass:
    return hypotheses.optimal_values(basis.needs("models"), risk)


def _file_values(basis: _Basis, *, path: str) -> ValueClass:
    names = [f"step_{step}" for step in range(basis.problem.mdp.horizon)]
    arrays = basis.arrays(path, names)
    return ValueClass.of(basis.problem, [arrays[name] for name in names])


# In the order of building: policies may come from the models, and values from both.
KINDS: dict[str, dict[str, Callable[..., Any]]] = {
    "models": {
        "file": _file_models,
        "list": _listed_models,
        "product": _product_models,
        "grid": _grid_models,
        "mixture": _mixture_models,
        "low-rank": _low_rank_models,
        "factored": _factored_models,
        "linear-mixture": _linear_mixture,
        "parametric": _parametric_models,
    },
    "policies": {
        "all": _all_policies,
        "optimal": _optimal_policies,
        "softmax": _softmax_policies,
        "list": _listed_policies,
    },
    "values": {
        "closure": _closure_values,
        "models": _model_values,
        "greedy-closure": _greedy_closure_values,
        "optimal": _optimal_values,
        "file": _file_values,
    },
}
"""The builder of each kind of class. Its keyword arguments are the keys of the table."""


def attach_classes(
    problem: ProblemLike, tables: Mapping[str, Any], folder: Path | str, memory: int | str | None = None
) -> Problem:
    """`problem` with the classes that `tables` describe, in place of any that it had. Paths start from `folder`."""
    problem = as_problem(problem)
    for name in sorted(tables.keys() - KINDS.keys()):
        raise unknown("table of [env]", name, KINDS)
    for name, kinds in KINDS.items():
        if name in tables:
            try:
                as_mdp(problem)
                builder, arguments = _read(tables[name], kinds)
                problem = problem.replace(**{name: builder(_Basis(problem, Path(folder), memory), **arguments)})
            except InputError as error:
                raise type(error)(f"[env.{name}]: {error}") from None
    return problem


def _read(table: Any, kinds: Mapping[str, Callable[..., Any]]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The table's builder, and its checked arguments."""
    if not isinstance(table, Mapping) or not isinstance(table.get("kind"), str):
        raise InputError(f"it must be a table with a kind, one of: {', '.join(kinds)}.")
    arguments = dict(table)
    check_choice("kind", kind := arguments.pop("kind"), kinds)
    check_keywords(f"key of kind {kind!r}", functools.partial(kinds[kind], None), arguments)
    for key, value in arguments.items():
        try:
            pydantic.TypeAdapter(kinds[kind].__annotations__[key]).validate_python(value, strict=True)
        except pydantic.ValidationError as error:
            raise InputError(f"{key} is {value!r}. {error.errors()[0]['msg']}.") from None
    return kinds[kind], arguments
