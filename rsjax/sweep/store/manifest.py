"""`sweep.json`: what identifies the sweep that a folder holds, and the refusal of any other."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from rsjax.core import InputError
from rsjax.core.numerics import digest
from rsjax.io.archive import DamagedFileError, check_version
from rsjax.io.files import read_bytes, replacing
from rsjax.sweep.names import RESULTS
from rsjax.sweep.plan.jobs import PreparedSweep
from rsjax.sweep.request.arguments import Request
from rsjax.sweep.store.behaviour import parts_of
from rsjax.sweep.store.fingerprint import describe
from rsjax.sweep.store.former import later_settings, with_former_values

MANIFEST, VERSION = "sweep.json", 1
UNDO_ADVICE = "Undo the change to resume it, or choose another folder."
_ADDED_FIELDS = {"pooled": "False", "return_range": "None", "capacity": "None"}
"""What a manifest means if it lacks one of these fields, which not every version had."""


def as_begun(folder: Path, request: Request) -> Request:
    """`request`, with its agents set to learn as they did in the version that began the sweep in `folder`."""
    if not (folder / MANIFEST).exists() or not _work_in(folder):
        return request
    inputs = _read(folder / MANIFEST)["inputs"]
    return dataclasses.replace(request, entries=[with_former_values(entry, inputs) for entry in request.entries])


def checked_manifest(folder: Path, sweep: PreparedSweep) -> dict[str, Any]:
    """What identifies the sweep. Refuse if `folder` holds the work of another."""
    path, parts, computed = folder / MANIFEST, parts_of(sweep), {}
    settings, later = _settings(sweep, source=False), []
    if found := _work_in(folder):
        if not path.exists():
            raise InputError(f"{folder} holds {found[0]} but no {MANIFEST} to say what made it; choose another folder.")
        stored = _read(path)
        for setting in [one for entry in sweep.request.entries for one in later_settings(entry, stored["inputs"])]:
            stored["inputs"] |= describe(setting.former, setting.path)
            later.append(setting.path)
        # The first release stored hashes of the source of users' code, in place of what it computes.
        _check_settings(folder, stored, settings if "computed" in stored else _settings(sweep, source=True))
        computed = stored.get("computed", {})
        for name in (name for name in parts if name in computed):
            if change := parts[name].change(computed[name], name):
                raise InputError(f"{folder} holds a different sweep: {change}. {UNDO_ADVICE}")
        for name in sorted(parts.keys() ^ computed.keys()) if "computed" in stored else ():
            raise InputError(
                f"{folder} holds a different sweep: {name} has gained or lost code of yours. {UNDO_ADVICE}"
            )
    for name in later:  # Their absence is what tells the next call how the sweep began.
        del settings["inputs"][name]
    computed = {name: part.record(computed.get(name)) for name, part in parts.items()}
    return {"format": "rsjax sweep", "version": VERSION, **settings, "computed": computed}


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    """Record that `folder` holds the sweep with this manifest."""
    with replacing(folder / MANIFEST) as scratch:
        scratch.write_text(json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1), encoding="utf-8")


def _work_in(folder: Path) -> list[str]:
    return [name for name in (RESULTS, "regret.png", "checkpoints/*/state.npz") if any(folder.glob(name))]


def _checksum(manifest: dict[str, Any]) -> str:
    return digest(json.dumps(manifest, sort_keys=True).encode())


def _settings(sweep: PreparedSweep, *, source: bool) -> dict[str, Any]:
    """The sweep's arguments. Where it runs, and with how much memory, is no part of them."""
    request = sweep.request
    inputs = {
        "the list of agents": repr([entry.name for entry in request.entries]),
        "the list of problems": repr(list(request.problems)),
        "risk": repr([risk.spec for risk in request.risks]),
        **{name: repr(getattr(request, name)) for name in ("record", "dtype", "rollouts", "block_size", "labelled")},
    }
    for entry in request.entries:
        inputs |= describe(entry.agent, f"agents.{entry.name}", source=source)
    for label, problem in request.problems.items():
        inputs |= describe(problem, f"problems.{label}", source=source)
    for risk in request.risks:
        inputs |= describe(risk, f"risk.{risk.spec}", source=source)
    resolved: dict[str, list[bytes]] = {}
    for (row, _, _), parameters in sweep.parameters.items():
        for path, text in describe(parameters.agent, f"agents.{request.entries[row].name}", source=source).items():
            resolved.setdefault(path, []).append(text.encode())
    digests = {path: digest(*texts) for path, texts in resolved.items()}
    return {"episodes": request.episodes, "inputs": inputs, "resolved": digests}


def _read(path: Path) -> dict[str, Any]:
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
    for name, kind in {"episodes": int, "inputs": dict, "resolved": dict}.items():
        if type(stored.get(name)) is not kind or not stored[name]:
            raise damaged(f"{name} is {stored[name]!r:.40}" if name in stored else f"it lacks {name}")
    if not {"checksum", "computed"}.isdisjoint(stored) and stored.pop("checksum", None) != _checksum(stored):
        raise damaged("it fails its checksum")
    return stored


def _check_settings(folder: Path, stored: dict[str, Any], now: dict[str, Any]) -> None:
    def changes(part: str) -> list[str]:
        # Only stored paths count, so a field that a later version adds does not orphan the folder.
        return [path for path, text in stored[part].items() if now[part].get(path, text) != text]

    added = {path: text for path in now["inputs"] if (text := _ADDED_FIELDS.get(path.rpartition(".")[2]))}
    stored = {**stored, "inputs": added | stored["inputs"]}
    if changed := changes("inputs"):
        listed = [f"{path} was {stored['inputs'][path]} and is now {now['inputs'][path]}" for path in changed[:3]]
        raise InputError(f"{folder} holds a different sweep: {'; '.join(listed)}. {UNDO_ADVICE}")
    if changed := changes("resolved") if now["episodes"] != stored["episodes"] else []:
        raise InputError(
            f"{folder} holds a sweep of {stored['episodes']:,} episodes, and {changed[0]} depends on that number, "
            f"so it cannot become one of {now['episodes']:,}. {UNDO_ADVICE}"
        )
