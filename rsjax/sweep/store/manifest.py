"""`sweep.json`: every agent, problem and risk measure that a folder has held, each at a place that never changes.

Checkpoints name their runs by these places, so a request may add to a sweep and reorder it. An agent that has changed
gets a new place. Its earlier runs stay in the folder, and serve again if the change is undone.
"""

import ast
import dataclasses
import json
import warnings
from pathlib import Path
from typing import Any

from rsjax.core import InputError, RsjaxWarning
from rsjax.core.numerics import digest
from rsjax.io.archive import DamagedFileError, check_version
from rsjax.io.files import read_bytes, replacing
from rsjax.sweep.names import AGENT_CODE, AGENT_ORDER, RESULTS
from rsjax.sweep.plan.jobs import Places, PreparedSweep
from rsjax.sweep.request.arguments import Request
from rsjax.sweep.request.grid import AgentEntry
from rsjax.sweep.store.behaviour import UserCode
from rsjax.sweep.store.fingerprint import describe
from rsjax.sweep.store.former import with_former_values
from rsjax.sweep.store.members import AGENTS, KINDS, PROBLEMS, RISKS, Candidate, Member

MANIFEST, VERSION = "sweep.json", 2
UNDO_ADVICE = "Undo the change to resume it, or choose another folder."
_SETTINGS = "record", "dtype", "rollouts", "block_size", "labelled"
_NOUNS = {PROBLEMS: "problem", RISKS: "risk measure"}


@dataclasses.dataclass
class Manifest:
    """The settings that all of a folder's runs share, and its members of each kind, in the order of their places."""

    settings: dict[str, str]
    members: dict[str, list[Member]]


def as_begun(folder: Path, request: Request) -> Request:
    """`request`, with its agents set to learn as they did in the version that began their runs in `folder`."""
    if not (folder / MANIFEST).exists() or not _work_in(folder):
        return request
    first = {member.name: member for member in reversed(read_manifest(folder).members[AGENTS])}

    def begun(entry: AgentEntry) -> AgentEntry:
        if (member := first.get(entry.name)) is None or (former := with_former_values(entry, member.inputs)) is entry:
            return entry
        return entry if member.changed_fields(describe(former.agent, "", source=member.computed is None)) else former

    return dataclasses.replace(request, entries=[begun(entry) for entry in request.entries])


def checked_manifest(folder: Path, sweep: PreparedSweep) -> tuple[Manifest, Places]:
    """The folder's manifest once it holds `sweep`, and the sweep's places in it.

    A sweep is refused if it changes or leaves out a problem or a risk measure that the folder has work for.
    """
    request = sweep.request
    settings = {name: repr(getattr(request, name)) for name in _SETTINGS}
    stored = Manifest(settings, {kind: [] for kind in KINDS})
    if found := _work_in(folder):
        if not (folder / MANIFEST).exists():
            raise InputError(f"{folder} holds {found[0]} but no {MANIFEST} to say what made it; choose another folder.")
        stored = read_manifest(folder)
    given: dict[str, dict[str, Any]] = {
        AGENTS: {entry.name: entry.agent for entry in request.entries},
        PROBLEMS: dict(request.problems),
        RISKS: {risk.spec: risk for risk in request.risks},
    }
    if stored.settings.get("labelled") == "False" and request.labelled:
        raise _refusal(folder, "its problem was given alone, and so has other draws than one of a grid or a mapping")
    places = {kind: _places_by_name(folder, kind, list(given[kind]), stored.members[kind]) for kind in _NOUNS}
    for name in (name for name in _SETTINGS if stored.settings.get(name, settings[name]) != settings[name]):
        raise _refusal(folder, f"{name} was {stored.settings[name]} and is now {settings[name]}")
    code = UserCode(sweep, places[PROBLEMS], places[RISKS])
    candidates = {
        kind: [Candidate(kind, index, *item, sweep, code) for index, item in enumerate(given[kind].items())]
        for kind in KINDS
    }
    for kind in _NOUNS:
        for candidate, place in zip(candidates[kind], places[kind], strict=True):
            if place < len(stored.members[kind]) and (change := candidate.difference(stored.members[kind][place])):
                raise _refusal(folder, change)
    places[AGENTS] = _places_of_agents(folder, candidates[AGENTS], stored.members[AGENTS])
    members = {kind: dict(enumerate(stored.members[kind])) for kind in KINDS}
    for kind in KINDS:
        for candidate, place in zip(candidates[kind], places[kind], strict=True):
            members[kind][place] = candidate.record(members[kind].get(place))
    listed = {kind: [members[kind][place] for place in sorted(members[kind])] for kind in KINDS}
    return Manifest(settings, listed), Places(*(places[kind] for kind in KINDS))


def _refusal(folder: Path, change: str) -> InputError:
    return InputError(f"{folder} holds a different sweep: {change}. {UNDO_ADVICE}")


def _places_by_name(folder: Path, kind: str, names: list[str], members: list[Member]) -> list[int]:
    """The places of problems or of risk measures. New ones follow the stored ones."""
    places, wanted = {member.name: place for place, member in enumerate(members)}, set(names)
    for name in (name for name in places if name not in wanted):
        raise _refusal(folder, f"it has the {_NOUNS[kind]} {name!r}, which is now left out")
    return [places.setdefault(name, len(places)) for name in names]


def _places_of_agents(folder: Path, candidates: list[Candidate], members: list[Member]) -> list[int]:
    """Each agent takes the place of a member that plays as it does, under its own name if possible, or a new place."""
    by_name: dict[str, list[int]] = {}
    for place, member in enumerate(members):
        by_name.setdefault(member.name, []).append(place)
    found, changes, free = dict[int, int](), dict[int, str](), dict(enumerate(members))
    for candidate in candidates:
        for place in by_name.get(candidate.name, []):
            if change := candidate.difference(members[place]):
                changes[candidate.index] = change
            else:
                found[candidate.index] = place
                del free[place]
                break
    for candidate in (candidate for candidate in candidates if candidate.index not in found):
        others = (place for place, member in free.items() if member.name != candidate.name)
        if (same := next((place for place in others if not candidate.difference(members[place])), None)) is not None:
            found[candidate.index] = same
            del free[same]
    for index, place in found.items():
        if path := candidates[index].depending_on_episodes(members[place]):
            raise InputError(
                f"{folder} holds a sweep of {members[place].episodes:,} episodes, and {path} depends on that number, "
                f"so it cannot become one of {candidates[index].sweep.request.episodes:,}. {UNDO_ADVICE}"
            )
    entries, added = candidates[0].sweep.request.entries, iter(range(len(members), len(members) + len(candidates)))
    for label, change in {
        entries[row].label: text for row, text in reversed(changes.items()) if row not in found
    }.items():
        message = f"{change}, so {label} is played again. Its earlier runs stay in {folder}, in case you undo that."
        warnings.warn(message, RsjaxWarning, stacklevel=2)
    return [found[index] if index in found else next(added) for index in range(len(candidates))]


def provenance(manifest: Manifest, sweep: PreparedSweep) -> dict[str, str]:
    """What the results keep of the manifest, so that figures and combined results know an agent that was edited.

    An agent's code has two hashes: one of all else that decides its trace, and one of that trace.
    """
    agents, code = manifest.members[AGENTS], {}
    traced_on = [[member.name, member.inputs] for kind in _NOUNS for member in manifest.members[kind]]
    context = digest(json.dumps([traced_on, sweep.request.dtype], sort_keys=True).encode())
    for member in (agents[place] for place in sweep.places.agents):
        if trace := (member.computed or {}).get(""):
            pair = [context, trace["toolchain"], trace["probed"]], [trace["operations"], trace["own"]]
            code[member.name] = [digest(json.dumps(part).encode()) for part in pair]
    return {AGENT_ORDER: json.dumps([member.name for member in agents]), AGENT_CODE: json.dumps(code)}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Record that `folder` holds the sweep with this manifest."""
    members = {kind: [vars(member) for member in listed] for kind, listed in manifest.members.items()}
    content = {"format": "rsjax sweep", "version": VERSION, "settings": manifest.settings, "members": members}
    with replacing(folder / MANIFEST) as scratch:
        scratch.write_text(json.dumps({**content, "checksum": _checksum(content)}, indent=1), encoding="utf-8")


def _work_in(folder: Path) -> list[str]:
    return [name for name in (RESULTS, "regret.png", "checkpoints/*/state.npz") if any(folder.glob(name))]


def _checksum(content: dict[str, Any]) -> str:
    return digest(json.dumps(content, sort_keys=True).encode())


def read_manifest(folder: Path) -> Manifest:
    """The manifest of `folder`, in the present format."""
    path = folder / MANIFEST

    def damaged(fault: object) -> DamagedFileError:
        return DamagedFileError(f"{path} is damaged ({fault}); restore it, or choose another folder.")

    content = read_bytes(path, expansion=4)
    try:
        stored = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise damaged(error) from None
    if not isinstance(stored, dict) or "version" not in stored:
        raise damaged("it has no version")
    check_version(path, stored["version"], VERSION)
    first = stored["version"] == 1
    for name, kind in {"episodes": int, "inputs": dict, "resolved": dict}.items() if first else ():
        if type(stored.get(name)) is not kind or not stored[name]:
            raise damaged(f"{name} is {stored[name]!r:.40}" if name in stored else f"it lacks {name}")
    sealed = not first or not {"checksum", "computed"}.isdisjoint(stored)
    if sealed and stored.pop("checksum", None) != _checksum(stored):
        raise damaged("it fails its checksum")
    if not first:
        return Manifest(
            stored["settings"], {kind: [Member(**one) for one in stored["members"][kind]] for kind in KINDS}
        )
    try:
        return _from_version_1(stored)
    except (KeyError, ValueError, SyntaxError, TypeError) as error:
        raise damaged(f"its lists of names cannot be read: {error}") from None


def _from_version_1(stored: dict[str, Any]) -> Manifest:
    """Version 1 held one sweep, with each entry under its whole path, such as ``agents.linear.bonus``."""
    inputs, lists = stored["inputs"], ("the list of agents", "the list of problems", "risk")
    names = {kind: ast.literal_eval(inputs[key]) for kind, key in zip(KINDS, lists, strict=True)}
    covers = len(names[PROBLEMS]), len(names[RISKS])
    members = {
        f"{kind}.{name}": Member(name, {}, {} if "computed" in stored else None, covers, stored["episodes"])
        for kind in KINDS
        for name in names[kind]
    }
    for field in ("inputs", "resolved", "computed"):
        for path, value in stored.get(field, {}).items():
            owner = path
            while owner and owner not in members:
                owner = owner.rpartition(".")[0]
            if owner:
                getattr(members[owner], field)[path.removeprefix(owner)] = value
    listed = {kind: [members[f"{kind}.{name}"] for name in names[kind]] for kind in KINDS}
    return Manifest({name: inputs[name] for name in _SETTINGS if name in inputs}, listed)
