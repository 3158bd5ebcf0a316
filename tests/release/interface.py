"""The interface as plain data, with each entry under the spelling by which the changelog can announce it.

| entry | spelling |
|---|---|
| a name, a member, a parameter | `rsjax.run`, `rsjax.MDP.horizon`, `rsjax.run(record)` |
| a command, a flag | `rsjax solve`, `rsjax solve --horizon` |
| a configuration key | `record = ...`, `env.horizon = ...` |
| an agent's kind, a built-in problem | `kind = "ucbvi"`, `source = "riverswim"` |
"""

import contextlib
import inspect
import re

import click

import rsjax
from rsjax.agents import KINDS
from rsjax.cli import main
from rsjax.cli.config import Config, Env, Tune
from rsjax.envs import PROBLEMS

ANNOUNCEMENTS = "### Changes that need a step"


def public_names():
    """Each public object by its dotted name. Some have a second name, directly under `rsjax`."""
    names = {f"rsjax.{name}": getattr(rsjax, name) for name in rsjax.__all__}
    packages = {path: item for path, item in names.items() if inspect.ismodule(item)}
    return names | {f"{path}.{name}": getattr(item, name) for path, item in packages.items() for name in item.__all__}


def members(item):
    """The public methods, attributes and fields of a class, inherited ones included."""
    names = {*dir(item), *getattr(item, "__dataclass_fields__", ())} if isinstance(item, type) else ()
    return {name: getattr(item, name, None) for name in sorted(names) if not name.startswith("_")}


def describe(path, item):
    """The entries of one name and of its parameters."""
    found = []
    with contextlib.suppress(TypeError, ValueError):  # It has no signature.
        found = [p for p in inspect.signature(item).parameters.values() if p.name != "self"]
    named = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    call = {
        "positional": [p.name for p in named if p.kind != p.KEYWORD_ONLY],
        "required": [p.name for p in named if p.default is p.empty],
    }
    return {path: call} | {
        f"{path}({p.name})": {} if p.default is p.empty else {"default": repr(p.default)} for p in named
    }


def commands():
    """The entries of the commands and of their flags."""
    entries = {}
    for name, command in main.commands.items():
        entries[f"rsjax {name}"] = {
            "positional": [p.name for p in command.params if isinstance(p, click.Argument)],
            "required": [p.name for p in command.params if p.required],
        }
        for option in (p for p in command.params if isinstance(p, click.Option)):
            default = {"default": option.default} if isinstance(option.default, bool | int | float | str) else {}
            for flag in [*option.opts, *option.secondary_opts]:
                entries[f"rsjax {name} {flag}"] = {"switch": option.is_flag, **default}
    return entries


def configuration():
    """The entries of a configuration file's keys, and of the names that its values may take."""
    entries = {}
    for prefix, table in {"": Config, "env.": Env, "tune.": Tune}.items():
        fields = table.model_fields
        entries[f"{prefix}* = ..."] = {"required": [key for key, field in fields.items() if field.is_required()]}
        for key, field in fields.items():
            entries[f"{prefix}{key} = ..."] = {} if field.is_required() else {"default": repr(field.default)}
    entries |= {f'kind = "{kind}"': {"means": name} for kind, name in KINDS.items()}
    return entries | {f'source = "{source}"': {"means": builder.__name__} for source, builder in PROBLEMS.items()}


def current():
    """Every entry of the package that is imported."""
    entries = commands() | configuration()
    for path, item in public_names().items():
        entries |= describe(path, item)
        for name, member in members(item).items():
            entries |= describe(f"{path}.{name}", member)
    return entries


def announced(changelog, since):
    """What stands in backticks under `ANNOUNCEMENTS`, in the releases after `since`."""
    newer = changelog[: changelog.index(f"\n## {since}")]
    sections = re.findall(rf"^{ANNOUNCEMENTS}\n(.*?)(?=^###? |\Z)", newer, re.M | re.S)
    return set(re.findall(r"`([^`\n]+)`", "\n".join(sections)))


def broken(released, now, excused):
    """The released entries that no longer hold, each with what it was and what it is.

    An entry is let through if it is `excused`, or if it belongs to an excused one that is gone.
    """
    gone = tuple(name + joint for name in excused if name in released and name not in now for joint in ".( ")
    return {
        name: (was, now.get(name))
        for name, was in released.items()
        if name not in excused and not name.startswith(gone) and not (name in now and _keeps(was, now[name]))
    }


def _keeps(was, now):
    """Positional parameters may be added at the end, and a required one may become optional."""
    return (
        now.get("positional", [])[: len(was.get("positional", []))] == was.get("positional", [])
        and ("required" not in was or set(now["required"]) <= set(was["required"]))
        and all(now.get(key) == value for key, value in was.items() if key not in ("positional", "required"))
    )
