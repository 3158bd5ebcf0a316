"""The agents, problems and risk measures that a folder has held, and how each differs from one that is asked for."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from rsjax.core.numerics import digest
from rsjax.mdp import MDP
from rsjax.mdp.unrounded import pays_true_rewards
from rsjax.sweep.plan.jobs import PreparedSweep
from rsjax.sweep.store.behaviour import PREPARED, Part, UserCode
from rsjax.sweep.store.fingerprint import describe
from rsjax.sweep.store.former import later_settings

AGENTS, PROBLEMS, RISKS = KINDS = "agents", "problems", "risk"
_ADDED_FIELDS = {"pooled": "False", "return_range": "None", "capacity": "None"}
"""What a record means if it lacks one of these fields, which not every version had."""


@dataclasses.dataclass
class Member:
    """The record of one setting of an agent, one problem or one risk measure.

    Attributes:
        name: Its name in the results.
        inputs: Text for each of its fields, by their paths within it.
        computed: What the user's code in it computes. If None, `inputs` holds hashes of that code's source instead.
        covers: On how many of the folder's problems and risk measures `computed` and `resolved` were taken.
        episodes: The episodes for which an agent was resolved.
        resolved: A hash of each field of the resolved agent.
    """

    name: str
    inputs: dict[str, str]
    computed: dict[str, Any] | None
    covers: Sequence[int]
    episodes: int
    resolved: dict[str, str] = dataclasses.field(default_factory=dict)

    def changed_fields(self, now: Mapping[str, str]) -> list[tuple[str, str, str]]:
        """The path, the stored text and the present text of each field that differs."""
        added = {path: text for path in now if (text := _ADDED_FIELDS.get(path.rpartition(".")[2]))}
        # Only stored paths count, so a field that a later version adds does not orphan the folder.
        return [(path, text, now[path]) for path, text in (added | self.inputs).items() if now.get(path, text) != text]


@dataclasses.dataclass
class Candidate:
    """An agent, a problem or a risk measure of a request. `index` is its position there."""

    kind: str
    index: int
    name: str
    value: Any
    sweep: PreparedSweep
    code: UserCode

    @property
    def path(self) -> str:
        """How messages name it."""
        return f"{self.kind}.{self.name}"

    def difference(self, member: Member) -> str | None:
        """In words, how it differs from `member`, or None if their runs are the same."""
        if step := self._rounded_to(member):
            return (
                f"{self.name!r} was played with rewards in multiples of {step}, and would now pay others. If you have "
                "not changed its rewards or its discount, an earlier release rounded them: to go on with the rounded "
                f"problem, set resolution to {step}"
            )
        if changes := self._completed(member).changed_fields(self._inputs(member)):
            # Where a class has changed, so have its fields, and those would hide the cause.
            shown = [change for change in changes if not any(change[0].startswith(f"{path}.") for path, *_ in changes)]
            return "; ".join(f"{self.path}{path} was {old} and is now {new}" for path, old, new in shown[:3])
        if member.computed is None:
            return None
        parts = self._parts(member.covers, member.computed)
        if parts.keys() - {PREPARED} != member.computed.keys() - {PREPARED}:
            return f"{self.path} has gained or lost code of yours"
        for key in (key for key in parts if key in member.computed):
            path = self.code.path_of(self.path) if self.kind == AGENTS else self.path + key
            if change := parts[key].change(member.computed[key], path):
                return change
        return None

    def _rounded_to(self, member: Member) -> str | None:
        """The step of the lattice that stood for a stored problem's rewards, if this problem pays the true ones."""
        true_rewards = self.kind == PROBLEMS and isinstance(self.value.mdp, MDP) and pays_true_rewards(self.value.mdp)
        on_lattice = [member.inputs.get(f".mdp.{name}") for name in ("discount", "lattice.error.1")] == ["1", "0"]
        return member.inputs.get(".mdp.lattice.step") if true_rewards and on_lattice else None

    def depending_on_episodes(self, member: Member) -> str | None:
        """A setting that is no longer resolved as it was for `member`, since the number of episodes has changed."""
        now = self._resolved(member.covers, member) if member.episodes != self.sweep.request.episodes else {}
        return next((self.path + path for path, text in member.resolved.items() if now.get(path, text) != text), None)

    def record(self, earlier: Member | None = None) -> Member:
        """Its record. `earlier` is one from which it has no `difference`."""
        covers, inputs = [len(self.sweep.request.problems), len(self.sweep.request.risks)], dict(self._plain)
        stored = (earlier.computed or {}) if earlier is not None and list(earlier.covers) == covers else {}
        computed = {key: part.record(stored.get(key)) for key, part in self._parts(covers, {}).items()}
        for setting in later_settings(self.value, earlier.inputs) if earlier is not None else ():
            del inputs[setting.path]  # Their absence is what tells the next call how the runs began.
        return Member(self.name, inputs, computed, covers, self.sweep.request.episodes, self._resolved(covers))

    @functools.cached_property
    def _plain(self) -> dict[str, str]:
        return describe(self.value, "")

    @functools.cached_property
    def _with_source(self) -> dict[str, str]:
        return describe(self.value, "", source=True)

    def _inputs(self, member: Member) -> dict[str, str]:
        return self._with_source if member.computed is None else self._plain

    def _completed(self, member: Member) -> Member:
        """`member` with the values that its version had, in effect, for the settings that came later."""
        later = {one.path: describe(one.former, "")[""] for one in later_settings(self.value, member.inputs)}
        return dataclasses.replace(member, inputs=member.inputs | later) if later else member

    def _parts(self, covers: Sequence[int], stored: Mapping[str, Any]) -> dict[str, Part]:
        if self.kind == AGENTS:
            return self.code.of_agent(self.index, covers, stored.get("", {}).get("probed"))
        return self.code.of_risk(self.index, covers) if self.kind == RISKS else self.code.of_problem(self.index)

    def _resolved(self, covers: Sequence[int], like: Member | None = None) -> dict[str, str]:
        texts: dict[str, list[bytes]] = {}
        for cell in self.code.cells(self.index, covers) if self.kind == AGENTS else ():
            source = like is not None and like.computed is None
            for path, text in describe(self.sweep.parameters[cell].agent, "", source=source).items():
                texts.setdefault(path, []).append(text.encode())
        return {path: digest(*parts) for path, parts in texts.items()}
