"""Several sweeps as one set of results, once it is clear that they can be compared."""

import contextlib
import functools
import json
import os
import warnings
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
import xarray as xr
from xarray.core import indexing

from rsjax.analysis.results import (
    EITHER,
    PLAYED,
    REGRET,
    RUN,
    VALUE,
    check_whole,
    is_bracketed,
    played,
    resolutions,
    run_variables,
    select,
)
from rsjax.core import InputError, RsjaxWarning
from rsjax.sweep import open_results, results_file
from rsjax.sweep.arguments import bare
from rsjax.sweep.results_file import CHOSEN, REGRET_ERROR, RUN_DIMENSIONS, TUNING, configuration_of, is_tuned

Parts = dict[str, xr.Dataset]  # By the name that a message gives each.
Indexes = Mapping[str, pd.Index]  # The entries of each dimension in the union.

_LOADED_BYTES = 10**8
_RTOL, _ATOL = 1e-5, 1e-6  # The rounding of float32.
_ADVICE = "Report them apart, or give one of them another label."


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
                advice = "give results or folders, each as one argument"
                raise InputError(f"argument {number} is a {type(given).__name__}; {advice}.")
        if len(parts) == 1:
            opened.pop_all()
            return next(iter(parts.values()))
        joined = _join(parts)
        joined.set_close(opened.pop_all().close)
        return joined


def _join(parts: Parts) -> xr.Dataset:
    """Every run of every part, at the episodes that all of them recorded."""
    _check_facts(parts)
    indexes = {name: _union(parts, name) for name in RUN} | {"episode": _shared_episodes(parts)}
    parts = _with_shared_brackets(parts)
    if any(VALUE in part and results_file.GAP not in part for part in parts.values()):
        parts = {
            source: part.drop_vars(results_file.REFERENCE_NAMES, errors="ignore") for source, part in parts.items()
        }
    if any(map(is_tuned, parts.values())):  # A tuned agent is not the untuned one of that name.
        for source, part in parts.items():
            for name in filter(results_file.reserved_by_tuning, run_variables(part)):
                raise InputError(f"{source} has a diagnostic {name!r}, a name that tuning needs; drop or rename it.")
            parts[source] = part.assign(chosen=part.get(CHOSEN, xr.full_like(played(part).any("seed"), "", str)))
    runs = list(dict.fromkeys(name for part in parts.values() for name in run_variables(part)))
    joined, last = _outline(parts, indexes, runs, tuning=False), indexes["episode"][-1:]
    finals = {source: part.sel(episode=last) for source, part in parts.items()}
    for name in filter(runs.__contains__, (REGRET, VALUE)):  # A run that two parts hold must have ended alike.
        _united(name, finals, indexes | {"episode": last})
    for name in runs:
        joined[name] = xr.Variable(RUN_DIMENSIONS, indexing.LazilyIndexedArray(_Gathered(name, parts, indexes)))
    exist = (played(part).reindex({dim: indexes[dim] for dim in RUN}, fill_value=False) for part in parts.values())
    joined.coords[PLAYED] = RUN, functools.reduce(np.logical_or, (each.values for each in exist))
    joined = joined.merge(_tuning(parts, indexes), compat="override", join="exact").assign_attrs(_attributes(parts))
    if joined.attrs["instances"] and len(set(generators := list(map(bare, joined.problem.values)))) > 1:
        # Each variant names its generator, so that the instances of different ones are not pooled.
        pairs = zip(generators, np.broadcast_to(joined.coords.get("variant", ""), len(generators)), strict=True)
        variants = [own if bare(own) == name else f"{name}[{own}]".removesuffix("[]") for name, own in pairs]
        joined.coords["variant"] = "problem", variants
    return joined.load() if joined.nbytes <= _LOADED_BYTES else joined


class _Gathered(xr.backends.BackendArray):
    """One variable of all the parts, read from them on demand. It is NaN where none has the run."""

    def __init__(self, name: str, parts: Parts, indexes: Indexes) -> None:
        self.shape, self.dtype = tuple(len(indexes[dim]) for dim in RUN_DIMENSIONS), np.dtype(float)
        # A part without an error is exact: its error is 0 times its regret. Later sources replace earlier ones.
        sources = [(select(part, REGRET), 0) for part in parts.values() if name == REGRET_ERROR and name not in part]
        sources += [(select(part, name), 1) for part in parts.values() if name in part]
        self._sources = [
            (values.variable, factor, [values.indexes[dim].get_indexer(indexes[dim]) for dim in RUN_DIMENSIONS])
            for values, factor in sources
        ]

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[int | slice | np.ndarray, ...]) -> np.ndarray:
        wanted = [np.arange(size)[part] for size, part in zip(self.shape, key, strict=True)]
        found = np.full([np.size(entries) for entries in wanted], np.nan)
        for values, factor, positions in self._sources:  # A position is -1 where the part lacks that entry.
            held = [np.atleast_1d(own[entries]) for own, entries in zip(positions, wanted, strict=True)]
            if all((own >= 0).any() for own in held):
                target = np.ix_(*(own >= 0 for own in held))
                read = values[tuple(_as_slice(own[own >= 0]) for own in held)].values
                found[target] = np.where(np.isnan(read), found[target], factor * read)
        return found.reshape([len(entries) for entries in wanted if np.ndim(entries)])


def _as_slice(positions: np.ndarray) -> np.ndarray | slice:
    """A file reads a slice much faster than a list."""
    return slice(positions[0], positions[-1] + 1) if (np.diff(positions) == 1).all() else positions


def _union(parts: Parts, name: str) -> pd.Index:
    entries = pd.Index(np.concatenate([part[name].values for part in parts.values() if name in part.dims])).unique()
    return entries.sort_values() if name.endswith("seed") else entries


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


def _check_facts(parts: Parts) -> None:
    """Refuse parts that describe one problem or agent differently."""
    seen: dict[tuple[str, str], tuple[str, str]] = {}
    for source, part in parts.items():
        check_whole(part)
        for subject, context, fact in _facts(part):
            first, earlier = seen.setdefault((subject, context), (source, fact))
            if earlier != fact:
                raise InputError(f"{subject} {earlier} in {first}, and {fact} in {source}. {_ADVICE}")


def _facts(part: xr.Dataset) -> Iterator[tuple[str, str, str]]:
    """Subjects, each with the context within which it can be compared, and with what this part says of it."""
    steps = resolutions(part, part.problem.values)
    for label, error in zip(part.problem.values.tolist(), part.rounding_error.values, strict=True):
        if label in steps or not error > 0:  # Where the spacing is unknown, `_united` compares the errors.
            rewards = f"rewards rounded to multiples of {steps[label]:.7g}" if label in steps else "its true rewards"
            yield f"the problem {label!r} has", "", rewards
    for kind in ("problem", "agent"):
        yield from ((f"the {kind} {label!r} is", "", text) for label, text in _descriptions(part, kind).items())
    code = json.loads(part.attrs.get(results_file.AGENT_CODE, "{}"))
    for agent in filter(code.__contains__, _descriptions(part, "agent")):
        yield f"the code of the agent {agent!r} differs: its hash is", code[agent][0], code[agent][1]


def _descriptions(part: xr.Dataset, kind: str) -> dict[str, str]:
    """Those of the problems or agents that a part still holds. A tuned agent has those of its settings."""
    held = {*part[kind].values.tolist(), *(_settings(part).values() if kind == "agent" else ())}
    return {label: text for label, text in configuration_of(part).get(f"{kind}s", {}).items() if label in held}


def _settings(part: xr.Dataset) -> dict[tuple[str, str, str], str]:
    """For each agent, problem and measure of a tuned part, the name of the setting that played it."""
    described, (agents, problems, risks) = configuration_of(part), (part.indexes[name] for name in RUN[:3])
    return {
        (agent, problem, risk): setting
        for agent, rows in described.get(CHOSEN, {}).items()
        for problem, row in zip(described["problems"], rows, strict=True)
        for risk, setting in zip(described["risk"], row, strict=True)
        if agent in agents and problem in problems and risk in risks
    }


def _attributes(parts: Parts) -> dict[str, object]:
    """Those on which the parts agree, and one description of all their agents and problems."""
    first, *others = (part.attrs for part in parts.values())
    kept = {key: value for key, value in first.items() if all(np.array_equal(o.get(key, []), value) for o in others)}
    kept["instances"] = min(part.attrs.get("instances", 0) for part in parts.values())
    if not (described := [part for part in parts.values() if configuration_of(part)]):
        return kept
    whole = {"episodes": min(configuration_of(part)["episodes"] for part in described)}
    for kind in ("problem", "agent"):
        whole[f"{kind}s"] = dict(item for part in described for item in _descriptions(part, kind).items())
    whole |= {"risk": _union(parts, "risk").tolist(), "seeds": _union(parts, "seed").tolist()}
    if settings := dict(item for part in described for item in _settings(part).items()):
        whole[CHOSEN] = {
            agent: [[settings.get((agent, problem, r), agent) for r in whole["risk"]] for problem in whole["problems"]]
            for agent in dict.fromkeys(agent for agent, _, _ in settings)
        }
    return kept | {"configuration": json.dumps(whole)}


def _with_shared_brackets(parts: Parts) -> Parts:
    """The parts, with the bracket that spans theirs wherever their brackets on an optimum overlap.

    Each part's `regret_error` covers its own bracket. An open bracket is left as it is, and so must agree: with no
    bound on the error, regrets can be compared only if they are against the same value.
    """
    brackets = [part[["optimum_lower", "optimum_upper"]].reset_coords(drop=True) for part in parts.values()]
    ends = xr.concat(brackets, "part", join="outer")
    closed = ends.where(ends.optimum_lower.notnull() & ends.optimum_upper.notnull())
    least, most = closed.min("part"), closed.max("part")
    slack = _ATOL + _RTOL * abs(least.optimum_upper)
    overlap = (most.optimum_lower <= least.optimum_upper + slack) & is_bracketed(closed).any("part")
    span = xr.Dataset({"optimum_lower": least.optimum_lower, "optimum_upper": most.optimum_upper})
    ends = ends.where(~overlap | closed.isnull(), span)
    return {name: part.assign(ends.isel(part=i).reindex_like(part)) for i, (name, part) in enumerate(parts.items())}


def _outline(parts: Parts, indexes: Indexes, runs: list[str], *, tuning: bool) -> xr.Dataset:
    """The small variables and coordinates of the sweeps, or else of their tuning."""
    joined = xr.Dataset(coords={name: np.array(entries.tolist()) for name, entries in indexes.items()})
    for name in dict.fromkeys(str(name) for part in parts.values() for name in part.variables):
        if name.startswith(TUNING) == tuning and name not in (*indexes, *runs, PLAYED):
            is_coordinate = any(name in part.coords for part in parts.values())
            (joined.coords if is_coordinate else joined)[name] = _united(name, parts, indexes)
    return joined


def _united(name: str, parts: Parts, indexes: Indexes) -> xr.Variable:
    """One variable, on which the parts must agree, within its errors. Where none has it, it is NaN or empty text."""
    parts = {source: part for source, part in parts.items() if name in part.variables}
    dims = tuple(map(str, next(iter(parts.values()))[name].dims))
    text, shape = any(part[name].dtype.kind in "OUT" for part in parts.values()), [len(indexes[dim]) for dim in dims]
    united = np.full(shape, "" if text else np.nan, object if text else float)
    owner, errors = np.full(shape, "", object), np.full(shape, np.inf)  # The most exact source so far, and its error.
    for source, part in parts.items():
        if set(part[name].dims) != set(dims):
            raise InputError(f"{name} is over {dims} in {next(iter(parts))}, but not in {source}; drop or rename it.")
        target = np.ix_(*(indexes[dim].get_indexer(part.indexes[dim]) for dim in dims))
        old, new = united[target], part[name].transpose(*dims).values
        new = np.vectorize(_as_text, [object])(new) if text else new
        known, error = new != "" if text else ~np.isnan(new), np.zeros(new.shape)
        if name in (CHOSEN, REGRET, VALUE):  # Here a blank is an answer too, wherever there was a run.
            exists = played(part).any("seed") if name == CHOSEN else played(part).expand_dims("episode")
            known = exists.transpose(*dims).values
        if name == REGRET and REGRET_ERROR in part:
            error = np.nan_to_num(part[REGRET_ERROR].transpose(*dims).values, posinf=0)
        slack = _ATOL + error + np.nan_to_num(errors[target], posinf=0)
        differs = known & (owner[target] != "") & (old != new if text else ~np.isclose(old, new, _RTOL, slack, True))
        if name in ("optimised", results_file.RUN_DTYPE):  # Another problem or seed may have had another.
            new[differs] = [EITHER.join(dict.fromkeys(both.split(EITHER))) for both in (old + EITHER + new)[differs]]
        elif differs.any() and name not in results_file.REMARKS:
            at = tuple(np.argwhere(differs)[0])
            where = ", ".join(f"{dim} {part[dim].item(i)!r}" for dim, i in zip(dims, at, strict=True))
            ours, theirs = (repr(value[at]) if text else f"{value[at]:.7g}" for value in (old, new))
            cause = "The run's code, its problem or the machine's rounding differs. " * ("seed" in dims)
            raise InputError(
                f"for {where}, {name} is {ours} in {owner[target][at]}, and {theirs} in {source}. {cause}{_ADVICE}"
            )
        for array, value in [(united, new), (owner, source), (errors, error)]:
            array[target] = np.where(known & (error <= errors[target]), value, array[target])
    return xr.Variable(dims, united.astype(str) if text else united)


def _as_text(value: str | float) -> str:
    return str(value) if isinstance(value, str) else "" if np.isnan(value) else f"{value:.12g}"


def _tuning(parts: Parts, indexes: Indexes) -> xr.Dataset:
    """The tuning runs of the parts that have them, if they fit together."""
    dims = {str(dim) for part in parts.values() for dim in part.dims if str(dim).startswith(TUNING)}
    own, regret, error = {dim: _union(parts, dim) for dim in sorted(dims)}, TUNING + REGRET, TUNING + REGRET_ERROR
    if any(error in part for part in parts.values()):  # The others are exact.
        tuned = {source: part for source, part in parts.items() if regret in part}
        parts = {source: part.assign({error: part.get(error, 0 * part[regret])}) for source, part in tuned.items()}
    try:
        if len(own.get(f"{TUNING}episode", [])) > 1:
            raise InputError("they are of different lengths.")
        return _outline(parts, {**indexes, **own}, [], tuning=True)
    except InputError as conflict:
        reason = str(conflict).removesuffix(_ADVICE).strip()
        warnings.warn(f"the tuning runs are left out: {reason}", RsjaxWarning, stacklevel=4)
        return xr.Dataset()
