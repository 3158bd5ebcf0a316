"""Write docs/api.md from the docstrings of the public names. With --check, fail if that would change it."""

import dataclasses
import importlib
import inspect
import re
import sys
import textwrap
from pathlib import Path

import rsjax
from rsjax.core.checks import LEGEND

PACKAGES = [
    "mdp", "features", "risk", "operators", "bellman", "hypotheses", "envs", "io", "agents", "sweep", "analysis",
    "plot",
]  # fmt: skip
LETTERS = "\n".join(f"| {letter} | {meaning} |" for letter, meaning in LEGEND.items())
HEAD = f"""# API reference

Made from the docstrings by `python docs/make_api.py`. Names and members that this page does not list are private.
The [changelog](../CHANGELOG.md) gives the upgrade step for any change to a name that the manual's other pages show.
The [glossary](architecture.md#glossary) defines levels, shifts and columns.

| in a shape | counts |
|---|---|
{LETTERS}
"""
TABLES = {
    "PLANNERS": "A dict from a class of risk measure to its `Planner`. You can add to it.",
    "SPECS": "A dict from each form of SPEC to its meaning.",
}


def signature(item):
    """The signature without annotations, which are in the source, and without private parameters."""
    found = inspect.signature(item)
    shown = (p for p in found.parameters.values() if p.name not in ("self", "cls") and not p.name.startswith("_"))
    bare = [p.replace(annotation=p.empty) for p in shown]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def markdown(doc):
    """A docstring with its sections as lists and its doctests as code."""
    parts = []
    for paragraph in inspect.cleandoc(doc).replace("``", "`").split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if paragraph.startswith(">>>"):
            parts.append(f"```pycon\n{paragraph}\n```")
        elif paragraph.startswith("    "):
            parts.append(f"```text\n{textwrap.dedent(paragraph)}\n```")
        elif title in ("Args:", "Attributes:"):
            parts.append(re.sub(r"^([*\w]+):", r"- `\1`:", textwrap.dedent(body), flags=re.M).replace("\n    ", "\n  "))
        else:
            parts.append(f"Returns: {textwrap.dedent(body)}" if title == "Returns:" else paragraph)
    return "\n\n".join(parts)


def members(cls, public):
    """The documented methods of a class, and the fields of its private bases."""
    listed = set()
    for owner in cls.__mro__:
        if owner is not cls and (owner in public or not owner.__module__.startswith("rsjax")):
            continue
        if owner is not cls and "Attributes:" in (owner.__doc__ or ""):
            fields = re.split(r"\n(?=    \w+:)", inspect.getdoc(owner).partition("Attributes:")[2])
            if inherited := [field for field in fields if field and f"{field.split()[0]} " not in cls.__doc__]:
                yield markdown("\n".join(["\nAttributes:", *inherited]))
        for name, member in vars(owner).items():
            doc = getattr(member, "__doc__", None)
            if not doc or name.startswith("_") or name in listed or not hasattr(owner, name):
                continue
            listed.add(name)
            if inspect.isroutine(member) or isinstance(member, property):
                call = signature(getattr(owner, name)) if callable(getattr(owner, name)) else ""
                yield f"**`.{name}{call}`** {markdown(doc)}"


def entry(name, item, public):
    if not callable(item):
        return [f"### `{name}`", TABLES[name]]
    plain = isinstance(item, type) and (issubclass(item, BaseException) or "__init__" not in vars(item))
    call = "" if plain and not dataclasses.is_dataclass(item) else signature(item)
    parts = [f"### `{name}{call}`", markdown(item.__doc__)]
    return parts + list(members(item, public)) if isinstance(item, type) else parts


def page():
    modules = [importlib.import_module(f"rsjax.{name}") for name in PACKAGES]
    below = {name for module in modules for name in module.__all__}
    public = [getattr(module, name) for module in [rsjax, *modules] for name in module.__all__]
    shortcuts = ", ".join(f"`{name}`" for name in rsjax.__all__ if name in below)
    parts = [HEAD, "## `rsjax`", f"These names of the packages below are also here: {shortcuts}."]
    for name in sorted(set(rsjax.__all__) - below - set(PACKAGES)):
        parts += entry(name, getattr(rsjax, name), public)
    for module in modules:
        parts += [f"## `{module.__name__}`", markdown(module.__doc__)]
        for name in sorted(module.__all__, key=str.lower):
            parts += entry(name, getattr(module, name), public)
    return "\n\n".join(part.strip() for part in parts) + "\n"


if __name__ == "__main__":
    target = Path(__file__).with_name("api.md")
    if "--check" not in sys.argv:
        target.write_text(page(), encoding="utf-8")
    elif target.read_text(encoding="utf-8") != page():
        sys.exit("docs/api.md is out of date; run python docs/make_api.py")
