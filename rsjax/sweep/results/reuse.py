"""Whether the results that a folder already holds can stand for a request."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from rsjax.core import InputError, RsjaxWarning
from rsjax.core.captured import user_parts
from rsjax.io.archive import DamagedFileError
from rsjax.sweep.names import CHOSEN, OPTIMUM, OPTIMUM_SOURCE, RESULTS, RUN_DIMENSIONS, TUNING
from rsjax.sweep.plan.jobs import PreparedSweep
from rsjax.sweep.results.dataset import open_results
from rsjax.sweep.results.outline import outline, places_in
from rsjax.sweep.results.seal import is_sealed
from rsjax.sweep.store.checkpoint import ADDED_TALLIES, Checkpoint
from rsjax.sweep.store.folder import check_covers
from rsjax.sweep.store.manifest import UNDO_ADVICE


def is_finished(folder: Path, sweep: PreparedSweep) -> bool:
    """Whether the stored results are whole, and are those of the sweep. Results that it would cut short are refused."""
    request = sweep.request
    if not (folder / RESULTS).exists():
        return False
    try:
        with open_results(folder) as results:
            expected = outline(sweep)
            if not results.indexes.keys() >= set(RUN_DIMENSIONS):
                raise DamagedFileError(f"{folder / RESULTS} has lost a dimension.")
            same_cells = _cells(results) == _cells(expected)
            if same_cells and not is_sealed(folder / RESULTS):
                _check_records(folder, sweep, results, expected)
            _check_optima(folder, sweep, results, expected)
            seeds, episodes = results.seed.values.tolist(), int(results.episode[-1])
            same_rest = _reference(results) == _reference(expected) and _tuning(results).equals(_tuning(expected))
    except DamagedFileError:
        message = f"{folder / RESULTS} is damaged, or another program has changed it. It will be built again."
        warnings.warn(message, RsjaxWarning, stacklevel=2)
        return False
    check_covers(request, seeds, episodes, f"{folder} holds", UNDO_ADVICE)
    if not same_cells and not Checkpoint.all_in(folder):
        raise InputError(
            f"{folder} holds results of other agents, problems or risk measures, and no checkpoints from which to "
            "gather them again. Run what is new in another folder: summary, plot and export take several."
        )
    return same_cells and same_rest and (seeds, episodes) == (request.seeds, request.episodes)


def _cells(results: xr.Dataset) -> list[Any]:
    """The names of the results' agents, problems and risk measures, and where the folder keeps their runs."""
    chosen = results[CHOSEN].values.tolist() if f"{TUNING}agent" in results.dims else None
    return [*(results[name].values.tolist() for name in RUN_DIMENSIONS[:3]), places_in(results), chosen]


def _tuning(results: xr.Dataset) -> xr.Dataset:
    return results[[name for name, values in results.items() if f"{TUNING}agent" in values.dims]]


def _reference(results: xr.Dataset) -> list[str]:
    """No run depends on the reference, so results with another are gathered again from the checkpoints."""
    if OPTIMUM_SOURCE not in results.coords or OPTIMUM not in results.coords:
        return []
    pairs = zip(results[OPTIMUM_SOURCE].values.flat, results[OPTIMUM].values.flat, strict=True)
    return [f"{source} {value:.{4 if source == 'grid' else 17}g}" for source, value in pairs]


def with_added_tallies(results: xr.Dataset, sweep: PreparedSweep) -> xr.Dataset:
    """Stored results, with NaN for each of the sweep's sums that the version which wrote them did not keep."""
    for name in ADDED_TALLIES:
        if name not in results and any(name in job.resources.variables for job in sweep.jobs):
            results[name] = RUN_DIMENSIONS, np.broadcast_to(np.nan, results.cumulative_regret.shape)
    return results


def _check_records(folder: Path, sweep: PreparedSweep, results: xr.Dataset, expected: xr.Dataset) -> None:
    """Test results that have no checksum against the checkpoints that remain."""
    damaged = DamagedFileError(f"{folder / RESULTS} differs from its checkpoints.")
    if any(name not in results or results[name].dims != part.dims for name, part in expected.data_vars.items()):
        raise damaged
    if "cumulative_regret" not in results:
        raise damaged
    seeds, points = results.seed.to_index(), results.episode.to_index()
    if not (seeds.is_unique and points.is_unique and points.is_monotonic_increasing and points[0] > 0):
        raise damaged
    for checkpoint in Checkpoint.all_in(folder):
        try:
            header = checkpoint.header()
            found = [sweep.places.requested(run) for run in header.runs]
            played = [run if run and sweep.request.plays(*run[:3]) else (0, 0, 0, -1) for run in found]
            *cells, own_seeds = np.array([(sweep.request.reported_as[run[0]], *run[1:]) for run in played]).T
            rows = seeds.get_indexer(own_seeds)
            place = zip(RUN_DIMENSIONS, (*cells, rows), strict=False)
            runs = {name: xr.DataArray(index[rows >= 0], dims="run") for name, index in place}
            for episodes, records in checkpoint.records(header):
                columns = points.get_indexer(episodes)
                for name in records.keys() & results.keys():
                    stored = results[name].isel(runs).isel(episode=columns[columns >= 0])
                    if not np.array_equal(stored, records[name][rows >= 0][:, columns >= 0], equal_nan=True):
                        raise damaged
        except DamagedFileError as error:  # A damaged checkpoint says nothing about the results.
            if error is damaged:
                raise


def _check_optima(folder: Path, sweep: PreparedSweep, results: xr.Dataset, expected: xr.Dataset) -> None:
    """Compare the stored bounds on each optimum with today's. If they do not overlap, one of the two is wrong."""
    ends = ["optimum_lower", "optimum_upper"]
    if not set(ends) <= set(results):
        raise DamagedFileError(f"{folder / RESULTS} has lost its optima.")
    stored = results[ends].reindex(problem=expected.problem.values, risk=expected.risk.values)
    low, high, new_low, new_high = (part[name].values for part in (stored, expected) for name in ends)
    noise = 1e-6 * abs(np.fmax(new_low, new_high)) + 1e-9
    for problem, level in np.argwhere((low > new_high + noise) | (new_low > high + noise)):
        change = (
            f"the optimum of {expected.risk.values[level]} on {expected.problem.values[problem]} was "
            f"{np.fmin(low, high)[problem, level]:.7g} and is now {np.fmin(new_low, new_high)[problem, level]:.7g}"
        )
        if user_parts(sweep.request.risks[level]):
            raise InputError(f"{folder} holds a different sweep: {change}. {UNDO_ADVICE}")
        advice = "The stored regrets may be against a wrong optimum; run the sweep in another folder."
        warnings.warn(f"in {folder}, {change}. {advice}", RsjaxWarning, stacklevel=3)
