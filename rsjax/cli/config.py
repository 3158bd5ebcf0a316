"""From a configuration file to the library's objects."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rsjax import agents
from rsjax.agents.registry import KINDS
from rsjax.cli.feature_table import features_of
from rsjax.cli.paths import check_unpacked, located
from rsjax.cli.plugins import load_class
from rsjax.cli.schema import Config, Env, Kind
from rsjax.core import InputError, Node, check_choice, check_count, check_memory, check_number, unknown
from rsjax.core.checks import check_keywords
from rsjax.core.user_code import note_own_code
from rsjax.core.xla.memory import tree_bytes
from rsjax.envs.registry import PROBLEMS
from rsjax.io.sources import is_named, load
from rsjax.mdp import Environment, ProblemLike, as_problem
from rsjax.sweep import Dask, Grid, Submitit
from rsjax.sweep.play.remaining import RunOptions
from rsjax.sweep.request.arguments import Problems, Request

_EXECUTORS = {"submitit": Submitit, "dask": Dask}
_MOST_INSTANCES = 100_000
_REPLAN_HINT = 'Give the factor by which the episodes grow between plans, such as 1.01, or "doubling".'


def request_of(config: Config, folder: Path, memory: int | str | None = None) -> Request:
    """The sweep that `config` describes. Its paths are relative to `folder`, and its files must unpack in `memory`."""
    learners = {}
    for label, table in config.agents.items():
        with _within(f"agents.{label}"):
            learners[label] = _agent(table, folder)
    with _within("env"):
        problems = _problems(config.env, folder, memory)
    options = config.model_dump(include={"episodes", "seeds", "record", "dtype", "rollouts", "block_size", "reference"})
    return Request.of(problems, learners, config.risk, name=config.env.source.rpartition("/")[2], **options)


def options_of(config: Config, out: Path, memory: str | None, progress: bool | None) -> RunOptions:
    """Where and how the sweep runs. The command line's `memory` goes before the file's."""
    executor = None
    if config.executor is not None:
        with _within("executor"):
            check_choice("kind", config.executor.kind, _EXECUTORS)
            executor = _construct(_EXECUTORS[config.executor.kind], config.executor.parameters)
    return RunOptions(out, memory or config.memory, executor, config.checkpoint_seconds, config.keep_policies, progress)


@contextlib.contextmanager
def _within(table: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"in [{table}], {error}") from None
    except Exception as error:
        note_own_code(error, f"[{table}]")
        raise


def _construct(maker: Any, parameters: dict[str, Any], also: Sequence[str] = ()) -> Any:
    check_keywords("key", maker, parameters, ["kind", *also])
    return maker(**parameters)


def _agent(table: Kind, folder: Path) -> Grid:
    if ":" in table.kind:
        maker = load_class(table.kind, folder, agents.Agent)
    elif table.kind in KINDS:
        maker = getattr(agents, KINDS[table.kind])
    else:
        raise unknown("kind", table.kind, [*KINDS, "FILE.py:CLASS"])
    fixed, swept = {}, {}
    for name, value in table.parameters.items():
        if isinstance(value, dict):
            if list(value) != ["sweep"] or not isinstance(value["sweep"], list) or not value["sweep"]:
                raise InputError(f"{name} is {value}; give one value, or several as {{sweep = [0.1, 0.3]}}.")
            swept[name] = [_value(maker, name, choice, folder) for choice in value["sweep"]]
        else:
            fixed[name] = _value(maker, name, value, folder)
    first = fixed | {name: values[0] for name, values in swept.items()}
    if "replan" not in first or "replan" in maker.__dataclass_fields__:
        return Grid(_construct(maker, first, also=["replan"]), **swept)
    for rule in swept.get("replan", [first["replan"]]):
        check_number("replan", rule, at_least=1, names=["doubling"], hint=_REPLAN_HINT)
    rule = first.pop("replan")
    return Grid(agents.Replan(_construct(maker, first, also=["replan"])).replace(replan=rule), **swept)


def _value(maker: Any, name: str, value: Any, folder: Path) -> Any:
    """A TOML value as an agent takes it: a list as a tuple, and a plug-in estimator as an object."""
    if name == "estimator" and isinstance(value, str) and ":" in value:
        return _construct(load_class(value, folder, Node), {})
    if not isinstance(value, list):
        return value
    default = next(
        (field.default for field in dataclasses.fields(maker) if field.name == name), None if name == "replan" else ()
    )
    if default is None or isinstance(default, int | float | str):
        raise InputError(f"{name} is {value}; to try each value, write {name} = {{sweep = {value}}}.")
    return tuple(value)


class _Instances(Mapping[str, ProblemLike]):
    """A generator's problems by label. Each is built when it is read, so a sweep can be sized before any is."""

    def __init__(self, env: Env, seeds: range, folder: Path, memory: int | str | None) -> None:
        self._env, self._folder, self._memory = env, folder, memory
        self._seeds = {f"{env.source}[seed={seed}]": seed for seed in seeds}

    def __len__(self) -> int:
        return len(self._seeds)

    def __iter__(self) -> Iterator[str]:
        return iter(self._seeds)

    def __getitem__(self, label: str) -> ProblemLike:
        with _within("env"):
            problem = _problem(self._env, self._env.params | {"seed": self._seeds[label]}, self._folder, self._memory)
            check_memory(f"{len(self):,} instances", len(self) * tree_bytes(problem), "Use fewer instances.")
        return problem


def _problems(env: Env, folder: Path, memory: int | str | None) -> Problems:
    if env.instances is None:
        return _problem(env, env.params, folder, memory)
    generators = [name for name, builder in PROBLEMS.items() if "seed" in inspect.signature(builder).parameters]
    if env.source not in generators:
        raise InputError(
            f"instances needs a generator, and {env.source!r} is not one. They are: {', '.join(generators)}."
        )
    check_count("instances", env.instances, at_most=_MOST_INSTANCES)
    first = check_count("params.seed", env.params.get("seed", 0), at_least=0)
    return _Instances(env, range(first, first + env.instances), folder, memory)


def _problem(env: Env, params: dict[str, Any], folder: Path, memory: int | str | None) -> ProblemLike:
    source: Any = env.source
    options = {name: getattr(env, name) for name in ("horizon", "start", "discount", "resolution", "model", "layout")}
    if not is_named(source):
        path = located(source, folder)
        if os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
            source = path
            check_unpacked(path, memory)
        elif ":" in source[2:]:
            source, params = _construct(load_class(source, folder, Environment), params), {}
        elif path.suffix:
            source = path
    problem = load(source, params=params, reward_range=env.reward_range, **options)
    if env.features is not None:
        if not isinstance(as_problem(problem).mdp, Environment):
            raise InputError(f"[env.features] is for a problem with no table, and {env.source!r} has one.")
        problem = as_problem(problem).replace(features=features_of(env.features, folder))
    tables = {name: table for name in ("models", "values", "policies") if (table := getattr(env, name)) is not None}
    if tables:
        from rsjax.cli.classes import attach_classes

        problem = attach_classes(as_problem(problem), tables, folder, memory)
    return problem if env.return_range is None else as_problem(problem).replace(return_range=env.return_range)
