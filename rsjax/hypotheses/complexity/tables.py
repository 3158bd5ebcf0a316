"""Users' arguments as the tables that the measures search."""

from typing import Any

import numpy as np

from rsjax.core import InputError, check_memory, check_number, finite_array, is_traced
from rsjax.hypotheses.base import MEMORY_SHARE
from rsjax.hypotheses.complexity.bounds import NOISE
from rsjax.hypotheses.model_class import ModelClass
from rsjax.mdp import MDP, Problem
from rsjax.mdp.unrounded import problem_on_its_lattice

SMALLER = "Measure a smaller class."


def checked_scale(epsilon: Any, *given: Any) -> float:
    """ε as a positive number. Neither it nor the other arguments may be traced."""
    require_concrete(epsilon, *given)
    check_number("epsilon", epsilon, at_least=NOISE, hint="A smaller one would measure rounding error.")
    return float(epsilon)


def require_concrete(*given: Any) -> None:
    """Refuse tracers."""
    if is_traced(*given):
        raise InputError("a complexity measure is a search on the host; call it outside jax.jit, vmap and grad.")


def class_of(given: Any) -> Any:
    """The one class of models or of values that a problem carries. Anything else is returned as it is."""
    if not isinstance(given, Problem | MDP):
        return given
    found = [part for name in ("models", "values") if (part := getattr(given, name, None)) is not None]
    if len(found) == 2:
        raise InputError("the problem has models and values; give problem.models or problem.values.")
    if not found:
        raise InputError("the problem has no class to measure; give Problem(mdp, models=...) or values=....")
    return found[0]


def problem_with(problem: Any, *names: str) -> Problem:
    """`problem` with its rewards on the lattice. It must carry these classes."""
    if not isinstance(problem, Problem) or any(getattr(problem, name) is None for name in names):
        wanted = ", ".join(f"{name}=..." for name in names)
        raise InputError(f"this measure depends on the truth as well as on the class; give Problem(mdp, {wanted}).")
    require_concrete(problem)
    return problem_on_its_lattice(problem)


def table_of(name: str, given: Any, shape: str, *, most_axes: int = 32) -> np.ndarray:
    """A user's array with two or more axes, in float64."""
    check_table(f"a copy of {name}", getattr(given, "size", 0))
    table = finite_array(name, given)
    if not 2 <= table.ndim <= most_axes or not table.size:
        raise InputError(f"{name} has shape {table.shape}; give a class, or an array {shape} with no empty axis.")
    if np.abs(table).max() > 1e100:
        raise InputError(f"{name} holds {np.abs(table).max():g}, whose square may overflow; scale it and epsilon down.")
    return table


def check_table(what: str, entries: float) -> None:
    """Refuse a table of this many numbers, of which a search makes a few copies."""
    check_memory(what, 8.0 * entries, SMALLER, share=MEMORY_SHARE)


def kernels(models: ModelClass) -> np.ndarray:
    """[T, N, S·A, U]: each model's law of the outcome, for each step and each pair of a state and an action."""
    check_table(f"the laws of {len(models):,} models", models.log_probs.size)
    probs = np.exp(np.moveaxis(np.asarray(models.log_probs, np.float64)[..., :-1, :], -1, 1))
    return probs.reshape(*probs.shape[:2], -1, probs.shape[-1])


def varying(laws: np.ndarray, noise: float = 0) -> np.ndarray:
    """Laws [members, cells, outcomes] without the cells at which all the members agree."""
    return laws[:, np.ptp(laws, axis=0).max(-1) > noise]


def distances(laws: np.ndarray, law: np.ndarray) -> np.ndarray:
    """Each member's largest ℓ₁ distance from `law`, over the cells of laws [members, cells, outcomes]."""
    return np.abs(laws - law).sum(-1).max(-1, initial=0)


def diameter(laws: np.ndarray) -> float:
    """The ℓ₁ distance of a pair of members that are far apart, which is the largest one if they lie on a line."""
    return float(distances(laws, laws[distances(laws, laws[0]).argmax()]).max())


def some(count: int, most: float) -> np.ndarray:
    """The indices below `count`, or `most` of them: the first half in a row and the rest drawn with a fixed seed."""
    if count <= (most := max(int(most), 2)):
        return np.arange(count)
    rest = np.random.default_rng(0).choice(count - most // 2, most - most // 2, replace=False)
    return np.concatenate([np.arange(most // 2), most // 2 + np.sort(rest)])
