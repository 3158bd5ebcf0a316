"""Built-in problems by name, with the options that every source takes."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rsjax.core import InputError, check_number
from rsjax.core.checks import check_keywords
from rsjax.envs.registry import PROBLEMS
from rsjax.mdp import MDP, Environment, Problem, ProblemLike, as_problem
from rsjax.mdp.horizon import check_horizon
from rsjax.mdp.inputs import start_law, terminal_rewards, warn_of_idle_start


def build(name: str, params: Mapping[str, Any], **options: Any) -> ProblemLike:
    """A built-in problem. An option goes to the builder if it takes it, and is otherwise applied to the result."""
    builder = PROBLEMS[name]
    takes = inspect.signature(builder).parameters
    check_keywords(f"parameter of {name}", builder, params)
    for key, value in params.items():
        if options.get(key) not in (None, value):
            raise InputError(f"{key} is {options[key]!r}, and {value!r} in the params of {name}; give it once.")
    given = {key: value for key, value in options.items() if value is not None}
    passed = {key: value for key, value in given.items() if key in takes and (key, value) != ("horizon", math.inf)}
    problem = builder(**{**params, **passed})
    return adjust(problem, name, **{key: value for key, value in given.items() if key not in passed})


def adjust(problem: ProblemLike, name: str, **options: Any) -> ProblemLike:
    """`problem` with another horizon, start, discount, resolution or terminal reward."""
    options = {key: value for key, value in options.items() if value is not None}
    if not options:
        return problem
    whole, first = as_problem(problem), next(iter(options))
    if not isinstance(whole.mdp, MDP):
        env = _adjust_environment(whole.mdp, name, options)
        return problem.replace(mdp=env) if isinstance(problem, Problem) else env
    if whole._classes:
        raise InputError(f"the hypothesis classes of {name} are built for its own {first}; leave {first} out.")
    mdp = _adjust(whole.mdp, name, **options)
    return problem.replace(mdp=mdp) if isinstance(problem, Problem) else mdp


def _adjust_environment(env: Environment, name: str, options: dict[str, Any]) -> Environment:
    """`env` with another `resolution` or `reward_range`, where it has a field of that name."""
    for key in options:
        if key not in ("resolution", "reward_range"):
            raise InputError(f"{name} has no table of outcomes, so {key} does not apply to it; leave {key} out.")
        if key not in env.__dataclass_fields__:
            raise InputError(
                f"{name} has no table of outcomes, and no field {key} to set; leave {key} out, or give it in the class."
            )
    check_number("resolution", options.get("resolution"), above=0, optional=True)
    return env.replace(**{key: tuple(value) if isinstance(value, list) else value for key, value in options.items()})


def _adjust(
    mdp: MDP,
    name: str,
    *,
    horizon: Any = None,
    start: Any = None,
    discount: Any = None,
    resolution: Any = None,
    terminal_reward: Any = None,
) -> MDP:
    if start is not None:
        mdp = mdp.replace(start=start_law(start, mdp.labels))
        warn_of_idle_start(start, mdp.labels, np.asarray(mdp.terminal)[None])
    if terminal_reward is not None:
        mdp = mdp._with(terminal_reward=terminal_rewards(terminal_reward, mdp.labels))
    if horizon is not None:
        if (horizon := check_horizon(horizon)) != mdp.horizon and not mdp.stationary:
            raise InputError(f"horizon is {horizon}, but {name} has a table for each of {mdp.horizon} steps.")
        mdp = mdp._with(horizon=horizon)
    if discount is not None:
        check_number("discount", discount, above=0, at_most=1)
        mdp = mdp._with(discount=float(discount))
    if horizon is None and discount is None and resolution is None and terminal_reward is None:
        return mdp
    chosen = None if mdp.lattice.automatic or mdp.endless else mdp.lattice.step
    return mdp.with_resolution(chosen if resolution is None else resolution)
