"""Several sweeps as one set of results, and parts of results by name."""

import contextlib
import os
from collections.abc import Iterable

import numpy as np
import xarray as xr

from rsjax.analysis.joining import join
from rsjax.analysis.samples import check_whole, select
from rsjax.core import InputError, unknown
from rsjax.risk import parse
from rsjax.sweep import open_results
from rsjax.sweep.request.grid import bare


def combine(*results: xr.Dataset | str | os.PathLike[str]) -> xr.Dataset:
    """Several sweeps' results, or their folders, as one set of results.

    It has every agent, problem, risk measure and seed, at the episodes that all the sweeps recorded. The coordinate
    `played` says which runs exist, and the statistics leave the others out with a warning. Sweeps that disagree about
    a problem, an agent or a run are refused. Over 100 MB, values stay where they are until they are read.
    """
    if not results:
        raise InputError("there is nothing to combine; give results, or the folders of finished sweeps.")
    with contextlib.ExitStack() as opened:
        parts = {}
        for number, given in enumerate(results, 1):
            if isinstance(given, xr.Dataset):
                parts[f"argument {number}"] = given
            elif isinstance(given, str | os.PathLike):
                parts[os.fspath(given)] = opened.enter_context(open_results(os.fspath(given)))
            else:
                raise InputError(
                    f"argument {number} is a {type(given).__name__}; give results or folders, each as one argument."
                )
        if len(parts) == 1:
            opened.pop_all()
            return next(iter(parts.values()))
        for part in parts.values():
            select(part, None)
            check_whole(part)
        joined = join(parts)
        joined.set_close(opened.pop_all().close)
        return joined


def agents_named(results: xr.Dataset, names: Iterable[str]) -> list[str]:
    """The entries of `agent` with these full names. A bare label stands for all its settings."""
    return _named(results, "agent", "label", names)


def agent_named(results: xr.Dataset, name: str) -> str:
    """The one entry of `agent` with this full name or bare label."""
    if name in np.ravel(results.agent):
        return name
    if len(found := agents_named(results, [name])) > 1:
        listed = ", ".join(found[:30]) + (", ..." if len(found) > 30 else "")
        raise InputError(f"{name!r} has {len(found)} settings; name one of them: {listed}.")
    return found[0]


def subset(
    results: xr.Dataset, agent: Iterable[str] = (), risk: Iterable[str] = (), problem: Iterable[str] = ()
) -> xr.Dataset:
    """The results of these agents, measures and problems, in this order. An empty list keeps them all."""
    specs = [spec if spec in results.risk.values else _as_stored(spec) for spec in risk]
    wanted = {
        "agent": agents_named(results, agent),
        "risk": _named(results, "risk", "risk", specs),
        "problem": _named(results, "problem", "variant", problem),
    }
    return results.sel({dimension: names for dimension, names in wanted.items() if names})


def _as_stored(spec: str) -> str:
    try:
        return parse(spec).spec
    except InputError:  # It may be a misspelt name of the user's own measure.
        return spec


def _named(results: xr.Dataset, dimension: str, group: str, names: Iterable[str]) -> list[str]:
    """The entries that have one of these names, or have it before their settings or as their `group`."""
    if not (names := [names] if isinstance(names, str) else list(names)):
        return []
    entries = np.ravel(results[dimension]).tolist()
    groups = np.ravel(results[group]).tolist() if group in results.coords else entries
    members: dict[str, list[str]] = {}
    for entry, label in zip(entries, groups, strict=True):
        for alias in dict.fromkeys([entry, label, bare(entry)]):
            members.setdefault(alias, []).append(entry)
    for name in (name for name in names if name not in members):
        raise unknown(dimension, name, filter(None, members))
    return list(dict.fromkeys(entry for name in names for entry in members[name]))
