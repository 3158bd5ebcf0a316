"""The legend of array shapes, and the check that each operator makes at its entry."""

from typing import Any

import chex
import numpy as np

from rsjax.errors import InputError

LEGEND = {
    "H": "steps",
    "T": "H, or 1 for an array that serves every step",
    "S": "states",
    "A": "actions",
    "O": "outcomes of one state and action",
    "C": "outcomes to which a learned model gives a weight",
    "M": "lattice points that one reward spans",
    "N": "possible returns",
    "Y": "levels of the reward so far",
    "X": "possible rewards-to-go",
    "D": "features",
}
"""The meaning of each letter in a shape. Other axes are named by a word."""


def check_shapes(problem: Any, **arrays: tuple[Any, str]) -> None:
    """Require each of ``name=(array, "T S A")`` to have that shape. An array that is None is skipped.

    `problem` is an MDP or a task, which gives H, S and A, or else None. Any other axis takes its length from the first
    array that has it.
    """
    sizes: dict[str, Any] = {}
    if problem is not None:
        steps = problem.horizon
        sizes = {"H": steps, "H+1": steps + 1, "T": {1, steps}, "S": problem.num_states, "A": problem.num_actions}
    for name, (array, shape) in arrays.items():
        if array is None:
            continue
        axes = shape.split()
        try:
            chex.assert_shape(array, [sizes.get(axis) for axis in axes])
        except AssertionError:
            known = "".join(f", {axis} = {sizes[axis]}" for axis in axes if axis in sizes)
            raise InputError(f"{name} has shape {np.shape(array)}; it must be [{', '.join(axes)}]{known}.") from None
        sizes = dict(zip(axes, array.shape, strict=True)) | sizes
