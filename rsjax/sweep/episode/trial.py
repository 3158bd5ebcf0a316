"""Checks of a user's agent and risk measure that need only their settings and shapes."""

import dataclasses
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.agents import Agent, Audit
from rsjax.bellman.planning import single_risk
from rsjax.core import InputError, Node
from rsjax.core.user_code import check_methods, check_returned, is_array, is_built_in, outline
from rsjax.mdp import MDP, Environment
from rsjax.risk import RiskMeasure
from rsjax.sweep.names import CHOSEN, OUTLINE_VARIABLES, REGRET_ERROR, ROUNDING_STEP, RUN_DIMENSIONS

_REQUIRED = ("init", "plan", "update")
_OPTIONAL = [name for name, item in vars(Agent).items() if inspect.isfunction(item) and name[0] != "_"]
_structure: Any = jax.tree.structure


def check_agent(agent: Agent) -> None:
    """Require the methods of the protocol, and one number in each numeric setting that the library declares."""
    for field in dataclasses.fields(agent):
        if isinstance(inner := getattr(agent, field.name), Agent):
            check_agent(inner)
    if not is_built_in(type(agent)) or type(agent) is Agent:
        check_methods(agent, Agent, _REQUIRED, [name for name in _OPTIONAL if name not in _REQUIRED])
        check_fields(agent)
    for owner in filter(is_built_in, type(agent).__mro__):
        for name in inspect.get_annotations(owner):
            if name in agent.__dataclass_fields__ and is_array(value := getattr(agent, name)) and np.ndim(value):
                raise InputError(
                    f"{name} has shape {np.shape(value)}; it must be one number. To try several, use "
                    f"rsjax.Grid({type(agent).__name__}(), {name}=[...])."
                )


def check_measure(risk: RiskMeasure, world: MDP | Environment, rollouts: int = 10) -> None:
    """Require one measure, which gives one number for a law of the size that `world` has."""
    single_risk(risk)
    if is_built_in(type(risk)) and not hasattr(risk, "function"):
        return
    check_methods(risk, RiskMeasure, ["value"], ["lipschitz"])
    check_fields(risk)

    def call(law: jax.Array) -> None:
        if not is_array(value := risk.value(law, law)) or np.ndim(value):
            raise InputError(f"{type(risk).__name__}.value returned {outline(value)}; it must return one number.")

    size = world.lattice.size if isinstance(world, MDP) else rollouts
    jax.eval_shape(call, jax.ShapeDtypeStruct((size,), jnp.result_type(float)))


def check_fields(node: Node) -> None:
    """Require every field that is not static to be made of arrays."""
    for path, leaf in jax.tree.leaves_with_path(node):
        if not is_data(leaf):
            raise InputError(
                f"{type(node).__name__}{jax.tree_util.keystr(path)} is {outline(leaf)}, which is no array; declare its "
                "field with rsjax.static()."
            )


def is_data(leaf: Any) -> bool:
    """Whether `leaf` is an array of numbers or of PRNG keys."""
    return isinstance(leaf, jax.Array) or is_array(leaf)


def check_first_state(agent: Agent, state: Any) -> None:
    """Require the state from `init` to be made of arrays."""
    for path, leaf in jax.tree.leaves_with_path(state):
        if not is_data(leaf):
            raise InputError(
                f"{type(agent).__name__}.init gives {outline(leaf)} as state{jax.tree_util.keystr(path)}; a state is "
                "a pytree of arrays."
            )


def check_storable_state(agent: Agent, state: Any) -> None:
    """Refuse a PRNG key in the state, since a checkpoint holds plain arrays."""
    for path, leaf in jax.tree.leaves_with_path(state):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            raise InputError(
                f"{type(agent).__name__}.init gives a PRNG key as state{jax.tree_util.keystr(path)}, which cannot be "
                "stored. Each call gets a fresh key; to keep this one, keep jax.random.key_data(key)."
            )


def check_next_state(agent: Agent, before: Any, after: Any) -> None:
    """Require `update` to keep the layout of the state."""
    ours, theirs = layout("state", before), layout("state", after)
    if ours != theirs or _structure(before) != _structure(after):
        ours, theirs = (ours, theirs) if ours != theirs else map(str, map(_structure, (before, after)))
        raise InputError(
            f"{type(agent).__name__}.update must return a state laid out like that of init. "
            f"init gives {ours}, and update gives {theirs}."
        )


def layout(name: str, tree: Any) -> str:
    """The path, type and shape of each leaf, for a message."""
    leaves = jax.tree.leaves_with_path(tree)
    return str([f"{name}{jax.tree_util.keystr(path)}: {outline(_typed(leaf))}" for path, leaf in leaves])


def _typed(leaf: Any) -> Any:
    return jnp.asarray(leaf) if is_array(leaf) else leaf


def check_audit(agent: Agent, audit: Audit) -> None:
    """Require each diagnostic to be one number, under a name of its own."""
    title, taken = (
        f"{type(agent).__name__}.audit",
        {"cumulative_regret", REGRET_ERROR, ROUNDING_STEP, "label", *RUN_DIMENSIONS, *OUTLINE_VARIABLES},
    )
    taken.remove(CHOSEN)  # Only tuned results need it.
    check_returned(title, audit, Audit, 'return Audit(latest={"name": value}).')
    for group in (group for group in (audit.latest, audit.summed, audit.least) if group is not None):
        if not hasattr(group, "items"):
            raise InputError(f'{title} gives {outline(group)} as a group of diagnostics; give {{"name": value}}.')
        for name, value in group.items():
            if name in taken or not str(name).isidentifier() or not is_array(value) or np.ndim(value):
                raise InputError(
                    f"{title} gives {outline(value)} as {name!r}; a diagnostic is one number, under a plain name that "
                    "the results do not already use."
                )
            taken.add(name)
