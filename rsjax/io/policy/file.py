"""Policy files: a policy's arrays, with the ids and units of the problem that it was made for."""

import dataclasses
import importlib
import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rsjax.core import InputError, check_count, check_number
from rsjax.features.pairs import PairFeatures
from rsjax.features.stored import from_plain, to_plain
from rsjax.io.archive import DamagedFileError, read_archive, write_archive
from rsjax.io.files import writing
from rsjax.io.policy.rules import markov_policy
from rsjax.io.tables.sheet import shorten
from rsjax.mdp import (
    MDP,
    BudgetPolicy,
    EndlessPolicy,
    GridPolicy,
    Labels,
    Lattice,
    LinearPolicy,
    Policy,
    ProblemLike,
    TablePolicy,
    as_problem,
)
from rsjax.mdp.unrounded import pays_true_rewards

FORMAT, VERSION = "rsjax policy", 1

KINDS = {
    "table": ("rsjax.mdp", "TablePolicy"),
    "budget": ("rsjax.mdp", "BudgetPolicy"),
    "endless": ("rsjax.mdp", "EndlessPolicy"),
    "grid": ("rsjax.mdp", "GridPolicy"),
    "linear": ("rsjax.mdp", "LinearPolicy"),
    "neural": ("rsjax.agents.neural", "NeuralPolicy"),
    "uniform": ("rsjax.agents.baselines.uniform", "UniformPolicy"),
}
"""The module and class of each kind of policy. A file names only a key of this table, never code."""


@dataclasses.dataclass(frozen=True)
class PolicyContext:
    """What a policy needs to know of its problem in order to act without it."""

    horizon: int  # The number of steps, or infinity.
    discount: float = 1.0  # Step h's reward counts ``discount ** h`` times in the reward so far.
    resolution: float | None = None  # Each discounted reward is rounded to a multiple of this, unless it is None.
    labels: Labels | None = None  # The user's ids and sense. None without a table.

    def __post_init__(self) -> None:
        if self.horizon != math.inf:
            check_count("horizon", self.horizon)
        check_number("discount", self.discount, above=0, at_most=1)
        if self.resolution is not None:
            check_number("resolution", self.resolution, above=0)


def context_of(problem: ProblemLike, policy: Policy) -> PolicyContext:
    """The context of `problem`, which `policy` must fit."""
    world = as_problem(problem).mdp
    if isinstance(world, MDP):
        unrounded = world.endless or isinstance(policy, BudgetPolicy | EndlessPolicy | GridPolicy)
        unrounded |= pays_true_rewards(world) and not isinstance(policy, TablePolicy)
        context = PolicyContext(world.horizon, world.discount, None if unrounded else world.lattice.step, world.labels)
    else:
        context = PolicyContext(world.horizon)
    if isinstance(policy, LinearPolicy):
        seen = () if isinstance(world, MDP) else jax.eval_shape(world.reset, jax.random.key(0))[0].shape
        if (own := (policy.num_actions, policy.features.observation_shape)) != (wanted := (world.num_actions, seen)):
            raise InputError(
                f"the policy is for (actions, shape of an observation) = {own}, and the problem has {wanted}."
            )
    _check_sizes(policy, context)
    return context


def save_policy(
    path: str | os.PathLike[str], policy: Policy, problem: ProblemLike | None = None, *, overwrite: bool = False
) -> None:
    """Store a policy as an .npz of plain arrays with a JSON header. Nothing is pickled.

    Args:
        path: The file. Its folder is made if need be.
        policy: A policy from `rsjax.solve`, any other `TablePolicy`, or one of a built-in agent.
        problem: The problem that it is for. The file then holds the ids, discount and sense that `Actor` needs.
        overwrite: Whether to replace a file that exists.
    """
    check_savable(policy)
    _check_arrays(policy)
    arrays: dict[str, np.ndarray] = {}
    fields = {field.name: _encode(getattr(policy, field.name), arrays) for field in dataclasses.fields(policy)}
    context = None if problem is None else dataclasses.asdict(context_of(problem, policy))
    header = {"policy": kind_of(policy), "fields": fields, "problem": context}
    try:
        with writing(path, overwrite) as target:
            write_archive(target, FORMAT, VERSION, header, arrays, compress=True)
    except TypeError as error:
        raise InputError(f"the problem's ids must be numbers or text to be stored: {error}.") from None


def load_policy(path: str | os.PathLike[str], problem: ProblemLike | None = None) -> Policy:
    """The policy in a file. No code is imported or run on the file's word.

    Args:
        path: A file from `save_policy`. With a `problem`, it may also be a table for `markov_policy`.
        problem: The problem to use it on. A policy that was saved for other ids or units is refused. It
            also gives a `LinearPolicy` its features, if those are your own code.
    """
    return read_policy(path, problem)[0]


def read_policy(path: str | os.PathLike[str], problem: ProblemLike | None) -> tuple[Policy, PolicyContext | None]:
    """The policy in a file, and the context of `problem` or else the stored one."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            archived = file.read(2) == b"PK"
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    policy: Policy
    if archived:
        policy, stored = _read(path)
    elif problem is not None:
        policy, stored = markov_policy(problem, path), None
    else:
        raise DamagedFileError(f"{path} is not an {FORMAT} file. To read a table of actions, pass its problem too.")
    if problem is None:
        return policy, stored
    try:
        context = context_of(problem, policy)
        if stored is not None:
            _check_same(policy, stored, context)
        if isinstance(policy, LinearPolicy) and callable(features := as_problem(problem).features):
            policy = policy.with_features(features)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return policy, context


def _read(path: Path) -> tuple[Policy, PolicyContext | None]:
    header, arrays = read_archive(path, FORMAT, VERSION)
    kind = header.get("policy")
    if not isinstance(kind, str) or kind not in KINDS:
        raise InputError(f"{path} holds a policy of kind {shorten(kind)}, and this rsjax reads {', '.join(KINDS)}.")
    cls = _class(kind)
    try:
        policy = cls(**{name: _decode(value, arrays) for name, value in header["fields"].items()})
        _check_arrays(policy)
        if (stored := header["problem"]) is None:
            return policy, None
        if (labels := stored["labels"]) is not None:
            labels = Labels(tuple(labels["states"]), tuple(labels["actions"]), labels["sense"])
        context = PolicyContext(**{**stored, "labels": labels})
        _check_sizes(policy, context)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise DamagedFileError(f"{path} is damaged: {error}") from None
    return policy, context


def _class(kind: str) -> Any:
    module, name = KINDS[kind]
    return getattr(importlib.import_module(module), name)


def kind_of(policy: Any) -> str | None:
    """The name under which the policy's class is stored, or None if it has none."""
    named = (kind for kind, (_, name) in KINDS.items() if type(policy).__name__ == name)
    return next((kind for kind in named if type(policy) is _class(kind)), None)


def check_savable(policy: Any) -> None:
    """Refuse a policy whose class `save_policy` does not know."""
    if kind_of(policy) is None:
        fix = "pass its .policy" if hasattr(policy, "policy") else "store your own with its arrays, or tabulate it"
        names = ", ".join(name for _, name in KINDS.values())
        raise InputError(f"the policy is a {type(policy).__name__}, and only these can be saved: {names}; {fix}.")


def _encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """`value` as JSON, with its arrays moved to `arrays`."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        arrays[name := f"array{len(arrays)}"] = np.asarray(value)
        return {"array": name}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Lattice):
        return {"lattice": {name: getattr(value, name) for name in ("step", "low", "high", "error")}}
    if isinstance(value, PairFeatures):
        return {"features": _encode(to_plain(value), arrays)}
    if isinstance(value, tuple | list):
        return {"tuple" if isinstance(value, tuple) else "list": [_encode(item, arrays) for item in value]}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _encode(item, arrays) for key, item in value.items()}}
    raise InputError(f"the policy holds a {type(value).__name__}, which cannot be stored; use arrays and numbers.")


def _decode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    match value:
        case {"array": name}:
            return arrays[name][()]
        case {"lattice": {"step": step, "low": low, "high": high, "error": [below, above]}}:
            check_number("the lattice's step", step, above=0)
            return Lattice(float(step), tuple(map(int, low)), tuple(map(int, high)), (float(below), float(above)))
        case {"features": plain}:
            return from_plain(**_decode(plain, arrays))
        case {"tuple": items}:
            return tuple(_decode(item, arrays) for item in items)
        case {"list": items}:
            return [_decode(item, arrays) for item in items]
        case {"dict": items}:
            return {key: _decode(item, arrays) for key, item in items.items()}
        case None | bool() | int() | float() | str():
            return value
    raise ValueError(f"{shorten(str(value))} is not a stored value")


def _check_arrays(policy: Policy) -> None:
    if isinstance(policy, TablePolicy):
        _check_table(policy)
    elif isinstance(policy, LinearPolicy | GridPolicy):
        policy._check_arrays()
    elif isinstance(policy, BudgetPolicy):
        firsts, action = np.asarray(policy.first_run), np.asarray(policy.action)
        fits: Any = (
            np.ndim(policy.edge) == 2 and firsts.shape == (np.size(policy.edge) + 1,) and (np.diff(firsts) > 0).all()
        )
        fits = fits and firsts[0] == 0 and np.shape(policy.first_cell) == action.shape == (firsts[-1],)
        if not (fits and 0 <= action.min() <= action.max() < policy.num_actions and np.isfinite(policy.threshold)):
            raise InputError("the policy's runs do not fit its states, or hold an action that does not exist.")


def _check_table(policy: TablePolicy) -> None:
    blocks, count = [np.asarray(block) for block in policy.blocks], check_count("num_actions", policy.num_actions)
    tail = (count,) if policy.randomised else ()
    if np.shape(policy.offset) != (sum(map(len, blocks)),) or any(
        block.ndim != 3 + len(tail) or block.shape[3:] != tail or block.shape[1] != blocks[0].shape[1] or not block.size
        for block in blocks
    ):
        raise InputError(
            f"the policy has tables of shapes {[block.shape for block in blocks]} and offsets of shape "
            f"{np.shape(policy.offset)}, which do not make one policy. Take a single policy out of a batch."
        )
    if not all(block.min() >= 0 and block.max() < (1.001 if tail else count) for block in blocks):
        raise InputError(f"the policy's table must hold probabilities, or action indices from 0 to {count - 1}.")
    if policy.lattice is not None and not len(policy.lattice.low) == len(policy.lattice.high) == policy.horizon:
        raise InputError(f"the policy has {policy.horizon} steps, and its lattice {len(policy.lattice.low)}.")


def _check_sizes(policy: Any, context: PolicyContext) -> None:
    if not isinstance(policy, Policy):
        raise InputError(f"the policy is a {type(policy).__name__}; give a Policy, such as solution.policy.")
    if (horizon := getattr(policy, "horizon", context.horizon)) not in (context.horizon, math.inf):
        raise InputError(
            f"the policy is for horizon {horizon}, and the problem has {context.horizon}; use one horizon."
        )
    if isinstance(policy, TablePolicy | BudgetPolicy | EndlessPolicy | GridPolicy):
        sizes = (policy.num_states, policy.num_actions)
        wanted = context.labels and (len(context.labels.states), len(context.labels.actions))
        if not wanted or sizes[0] != wanted[0] or sizes[1] > wanted[1]:
            raise InputError(
                f"the policy is for (states, actions) = {sizes}, and the problem has {wanted or 'no table'}."
            )


def _check_same(policy: Policy, stored: PolicyContext, wanted: PolicyContext) -> None:
    if stored.labels is None or wanted.labels is None:
        if stored.labels is not wanted.labels:
            raise InputError("the policy and the problem must both be tabular, or neither.")
        return
    for what in ("states", "actions"):
        saved, given = getattr(stored.labels, what), getattr(wanted.labels, what)
        if saved != given:
            raise InputError(
                f"the policy is for the {what} {shorten(', '.join(map(str, saved)))}, and the problem has "
                f"{shorten(', '.join(map(str, given)))}; load the problem that it was made for."
            )
    if stored.discount != wanted.discount and not getattr(policy, "is_markov", False):
        raise InputError(
            f"the policy acts on rewards discounted by {stored.discount:g}, and the problem's discount is "
            f"{wanted.discount:g}; give the same discount."
        )
