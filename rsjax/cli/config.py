"""From a configuration file to the library's objects."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rsjax import agents
from rsjax.agents.registry import KINDS
from rsjax.cli.feature_table import features_of
from rsjax.cli.paths import check_unpacked, located
from rsjax.cli.plugins import load_class
from rsjax.cli.schema import Config, Env, Kind
from rsjax.core import InputError, Node, check_choice, check_count, check_number, unknown
from rsjax.core.checks import check_keywords
from rsjax.core.user_code import note_own_code
from rsjax.envs.registry import PROBLEMS
from rsjax.io.sources import is_named, load
from rsjax.mdp import Environment, ProblemLike, as_problem
from rsjax.sweep import Dask, Grid, ProblemGrid, Submitit
from rsjax.sweep.play.remaining import RunOptions
from rsjax.sweep.request.arguments import Problems, Request
from rsjax.sweep.request.problem_grid import INSTANCE, MOST_PROBLEMS
from rsjax.sweep.tuning import Tuning

_EXECUTORS = {"submitit": Submitit, "dask": Dask}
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
    return Request.of(problems, learners, config.risk, name=_name_of(config.env), **options)


def tuning_of(config: Config, request: Request) -> Tuning | None:
    """How the settings of `request` are chosen, if the file has [tune]."""
    with _within("tune"):
        return None if config.tune is None else Tuning.of(request, config.tune.seeds, config.tune.episodes, None)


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
            swept[name] = [_value(maker, name, choice, folder) for choice in _swept(name, value)]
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


def _swept(name: str, value: Any) -> list[Any]:
    """The values in ``{sweep = [...]}``."""
    if list(value) != ["sweep"] or not isinstance(value["sweep"], list) or not value["sweep"]:
        raise InputError(f"{name} is {value}; give one value, or several as {{sweep = [0.1, 0.3]}}.")
    return value["sweep"]


def _problems(env: Env, folder: Path, memory: int | str | None) -> Problems:
    # A parameter's own value may be a table, so only the key `sweep` marks one that is swept.
    swept: dict[str, Any] = {
        name: _swept(f"params.{name}", value)
        for name, value in env.params.items()
        if isinstance(value, dict) and "sweep" in value
    }
    if isinstance(env.horizon, list):
        raise InputError(f"horizon is {env.horizon}; to try each value, write horizon = {{sweep = {env.horizon}}}.")
    if own_horizon := isinstance(env.horizon, dict):
        if "horizon" in env.params:
            raise InputError("horizon is swept, and [env.params] has it too; keep one of the two.")
        swept = {"horizon": _swept("horizon", env.horizon), **swept}
    if env.instances is not None:
        swept[INSTANCE] = _instance_seeds(env)
    if not swept:
        return _problem(env, env.params, folder, memory)

    def build(**values: Any) -> ProblemLike:
        with _within("env"):
            own = env.model_copy(update={"horizon": values.pop("horizon")}) if own_horizon else env
            return _problem(own, env.params | values, folder, memory)

    return ProblemGrid(build, _name_of(env), **swept)


def _instance_seeds(env: Env) -> range:
    generators = [name for name, builder in PROBLEMS.items() if INSTANCE in inspect.signature(builder).parameters]
    if env.source not in generators:
        raise InputError(
            f"instances needs a generator, and {env.source!r} is not one. They are: {', '.join(generators)}."
        )
    first = check_count("params.seed", env.params.get(INSTANCE, 0), at_least=0)
    return range(first, first + check_count("instances", env.instances, at_most=MOST_PROBLEMS))


def _name_of(env: Env) -> str:
    return env.source.rpartition("/")[2]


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
