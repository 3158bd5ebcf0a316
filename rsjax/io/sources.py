"""One entry point for every source of problems."""

from pathlib import Path
from typing import Any

from rsjax.core.errors import unknown
from rsjax.envs.registry import PROBLEMS
from rsjax.io import gym, named, transitions
from rsjax.mdp import MDP
from rsjax.mdp.model import align


def load(
    source: Any,
    *,
    horizon: Any = None,
    start: Any = None,
    discount: Any = None,
    resolution: Any = None,
    model: Any = None,
    params: Any = None,
) -> Any:
    """A problem from a file, "gym:ID" or a built-in name."""
    if isinstance(source, str) and source in PROBLEMS:
        return named.build(source, params or {}, horizon=horizon, start=start, discount=discount, resolution=resolution)
    options = dict(horizon=horizon, start=start, discount=1.0 if discount is None else discount, resolution=resolution)
    if str(source).startswith("gym:"):
        return gym.read_registered(source[4:], params or {}, **options)
    if not Path(source).exists():
        raise unknown("file or built-in problem", source, PROBLEMS)
    [mdp] = transitions.read_models(Path(source), model, **options)
    return mdp


def load_models(
    source: Any, *, horizon: Any = None, start: Any = None, discount: Any = None, resolution: Any = None
) -> list[MDP]:
    """Every model of a file with an idoutcome column, on one lattice."""
    options = dict(horizon=horizon, start=start, discount=1.0 if discount is None else discount, resolution=resolution)
    return align(transitions.read_models(Path(source), **options), resolution=resolution)
