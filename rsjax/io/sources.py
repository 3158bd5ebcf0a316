"""One entry point for every source of problems."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rsjax.core import InputError, unknown
from rsjax.envs.registry import PROBLEMS
from rsjax.io import arrays, gym, gymnax, named
from rsjax.io.files import read_bytes
from rsjax.io.foreign import refuse_foreign
from rsjax.io.tables.sheet import parse_frame, parse_text
from rsjax.io.tables.transitions import COLUMNS, TransitionTable, all_models, one_model, read_transitions
from rsjax.mdp import MDP, Environment, Id, Problem, Start, TerminalReward
from rsjax.mdp.model import align


def load(
    source: Any,
    *,
    horizon: int | None = None,
    start: Start = None,
    discount: float | None = None,
    resolution: float | None = None,
    model: Id | None = None,
    params: Mapping[str, Any] | None = None,
    terminal_reward: TerminalReward = None,
    layout: str | None = None,
    reward_range: tuple[float, float] | None = None,
) -> Any:
    """Read or build a problem.

    Args:
        source: The path of a transition table, an .npz file or a .mat file; "gym:ID" or a Gymnasium environment;
            "gymnax:ID"; a built-in problem's name; a pandas frame; a mapping from names to arrays; a pair (P, R) in
            pymdptoolbox's layout; QuantEcon's DiscreteDP, or a tuple of its arguments; or a problem to change.
        horizon: The number of steps. By default the source's own, if it has one.
        start: A state's id, or a mapping from ids to probabilities. By default the source's own, else the lowest
            numeric id. Named states need it.
        discount: Step h's reward counts ``discount ** h`` times. By default the source's own, else 1.
        resolution: Round discounted rewards to multiples of this. By default their common step if that is affordable.
            With no table, the spacing of the grid on which the linear agents keep the reward so far.
        model: Which model to take from a table with an idoutcome column.
        params: Keyword arguments for a built-in problem or for `gymnasium.make`. For gymnax, fields of its parameters
            and arguments of its constructor.
        terminal_reward: What each state pays at the horizon, or costs in a problem of costs: a mapping from ids, or S
            numbers. It replaces the source's own.
        layout: The order of the axes of an array of transitions: "state-first" for (S, A, S), "action-first" for
            (A, S, S) or "action-last" for (S, S, A). It is needed only if the shape cannot tell.
        reward_range: The least and greatest reward of one step of a gymnax environment.

    Returns:
        An `MDP`; a `Problem` if the source has features or hypothesis classes; an `Environment` if it has no table.

    >>> load("riverswim", horizon=3, start=5, params={"large": 10}).lattice.highest
    30.0
    """
    options: dict[str, Any] = {"horizon": horizon, "start": start, "discount": discount, "resolution": resolution}
    options["terminal_reward"] = terminal_reward
    plain = {**options, "discount": 1.0 if discount is None else discount}
    if params is not None and not isinstance(params, Mapping):
        raise InputError(f"params is {params!r}; it must map names to values.")
    if reward_range is not None:
        if not isinstance(source, Environment) and not (isinstance(source, str) and source.startswith("gymnax:")):
            raise InputError(
                f"reward_range is {reward_range}, but only gymnax:ID and an Environment take one; leave it out."
            )
        options["reward_range"] = reward_range
    if is_named(source):
        _refuse_model(model, source)
        _refuse_layout(layout, source)
        if source.startswith("gymnax:"):
            env = gymnax.read_registered(source.removeprefix("gymnax:"), params or {}, options.pop("horizon"))
            return named.adjust(env, source, **options)
        if source in PROBLEMS:
            return named.build(source, params or {}, **options)
        return gym.read_registered(source.removeprefix("gym:"), params or {}, **plain)
    found = _open(source, layout)
    if params:
        raise InputError(
            f"params is {dict(params)}, but only built-in problems and gym:ID or gymnax:ID take params; leave it out."
        )
    if not isinstance(found, arrays.NamedArrays):
        _refuse_layout(layout, "this source")
    if isinstance(found, TransitionTable):
        return one_model(found, model, **plain)
    _refuse_model(model, "this source")
    if found is not None:
        try:
            return arrays.from_named_arrays(found, layout=layout, **options)
        except InputError as error:
            raise type(error)(f"{source}: {error}" if isinstance(source, str | os.PathLike) else str(error)) from None
    if isinstance(source, MDP | Problem | Environment):
        return named.adjust(source, "the problem", **options)
    if gym.is_environment(source):
        return gym.read_environment(source, **plain)
    if hasattr(source, "default_params"):
        raise InputError("the source is a gymnax environment; give rsjax.envs.from_gymnax(env, params).")
    raise InputError(
        f'the source is a {type(source).__name__}; give a path, a built-in problem\'s name, "gym:ID", a pandas frame, '
        "a mapping of arrays, a pair (P, R) of pymdptoolbox arrays or QuantEcon's DiscreteDP."
    )


def is_named(source: Any) -> bool:
    """Whether `source` is the name of a built-in problem, or of an environment of Gymnasium or gymnax."""
    return isinstance(source, str) and (source in PROBLEMS or source.startswith(("gym:", "gymnax:")))


def load_models(
    source: Any,
    *,
    horizon: int | None = None,
    start: Start = None,
    discount: float | None = None,
    resolution: float | None = None,
    terminal_reward: TerminalReward = None,
) -> list[MDP]:
    """Every model of a transition table (a path or a frame), in the order of its idoutcome ids and on one lattice.

    The options are those of `load`.
    """
    found = _open(source)
    if not isinstance(found, TransitionTable):
        raise InputError("only a transition table can hold several models; give the path of one, or a pandas frame.")
    discount = 1.0 if discount is None else discount
    mdps = all_models(
        found, horizon=horizon, start=start, discount=discount, resolution=resolution, terminal_reward=terminal_reward
    )
    return align(mdps, resolution=resolution)


def _open(source: Any, layout: str | None = None) -> TransitionTable | arrays.NamedArrays | None:
    """The outcomes of a table, the arrays of a file or an object, or None if `source` has neither."""
    if isinstance(source, pd.DataFrame):
        return read_transitions(parse_frame(source, "the frame", COLUMNS))
    if isinstance(source, MDP | Problem | Environment) or gym.is_environment(source):
        return None
    if not isinstance(source, str | os.PathLike):
        return _as_table(arrays.name_arrays(source, layout), "the mapping")
    path, name = Path(os.path.expanduser(source)), str(source)  # noqa: PTH111 (Path.expanduser can raise)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        raise _not_found(path)
    content = read_bytes(path, expansion=4) if path.suffix.lower() in (".npz", ".mat") else read_bytes(path)
    if content.startswith(b"PK\x03\x04"):
        return _as_table(arrays.NamedArrays(arrays.read_arrays(content, name)), name)
    if arrays.is_matlab(content, name):
        return arrays.read_matlab(content, name)
    try:
        sheet = parse_text(content, name, COLUMNS)
    except InputError:
        refuse_foreign(content, name)
        raise
    return read_transitions(sheet)


def _as_table(found: arrays.NamedArrays | None, name: str) -> TransitionTable | arrays.NamedArrays | None:
    """The arrays, or the table that they are the columns of."""
    if found is None or COLUMNS.missing(list(found.arrays)):
        return found
    shapes = {key: np.asarray(column, object).shape for key, column in found.arrays.items()}
    if len(set(shapes.values())) > 1 or any(len(shape) != 1 for shape in shapes.values()):
        listed = ", ".join(f"{key} {shape}" for key, shape in shapes.items())
        raise InputError(f"{name} has the shapes {listed}; a table's columns must be vectors of one length.")
    return read_transitions(parse_frame(pd.DataFrame(dict(found.arrays)), name, COLUMNS))


def _not_found(path: Path) -> InputError:
    if path.suffix or len(path.parts) > 1:
        return InputError(f"there is no file {path}; check the path.")
    if path.name.rpartition("-v")[2].isdigit():
        return InputError(f"there is no file or built-in problem {path}; for Gymnasium's, write gym:{path}.")
    return unknown("file or built-in problem", str(path), sorted(PROBLEMS))


def _refuse_layout(layout: str | None, name: str) -> None:
    if layout is not None:
        raise InputError(f"layout is {layout!r}, but {name} is not an array of transitions; leave it out.")


def _refuse_model(model: Id | None, name: str) -> None:
    if model is not None:
        raise InputError(f"model is {model!r}, but {name} is not a table with an idoutcome column; leave it out.")
