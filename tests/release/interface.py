"""The public interface as plain data: names, parameters, defaults, flags and configuration keys."""

import importlib
import inspect

import click

from rsjax.agents.registry import KINDS
from rsjax.cli import main
from rsjax.cli.schema import Config, Env
from rsjax.envs.registry import PROBLEMS

PACKAGES = ["mdp", "risk", "bellman", "hypotheses", "envs", "io", "agents", "sweep", "analysis", "plot"]


def parameters(item):
    """[name, kind, default] of each parameter, with None for no default. None if `item` has no signature."""
    try:
        found = inspect.signature(item).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def resolve(path):
    """The object with a dotted path such as `rsjax.mdp.MDP.rounded`."""
    item, (_, *names) = importlib.import_module("rsjax"), path.split(".")
    for name in names:
        item = getattr(item, name)
    return item


def commands():
    """For each command, its arguments in order and its flags, each with whether it is required and its default."""

    def describe(parameter):
        default = parameter.default if isinstance(parameter.default, bool | int | float | str) else None
        return [parameter.required, getattr(parameter, "is_flag", False), default]

    return {
        name: {
            "arguments": [p.name for p in command.params if isinstance(p, click.Argument)],
            "flags": {
                flag: describe(p)
                for p in command.params
                if isinstance(p, click.Option)
                for flag in [*p.opts, *p.secondary_opts]
            },
        }
        for name, command in main.commands.items()
    }


def configuration():
    """The keys of a configuration file with their defaults, and the names that its values may take."""

    def keys(table):
        return {name: "required" if f.is_required() else repr(f.default) for name, f in table.model_fields.items()}

    return {
        "top": keys(Config),
        "env": keys(Env),
        "agents": dict(KINDS),
        "problems": {name: builder.__name__ for name, builder in PROBLEMS.items()},
    }
