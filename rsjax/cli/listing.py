"""`rsjax list`: the built-in problems, the agents and the risk measures."""

import inspect
import shutil
import textwrap
from collections.abc import Callable
from typing import Any

import click

import rsjax


@click.command("list")
@click.argument("what", required=False, type=click.Choice(["problems", "agents", "risks"]))
def listing(what: str | None) -> None:
    """List the built-in problems, the agents and the risk measures."""
    sections: dict[str, tuple[str, Callable[[], dict[str, list[str]]]]] = {
        "problems": ("Problems (SOURCE), with their parameters (--param, [env.params])", _problems),
        "agents": ("Agents (kind), with their parameters", _agents),
        "risks": ("Risk measures (SPEC)", _risks),
    }
    chosen = sections.values() if what is None else [sections[what]]
    click.echo("\n\n".join(_section(title, entries()) for title, entries in chosen))


def _problems() -> dict[str, list[str]]:
    from rsjax.envs.registry import PROBLEMS

    others = {
        "gym:ID": ["A Gymnasium toy-text environment, such as gym:FrozenLake-v1."],
        "gymnax:ID": ["A gymnax environment with discrete actions, such as gymnax:CartPole-v1. It has no table."],
    }
    return {name: _describe(PROBLEMS[name]) for name in sorted(PROBLEMS)} | others


def _agents() -> dict[str, list[str]]:
    from rsjax.agents.registry import KINDS

    return {kind: _describe(getattr(rsjax.agents, name)) for kind, name in KINDS.items()}


def _risks() -> dict[str, list[str]]:
    return {form: [meaning] for form, meaning in rsjax.risk.SPECS.items()}


def _describe(maker: Any) -> list[str]:
    """The first line of a docstring, and the parameters with their defaults."""
    parameters = inspect.signature(maker).parameters.values()
    defaults = (f"{p.name}={p.default!r}" if p.default is not p.empty else p.name for p in parameters)
    return [(inspect.getdoc(maker) or "").partition("\n")[0].replace("`", ""), ", ".join(defaults)]


def _section(title: str, entries: dict[str, list[str]]) -> str:
    indent = max(map(len, entries)) + 4
    width = max(40, shutil.get_terminal_size((120, 24)).columns - indent)
    lines = [f"{title}:"]
    for name, paragraphs in entries.items():
        first, *rest = [line for text in paragraphs for line in textwrap.wrap(text, width)] or [""]
        lines += [f"  {name}".ljust(indent) + first, *(" " * indent + line for line in rest)]
    return "\n".join(lines)
