"""Structured model classes, each enumerated into a `ModelClass`."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from rsjax.core import InputError, check_count, finite_array
from rsjax.hypotheses.base import list_of
from rsjax.hypotheses.model_class import BY_OUTCOME, ModelClass, check_model_count, with_tables
from rsjax.mdp import MDP, ProblemLike, as_mdp, from_arrays
from rsjax.mdp.build import PROBABILITY_TOLERANCE


def product_models(steps: Sequence[Sequence[MDP]], *, resolution: float | None = None) -> ModelClass:
    """Θ_1 × … × Θ_H, the paper's form of a class: step h follows any one of the MDPs in ``steps[h]``.

    The models are in the order of `itertools.product`: the last step varies fastest.
    """
    lists = [list_of(f"steps[{step}]", mdps, MDP) for step, mdps in enumerate(list_of("steps", steps))]
    counts, first = [len(candidates) for candidates in lists], lists[0][0]
    if len(lists) != first.horizon:
        raise InputError(f"steps has {len(lists)} lists and the MDPs have horizon {first.horizon}; give one per step.")
    check_model_count(math.prod(counts), first.horizon * first.probability[0].size)
    pool = ModelClass.of(itertools.chain(*lists), resolution=resolution)._given
    chosen = np.array(list(itertools.product(*map(range, counts)))) + np.cumsum([0, *counts[:-1]])
    stacked = with_tables(pool, lambda table: table[chosen, np.arange(first.horizon) % table.shape[1]])
    return ModelClass._of_stack(stacked._with(terminal=pool.terminal[chosen].all(1), start=pool.start[chosen[:, 0]]))


def grid_models(
    family: Callable[..., ProblemLike], grid: Mapping[str, Sequence[Any]], *, resolution: float | None = None
) -> ModelClass:
    """``family(**point)`` at every point of a grid of parameters. The last parameter varies fastest.

    >>> def coin(p):
    ...     return from_arrays([[[1.0]]], [0, 1], reward_probs=[[[1 - p, p]]], horizon=2)
    >>> len(grid_models(coin, {"p": [0.2, 0.5, 0.8]}))
    3
    """
    if not isinstance(grid, Mapping) or not grid:
        raise InputError(f"grid is {grid!r}; give a mapping from each parameter's name to its values.")
    axes = [list_of(f"grid[{name!r}]", values) for name, values in grid.items()]
    count = math.prod(map(len, axes))
    check_model_count(count, 0, "Use a coarser grid.")
    mdps = (as_mdp(family(**dict(zip(grid, point, strict=True)))) for point in itertools.product(*axes))
    return _class_of(mdps, count, resolution)


def mixture_models(
    bases: Sequence[MDP],
    *,
    weights: ArrayLike | None = None,
    divisions: int | None = None,
    resolution: float | None = None,
) -> ModelClass:
    """Linear mixtures: P_θ(s', r | s, a) = Σ_j θ_j P_j(s', r | s, a), for known bases P_j.

    Args:
        bases: The d base MDPs.
        weights: [N, d], the θ of each model: rows that are at least 0 and sum to 1.
        divisions: Instead of `weights`, every θ whose entries are multiples of ``1 / divisions``.
        resolution: As in `ModelClass.of`.
    """
    members = list_of("bases", bases, MDP)
    if (weights is None) == (divisions is None):
        raise InputError("give either weights or divisions, and not both.")
    if weights is None:
        weights = _simplex_grid(len(members), check_count("divisions", divisions))
    weights = finite_array("weights", weights)
    if weights.ndim != 2 or weights.shape[1] != len(members) or not len(weights):
        raise InputError(f"weights has shape {weights.shape}; it must be (N, {len(members)}), one column per base.")
    if (wrong := ~_is_distribution(weights)).any():
        raise InputError(f"weights[{wrong.argmax()}] is {weights[wrong][0]}; a row must be at least 0 and sum to 1.")
    weights = np.maximum(weights, 0) / np.maximum(weights, 0).sum(1, keepdims=True)
    pool = ModelClass.of(members, resolution=resolution)._given
    # A mixture lists the outcomes of every base, side by side.
    tables = {name: np.concatenate(getattr(pool, name), -1) for name in BY_OUTCOME}
    wide = pool._with(**tables, allowed=pool.allowed[0], terminal=pool.terminal.all(0), start=pool.start[0])
    check_model_count(len(weights), wide.shift.size)
    stacked = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (len(weights), *leaf.shape)), wide)
    shares = np.repeat(weights, pool.num_outcomes, 1)[:, None, None, None]
    return ModelClass._of_stack(stacked._with(probability=stacked.probability * shares))


def _simplex_grid(dimension: int, divisions: int) -> np.ndarray:
    """Every distribution on `dimension` points with multiples of ``1 / divisions`` as weights, by stars and bars."""
    length = divisions + dimension - 1
    check_model_count(math.comb(length, dimension - 1), 0, "Use fewer divisions or fewer bases.")
    bars = np.array([(-1, *cut, length) for cut in itertools.combinations(range(length), dimension - 1)])
    return (np.diff(bars) - 1) / divisions


def factored_models(
    factors: Sequence[ArrayLike], parents: Sequence[Sequence[int]], rewards: ArrayLike, *, horizon: int, **options: Any
) -> ModelClass:
    """Factored MDPs (Definition D.8): P(s' | s, a) = Π_i P^i(s'[i] | s[parents[i]], a), with known rewards.

    A state's index is ``numpy.ravel_multi_index`` of its factors. The last factor's candidate varies fastest.

    Args:
        factors: For each factor, its candidate tables [candidates, *sizes of its parents, A, its own size].
        parents: For each factor, the indices of the factors that it depends on.
        rewards: As in `rsjax.mdp.from_arrays`.
        horizon: The number of steps.
        **options: As in `rsjax.mdp.from_arrays`.
    """
    tables = [finite_array(f"factors[{i}]", table) for i, table in enumerate(list_of("factors", factors))]
    if len(parents) != len(tables):
        raise InputError(f"parents has {len(parents)} entries and factors {len(tables)}; give one list per factor.")
    for index, table in enumerate(tables):
        if table.ndim < 3 or not table.size or not _is_distribution(table).all():
            raise InputError(f"factors[{index}] must be (candidates, ..., A, size), with a last axis of probabilities.")
    sizes, actions = [table.shape[-1] for table in tables], tables[0].shape[-2]
    states, count = math.prod(sizes), math.prod(map(len, tables))
    check_model_count(count, states * actions * states)
    digits = np.unravel_index(np.arange(states), sizes)
    kernels = []
    for index, (table, own) in enumerate(zip(tables, parents, strict=True)):
        own = [check_count(f"parents[{index}]", parent, at_least=0, at_most=len(tables) - 1) for parent in own]
        expected = (len(table), *(sizes[parent] for parent in own), actions, sizes[index])
        if table.shape != expected:
            raise InputError(f"factors[{index}] has shape {table.shape}; with parents {own} it must be {expected}.")
        given = table[np.arange(len(table))[:, None], *(digits[parent] for parent in own)]
        kernels.append(np.broadcast_to(given[..., digits[index]], (len(table), states, actions, states)))
    mdps = (from_arrays(math.prod(parts), rewards, horizon=horizon, **options) for parts in itertools.product(*kernels))
    return _class_of(mdps, count)


def low_rank_models(
    phis: ArrayLike, psis: ArrayLike, rewards: ArrayLike, *, horizon: int, **options: Any
) -> ModelClass:
    """Low-rank MDPs (Appendix D.6): P(s' | s, a) = ⟨φ(s, a), ψ(s')⟩ for (φ, ψ) in Φ × Ψ, with known rewards.

    Pairs that are not kernels are left out. Among the rest ψ varies fastest. For a pair of its own at each step,
    pass the result to `product_models`.

    Args:
        phis: Φ, [candidates, S, A, d].
        psis: Ψ, [candidates, d, S].
        rewards: As in `rsjax.mdp.from_arrays`.
        horizon: The number of steps.
        **options: As in `rsjax.mdp.from_arrays`.
    """
    phis, psis = finite_array("phis", phis), finite_array("psis", psis)
    if phis.ndim != 4 or psis.shape[1:] != (phis.shape[3], phis.shape[1]) or not phis.size or not psis.size:
        raise InputError(f"phis has shape {phis.shape} and psis {psis.shape}; they must be (n, S, A, d) and (m, d, S).")
    check_model_count(len(phis) * len(psis), phis.shape[1] ** 2 * phis.shape[2])
    kernels = (phi @ psi for phi, psi in itertools.product(phis, psis))
    valid = [np.where(kernel < 1e-14, 0, kernel) for kernel in kernels if _is_distribution(kernel).all()]
    if not valid:
        raise InputError(
            "no pair of phis and psis is a kernel: ⟨φ(s, a), ψ(s')⟩ must be at least 0 and sum to 1 over s'."
        )
    return _class_of((from_arrays(kernel, rewards, horizon=horizon, **options) for kernel in valid), len(valid))


def _class_of(mdps: Iterator[MDP], count: int, resolution: float | None = None) -> ModelClass:
    """The class of `count` MDPs. One that is too large is refused when only the first has been built."""
    first = next(mdps)
    check_model_count(count, first.shift.size)
    return ModelClass.of([first, *mdps], resolution=resolution)


def _is_distribution(rows: np.ndarray) -> np.ndarray:
    return (rows >= -1e-12).all(-1) & (np.abs(rows.sum(-1) - 1) <= PROBABILITY_TOLERANCE)
