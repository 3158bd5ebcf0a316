"""Settings that a later version added, and whose defaults change how an agent learns.

A sweep that began without one goes on with the value that does what its own version did.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from rsjax.agents import Replan
from rsjax.sweep.request.grid import AgentEntry

_FORMER_VALUES: dict[str, dict[str, Any]] = {"NeuralDisRL": {"bonus": 0.0, "refresh_every": 1}}


@dataclasses.dataclass(frozen=True)
class LaterSetting:
    """A setting that a stored sweep's agent did not have."""

    path: str  # Where the agent's record would hold it.
    name: str
    former: Any
    is_default: bool  # Whether the request leaves it at its default.


def later_settings(agent: Any, inputs: Mapping[str, str]) -> Iterator[LaterSetting]:
    """Those of `agent` that a record with these `inputs` lacks."""
    agent, path = (agent.agent, ".agent") if isinstance(agent, Replan) else (agent, "")
    for owner in type(agent).__mro__:
        for name, former in _FORMER_VALUES.get(owner.__name__, {}).items():
            if path in inputs and f"{path}.{name}" not in inputs:
                default = agent.__dataclass_fields__[name].default
                yield LaterSetting(f"{path}.{name}", name, former, bool(getattr(agent, name) == default))


def with_former_values(entry: AgentEntry, inputs: Mapping[str, str]) -> AgentEntry:
    """`entry` with the former value of each later setting that it leaves at its default."""
    values = {setting.name: setting.former for setting in later_settings(entry.agent, inputs) if setting.is_default}
    return dataclasses.replace(entry, agent=entry.agent.replace(**values)) if values else entry
