"""One entry point for every source of problems."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from rsjax.core import InputError, unknown
from rsjax.envs.registry import PROBLEMS
from rsjax.io import arrays, gym, named
from rsjax.io.files import read_bytes
from rsjax.io.tables.sheet import parse_frame, parse_text
from rsjax.io.tables.transitions import COLUMNS, TransitionTable, all_models, one_model, read_transitions
from rsjax.mdp import MDP, Environment, Id, Problem, Start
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
) -> Any:
    """Read or build a problem.

    Args:
        source: The path of a transition table or an .npz file; "gym:ID" or a Gymnasium environment; a built-in
            problem's name; a pandas frame; a pair (P, R) in pymdptoolbox's layout; or a problem to change.
        horizon: The number of steps. By default the source's own, if it has one.
        start: A state's id, or a mapping from ids to probabilities. By default the source's own, else the lowest
            numeric id. Named states need it.
        discount: Step h's reward counts ``discount ** h`` times. By default the source's own, else 1.
        resolution: Round discounted rewards to multiples of this. By default their common step if that is affordable.
        model: Which model to take from a table with an idoutcome column.
        params: Keyword arguments for a built-in problem or for `gymnasium.make`.

    Returns:
        An `MDP`; a `Problem` if the source has features or hypothesis classes; an `Environment` if it has no table.

    >>> load("riverswim", horizon=3, start=5, params={"large": 10}).lattice.highest
    30.0
    """
    options: dict[str, Any] = {"horizon": horizon, "start": start, "discount": discount, "resolution": resolution}
    plain = {**options, "discount": 1.0 if discount is None else discount}
    if params is not None and not isinstance(params, Mapping):
        raise InputError(f"params is {params!r}; it must map names to values.")
    if isinstance(source, str) and (source in PROBLEMS or source.startswith("gym:")):
        _refuse_model(model, source)
        if source in PROBLEMS:
            return named.build(source, params or {}, **options)
        return gym.read_registered(source.removeprefix("gym:"), params or {}, **plain)
    found = _open(source)
    if params:
        raise InputError(f"params is {dict(params)}, but only built-in problems and gym:ID take params; leave it out.")
    if isinstance(found, TransitionTable):
        return one_model(found, model, **plain)
    _refuse_model(model, "this source")
    if isinstance(source, str | os.PathLike):
        try:
            return arrays.from_named_arrays(found, **options)
        except InputError as error:
            raise type(error)(f"{source}: {error}") from None
    if isinstance(source, MDP | Problem | Environment):
        return named.adjust(source, "the problem", **options)
    if gym.is_environment(source):
        return gym.read_environment(source, **plain)
    if isinstance(source, tuple | list) and len(source) == 2:
        if horizon is None:
            raise InputError("the arrays do not say how long an episode is; give a horizon, its number of steps.")
        return arrays.from_toolbox(*source, **plain)
    raise InputError(
        f'the source is a {type(source).__name__}; give a path, a built-in problem\'s name, "gym:ID", a pandas frame '
        "or a pair (P, R) of pymdptoolbox arrays."
    )


def load_models(
    source: Any,
    *,
    horizon: int | None = None,
    start: Start = None,
    discount: float | None = None,
    resolution: float | None = None,
) -> list[MDP]:
    """Every model of a transition table (a path or a frame), in the order of its idoutcome ids and on one lattice.

    The options are those of `load`.
    """
    found = _open(source)
    if not isinstance(found, TransitionTable):
        raise InputError("only a transition table can hold several models; give the path of one, or a pandas frame.")
    discount = 1.0 if discount is None else discount
    mdps = all_models(found, horizon=horizon, start=start, discount=discount, resolution=resolution)
    return align(mdps, resolution=resolution)


def _open(source: Any) -> Any:
    """The outcomes of a table, the arrays of an .npz file, or None if `source` is neither."""
    if isinstance(source, pd.DataFrame):
        return read_transitions(parse_frame(source, "the frame", COLUMNS))
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        raise _not_found(path)
    content = read_bytes(path, expansion=4) if path.suffix.lower() == ".npz" else read_bytes(path)
    if not content.startswith(b"PK\x03\x04"):
        return read_transitions(parse_text(content, str(source), COLUMNS))
    named_arrays = arrays.read_arrays(content, str(source))
    if COLUMNS.missing(list(named_arrays)):
        return named_arrays
    if len({array.shape for array in named_arrays.values()}) > 1 or any(a.ndim != 1 for a in named_arrays.values()):
        shapes = ", ".join(f"{key} {array.shape}" for key, array in named_arrays.items())
        raise InputError(f"{source} has the shapes {shapes}; a table's columns must be vectors of one length.")
    return read_transitions(parse_frame(pd.DataFrame(named_arrays), str(source), COLUMNS))


def _not_found(path: Path) -> InputError:
    if path.suffix or len(path.parts) > 1:
        return InputError(f"there is no file {path}; check the path.")
    if path.name.rpartition("-v")[2].isdigit():
        return InputError(f"there is no file or built-in problem {path}; for Gymnasium's, write gym:{path}.")
    return unknown("file or built-in problem", str(path), sorted(PROBLEMS))


def _refuse_model(model: Id | None, name: str) -> None:
    if model is not None:
        raise InputError(f"model is {model!r}, but {name} is not a table with an idoutcome column; leave it out.")
