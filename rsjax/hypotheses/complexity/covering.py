"""Covering and bracketing numbers: Definitions A.1 and A.2."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rsjax.hypotheses.complexity import covers
from rsjax.hypotheses.complexity.bounds import Bounds
from rsjax.hypotheses.complexity.infinite_covers import of_infinite
from rsjax.hypotheses.complexity.tables import check_table, checked_scale, class_of, kernels, table_of
from rsjax.hypotheses.infinite import InfiniteModels
from rsjax.hypotheses.model_class import ModelClass
from rsjax.hypotheses.policy_class import PolicyClass
from rsjax.hypotheses.value_class import ValueClass

Count = Callable[[np.ndarray, float], Bounds]


def covering_number(members: Any, epsilon: float) -> Bounds:
    """The fewest members that have every member within `epsilon` of one of them (Definition A.1).

    Args:
        members: A class, a problem that carries one of models or of values, or an array [members, ..., outcomes]. The
            distance is ℓ₁ over the outcomes, at its largest over the other axes: for models over (h, s, a), and for
            policies over (h, s, y). The members of a value class are its chains, and their distance is the largest
            difference of two CDFs, as in Appendix F. The upper bound of a parametric family rests on its `slopes`.
        epsilon: ε. The theorems take 1/K for K episodes.

    >>> coins = [[1 - p, p] for p in np.linspace(0, 1, 101)]
    >>> covering_number(coins, 0.3), bracketing_number(coins, 0.3)
    (Bounds(lower=4, upper=4), Bounds(lower=7, upper=7))
    """
    epsilon, given = checked_scale(epsilon, members), class_of(members)
    if isinstance(given, ValueClass):
        steps = [laws.cumsum(-1).reshape(len(laws), -1, 1) for laws in _steps(given)]
        return _of_chains(steps, epsilon, covers.balls, 2 * epsilon)
    if isinstance(given, InfiniteModels):
        return of_infinite(given, epsilon, brackets=False)
    return covers.balls(_laws(given), epsilon)


def bracketing_number(members: Any, epsilon: float) -> Bounds:
    """The fewest brackets [l, u] with ‖u − l‖ ≤ `epsilon` that hold every member (Definition A.2).

    A bracket holds g if l ≤ g ≤ u, and its ends may be any functions. The arguments and the norm are those of
    `covering_number`, except that a value class is measured by the ℓ₁ norm of its probabilities, as in Theorem 7.6.
    """
    epsilon, given = checked_scale(epsilon, members), class_of(members)
    if isinstance(given, ValueClass):
        return _of_chains(_steps(given), epsilon, covers.brackets, epsilon)
    if isinstance(given, InfiniteModels):
        return of_infinite(given, epsilon, brackets=True)
    return covers.brackets(_laws(given), epsilon)


def _of_chains(steps: list[np.ndarray], epsilon: float, count: Count, apart: float) -> Bounds:
    """A product of covers is a cover. And each point of the other steps' packings needs its own cover of one step."""
    found, packed = [count(laws, epsilon) for laws in steps], [covers.packing(laws, apart) for laws in steps]
    lower = max(each.lower * math.prod(packed) // own for each, own in zip(found, packed, strict=True))
    return Bounds(lower, math.prod(each.upper for each in found))


def _steps(values: ValueClass) -> list[np.ndarray]:
    check_table("the laws of the class", sum(laws.size for laws in values.laws))
    return [np.asarray(laws, np.float64).reshape(len(laws), -1, laws.shape[-1]) for laws in values.laws]


def _laws(given: Any) -> np.ndarray:
    """[members, cells, outcomes]."""
    if isinstance(given, ModelClass):
        return np.concatenate(kernels(given), 1)
    if isinstance(given, PolicyClass):
        check_table(f"the rules of {len(given):,} policies", len(given) * sum(rules[0].size for rules in given.rules))
        tail, steps = np.arange(len(given)), []
        for rules, rule_of, rest_of in zip(given.rules, given.rule_of, given.rest_of, strict=True):
            steps.append(np.asarray(rules, np.float64)[rule_of[tail]].reshape(len(given), -1, rules.shape[-1]))
            tail = np.asarray(rest_of)[tail]
        return np.concatenate(steps, 1)
    table = table_of("members", given, "[members, ..., outcomes]")
    return table.reshape(len(table), -1, table.shape[-1])
