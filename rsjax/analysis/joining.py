"""The union of several sweeps' results, once it is clear that they can be compared."""

import functools
import itertools
import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.core import indexing

from rsjax.analysis.accuracy import resolutions
from rsjax.analysis.objectives import EITHER
from rsjax.analysis.samples import PLAYED, is_bracketed, run_variables, select
from rsjax.core import InputError, RsjaxWarning
from rsjax.sweep.names import (
    AGENT_CODE,
    CHOSEN,
    GAP,
    REFERENCE_NAMES,
    REGRET_ERROR,
    RUN_DIMENSIONS,
    TUNING,
    reserved_by_tuning,
)
from rsjax.sweep.request.grid import bare
from rsjax.sweep.results.tuning_record import is_tuned

Parts = Mapping[str, xr.Dataset]  # By the name that a message gives each.
Indexes = Mapping[str, pd.Index]

_RUN = RUN_DIMENSIONS[:-1]
_LOADED_BYTES = 10**8
_CLOSE: dict[str, Any] = {"rtol": 1e-5, "atol": 1e-6}  # The rounding of float32.
_ADVICE = "Report them apart, or give one of them another label."


def join(parts: Parts) -> xr.Dataset:
    """Every run of every part, at the episodes that all of them recorded."""
    _check_rounding(parts)
    attributes, episodes, parts = _attributes(parts), _shared_episodes(parts), _with_shared_brackets(parts)
    if any("monte_carlo_value" in part and GAP not in part for part in parts.values()):
        parts = {name: part.drop_vars(REFERENCE_NAMES, errors="ignore") for name, part in parts.items()}
    if any(map(is_tuned, parts.values())):  # A tuned agent is not the untuned one of that name.
        for source, part in parts.items():
            for name in filter(reserved_by_tuning, run_variables(part)):
                raise InputError(f"{source} has a diagnostic {name!r}, a name that tuning needs; drop or rename it.")
        parts = {name: part if CHOSEN in part else part.assign(chosen=_blank(part)) for name, part in parts.items()}
    indexes = {name: _union(parts, name) for name in _RUN} | {"episode": episodes}
    runs = list(dict.fromkeys(name for part in parts.values() for name in run_variables(part)))
    joined = _outline(parts, indexes, runs, tuning=False)
    for (first, ours), (second, theirs) in itertools.combinations(parts.items(), 2):
        _check_shared_runs({first: ours, second: theirs}, episodes[-1])
    played = np.zeros([len(indexes[name]) for name in _RUN], bool)
    for part in parts.values():
        played[np.ix_(*(indexes[name].get_indexer(part.indexes[name]) for name in _RUN))] |= _played(part).values
    if attributes["instances"] and len(set(generators := np.char.partition(joined.problem.values, "[")[:, 0])) > 1:
        joined.coords["variant"] = "problem", _variants(joined, generators)
    for name in runs:
        holders = [select(part, name) for part in parts.values() if name in part]
        exact = [
            select(part, "cumulative_regret") for part in parts.values() if name == REGRET_ERROR and name not in part
        ]
        joined[name] = xr.Variable(RUN_DIMENSIONS, indexing.LazilyIndexedArray(_Gathered(holders, exact, indexes)))
    joined = joined.merge(_tuning(parts, indexes), compat="override", join="exact")
    joined = joined.assign_coords({PLAYED: (_RUN, played)}).assign_attrs(attributes)
    return joined.load() if joined.nbytes <= _LOADED_BYTES else joined


class _Gathered(xr.backends.BackendArray):
    """One variable of all the parts, read from them on demand. It is NaN where none has the run.

    Where no holder has a number, but one of `zeros` has, it is 0.
    """

    def __init__(self, holders: list[xr.DataArray], zeros: list[xr.DataArray], indexes: Indexes) -> None:
        self.shape, self.dtype = tuple(len(indexes[name]) for name in RUN_DIMENSIONS), np.dtype(float)
        # For each part and dimension, where the part keeps each entry of the union, or -1.
        self._parts = [
            (values.variable, [values.indexes[name].get_indexer(indexes[name]) for name in RUN_DIMENSIONS], held)
            for held, group in [(False, zeros), (True, holders)]
            for values in group
        ]

    def __getitem__(self, key: Any) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        wanted = [np.arange(size)[part] for size, part in zip(self.shape, key, strict=True)]
        found = np.full([np.size(entries) for entries in wanted], np.nan)
        for values, places, held in self._parts:
            sources = [np.atleast_1d(place[entries]) for place, entries in zip(places, wanted, strict=True)]
            if all((source >= 0).any() for source in sources):
                target = np.ix_(*(source >= 0 for source in sources))
                read = values[tuple(_as_slice(source[source >= 0]) for source in sources)].values
                found[target] = np.where(np.isnan(read), found[target], read if held else 0)
        return found.reshape([len(entries) for entries in wanted if np.ndim(entries)])


def _as_slice(places: np.ndarray) -> np.ndarray | slice:
    """A file reads a slice much faster than a list."""
    return slice(places[0], places[-1] + 1) if (np.diff(places) == 1).all() else places


def _union(parts: Parts, name: str) -> pd.Index:
    entries = pd.Index(np.concatenate([part[name].values for part in parts.values() if name in part.dims])).unique()
    return entries.sort_values() if name.endswith("seed") else entries


def _played(part: xr.Dataset) -> xr.DataArray:
    if PLAYED in part.coords:
        return part[PLAYED].transpose(*_RUN)
    return xr.DataArray(np.ones([part.sizes[name] for name in _RUN], bool), [part.indexes[name] for name in _RUN])


def _variants(joined: xr.Dataset, generators: np.ndarray) -> list[str]:
    """Variants that name their generators, so that the instances of different ones are not pooled."""
    settings = joined.variant.values if "variant" in joined.coords else [""] * len(generators)
    return [
        own if bare(own) == name else f"{name}[{own}]".removesuffix("[]")
        for name, own in zip(generators, settings, strict=True)
    ]


def _blank(part: xr.Dataset) -> tuple[tuple[str, ...], np.ndarray]:
    return _RUN[:3], np.full([part.sizes[name] for name in _RUN[:3]], "")


def _check_rounding(parts: Parts) -> None:
    """Refuse a problem that is rounded in one part, and in another is not, or to another spacing."""
    seen: dict[str, tuple[str, str]] = {}
    for name, part in parts.items():
        steps = resolutions(part, part.problem.values)
        for problem, error in zip(part.problem.values.tolist(), part.rounding_error.values, strict=True):
            if problem not in steps and error > 0:  # The spacing is unknown, so the errors are compared instead.
                continue
            text = f"rewards rounded to multiples of {steps[problem]:.7g}" if problem in steps else "its true rewards"
            if (earlier := seen.setdefault(problem, (name, text)))[1] != text:
                raise InputError(
                    f"the problem {problem!r} has {earlier[1]} in {earlier[0]}, and {text} in {name}. {_ADVICE}"
                )


def _with_shared_brackets(parts: Parts) -> Parts:
    """The parts, with the bracket that spans theirs wherever their brackets on an optimum overlap.

    Each part's `regret_error` covers its own bracket. An open bracket is left as it is, and so must agree: with no
    bound on the error, regrets can be compared only if they are against the same value.
    """
    ends = xr.concat(
        [part[["optimum_lower", "optimum_upper"]].reset_coords(drop=True) for part in parts.values()],
        "part",
        join="outer",
    )
    closed = ends.where(ends.optimum_lower.notnull() & ends.optimum_upper.notnull())
    least, most = closed.min("part"), closed.max("part")
    slack = _CLOSE["atol"] + _CLOSE["rtol"] * abs(least.optimum_upper)
    overlap = (most.optimum_lower <= least.optimum_upper + slack) & is_bracketed(closed).any("part")
    span = xr.Dataset({"optimum_lower": least.optimum_lower, "optimum_upper": most.optimum_upper})
    ends = ends.where(~overlap | closed.isnull(), span)
    return {name: part.assign(ends.isel(part=i).reindex_like(part)) for i, (name, part) in enumerate(parts.items())}


def _shared_episodes(parts: Parts) -> pd.Index:
    shared = functools.reduce(np.intersect1d, [part.episode.values for part in parts.values()])
    ends = {name: int(part.episode.max()) for name, part in parts.items()}
    lengths = ", ".join(f"{name} ends at {end:,}" for name, end in ends.items())
    if not len(shared):
        raise InputError(f"no episode was recorded by all the sweeps ({lengths}); give them the same record.")
    if shared[-1] < max(ends.values()):
        message = f"the results stop at episode {shared[-1]:,}, the last that every sweep recorded ({lengths})."
        warnings.warn(message, RsjaxWarning, stacklevel=4)
    return pd.Index(shared)


def _attributes(parts: Parts) -> dict[str, Any]:
    """Those on which the parts agree, and one description of all their agents and problems."""
    first, *others = (part.attrs for part in parts.values())
    kept = {key: value for key, value in first.items() if all(np.array_equal(o.get(key, []), value) for o in others)}
    kept["instances"] = min(part.attrs.get("instances", 0) for part in parts.values())
    stored = {name: json.loads(part.configuration) for name, part in parts.items() if "configuration" in part.attrs}
    if not stored:
        return kept
    whole: dict[str, Any] = {"episodes": min(described["episodes"] for described in stored.values())}
    for kind in ("problem", "agent"):
        seen: dict[str, tuple[str, str]] = {}
        for name, described in stored.items():
            for label, text in _held(parts[name], described, kind).items():
                if (earlier := seen.setdefault(label, (name, text)))[1] != text:
                    raise InputError(
                        f"the {kind} {label!r} is {earlier[1]} in {earlier[0]}, and {text} in {name}. {_ADVICE}"
                    )
        whole[f"{kind}s"] = {label: text for label, (_, text) in seen.items()}
    _check_code({name: (parts[name], described) for name, described in stored.items()})
    whole |= {"risk": _union(parts, "risk").tolist(), "seeds": _union(parts, "seed").tolist()}
    if played := {cell: one for name, described in stored.items() for cell, one in _settings(parts[name], described)}:
        whole[CHOSEN] = {
            agent: [[played.get((agent, problem, r), agent) for r in whole["risk"]] for problem in whole["problems"]]
            for agent in dict.fromkeys(agent for agent, _, _ in played)
        }
    return kept | {"configuration": json.dumps(whole)}


def _check_code(parts: Mapping[str, tuple[xr.Dataset, dict[str, Any]]]) -> None:
    """Refuse two versions of a user's agent. Only traces that were made in the same way can be compared."""
    seen: dict[tuple[str, str], tuple[str, str]] = {}
    for name, (part, described) in parts.items():
        code = json.loads(part.attrs.get(AGENT_CODE, "{}"))
        for agent in filter(code.__contains__, _held(part, described, "agent")):
            context, trace = code[agent]
            if (earlier := seen.setdefault((agent, context), (name, trace)))[1] != trace:
                raise InputError(f"the code of the agent {agent!r} differs between {earlier[0]} and {name}. {_ADVICE}")


def _held(part: xr.Dataset, described: dict[str, Any], kind: str) -> dict[str, str]:
    """The descriptions of the problems or agents that a part still holds. A tuned agent has those of its settings."""
    labels = set(part[kind].values.tolist())
    if kind == "agent":
        labels.update(setting for _, setting in _settings(part, described))
    return {label: text for label, text in described[f"{kind}s"].items() if label in labels}


def _settings(part: xr.Dataset, described: dict[str, Any]) -> Iterator[tuple[tuple[str, str, str], str]]:
    """Each agent, problem and measure of a tuned part, with the name of the setting that played it."""
    agents, problems, risks = (part.indexes[name] for name in _RUN[:3])
    for agent, rows in described.get(CHOSEN, {}).items():
        for problem, row in zip(described["problems"], rows, strict=True):
            for risk, setting in zip(described["risk"], row, strict=True):
                if agent in agents and problem in problems and risk in risks:
                    yield (agent, problem, risk), setting


def _outline(parts: Parts, indexes: Indexes, runs: list[str], *, tuning: bool) -> xr.Dataset:
    """The small variables and coordinates of the sweeps, or else of their tuning."""
    joined = xr.Dataset(coords={name: np.array(entries.tolist()) for name, entries in indexes.items()})
    for name in dict.fromkeys(str(name) for part in parts.values() for name in part.variables):
        if name.startswith(TUNING) == tuning and name not in (*indexes, *runs, PLAYED):
            holders = {source: part for source, part in parts.items() if name in part.variables}
            is_coordinate = name in next(iter(holders.values())).coords
            (joined.coords if is_coordinate else joined)[name] = _united(name, holders, indexes)
    return joined


def _united(name: str, parts: Parts, indexes: Indexes) -> xr.Variable:
    """One small variable. Where no part has it, it is NaN or empty text."""
    dims = tuple(map(str, next(iter(parts.values()))[name].dims))
    text = any(part[name].dtype.kind in "OUT" for part in parts.values())
    shape = [len(indexes[dim]) for dim in dims]
    united, owner = np.full(shape, "" if text else np.nan, object if text else float), np.full(shape, -1)
    for number, (source, part) in enumerate(parts.items()):
        if set(part[name].dims) != set(dims):
            raise InputError(f"{name} is over {dims} in {next(iter(parts))}, but not in {source}; drop or rename it.")
        places = [indexes[dim].get_indexer(part.indexes[dim]) for dim in dims]
        new, target = part[name].transpose(*dims).values, np.ix_(*places)
        new, old = np.vectorize(_as_text, [object])(new) if text else new, united[target]
        known = _played(part).any("seed").values if name == CHOSEN else new != "" if text else ~np.isnan(new)
        differs = known & (owner[target] >= 0) & (old != new if text else ~np.isclose(old, new, **_CLOSE))
        if name == "optimised":  # Tuning may have chosen another objective on another problem.
            new[differs] = [_either(*pair) for pair in zip(old[differs], new[differs], strict=True)]
        elif differs.any():
            at = tuple(np.argwhere(differs)[0])
            where = ", ".join(f"{dim} {part[dim].values[i].__str__()!r}" for dim, i in zip(dims, at, strict=True))
            ours, theirs = (repr(value[at]) if text else f"{value[at]:.7g}" for value in (old, new))
            raise InputError(
                f"for {where}, {name} is {ours} in {list(parts)[owner[target][at]]}, and {theirs} in {source}. "
                f"{_ADVICE}"
            )
        united[target], owner[target] = np.where(known, new, old), np.where(known, number, owner[target])
    return xr.Variable(dims, united.astype(str) if text else united)


def _as_text(value: Any) -> str:
    return str(value) if isinstance(value, str) else "" if np.isnan(value) else f"{value:.12g}"


def _either(*objectives: str) -> str:
    return EITHER.join(dict.fromkeys(EITHER.join(objectives).split(EITHER)))


def _check_shared_runs(pair: Parts, episode: int) -> None:
    """A run that two parts hold must have ended alike, within its errors, or it is not clear which to report."""
    (first, ours), (second, theirs) = pair.items()
    both = _played(ours) & _played(theirs)
    place = {name: both[name].values for name in _RUN}

    def final(part: xr.Dataset, name: str) -> np.ndarray:
        return select(part, name).sel(episode=episode).load().sel(place).values

    for name in ("cumulative_regret", "monte_carlo_value"):
        if both.any() and name in ours and name in theirs:
            old, new = final(ours, name), final(theirs, name)
            errors = [
                final(part, REGRET_ERROR)
                for part in pair.values()
                if name == "cumulative_regret" and REGRET_ERROR in part
            ]
            slack = _CLOSE["atol"] + np.nan_to_num(errors, posinf=0).sum(0)
            for at in map(tuple, np.argwhere(both.values & ~np.isclose(old, new, _CLOSE["rtol"], slack, True))):
                agent, problem, risk, seed = (place[dim][i] for dim, i in zip(_RUN, at, strict=True))
                raise InputError(
                    f"the run of {str(agent)!r} on {str(problem)!r} under {risk} with seed {seed} has {name} "
                    f"{old[at]:.7g} in {first}, and {new[at]:.7g} in {second}, after {episode:,} episodes. Its code, "
                    f"its problem or the machine's rounding differs. {_ADVICE}"
                )


def _tuning(parts: Parts, indexes: Indexes) -> xr.Dataset:
    """The tuning runs of the parts that have them, if they fit together."""
    dims = {str(dim) for part in parts.values() for dim in part.dims if str(dim).startswith(TUNING)}
    own = {dim: _union(parts, dim) for dim in sorted(dims)}
    regret, error = f"{TUNING}cumulative_regret", TUNING + REGRET_ERROR
    if any(error in part for part in parts.values()):
        parts = {
            name: part.assign({error: 0 * part[regret]}) if regret in part and error not in part else part
            for name, part in parts.items()
        }
    try:
        if len(own.get(f"{TUNING}episode", [])) > 1:
            raise InputError("they are of different lengths.")
        return _outline(parts, {**indexes, **own}, [], tuning=True)
    except InputError as error:
        reason = str(error).removesuffix(_ADVICE).strip()
        warnings.warn(f"the tuning runs are left out: {reason}", RsjaxWarning, stacklevel=4)
        return xr.Dataset()
