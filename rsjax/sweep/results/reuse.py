"""Whether the results that a folder already holds can stand for a request."""

import warnings
from pathlib import Path

import numpy as np
import xarray as xr

from rsjax.core import InputError, RsjaxWarning
from rsjax.core.captured import user_parts
from rsjax.io.archive import DamagedFileError
from rsjax.sweep.names import OPTIMUM, OPTIMUM_SOURCE, RESULTS, RUN_DIMENSIONS
from rsjax.sweep.plan.jobs import PreparedSweep
from rsjax.sweep.results.dataset import open_results, outline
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
            if not is_sealed(folder / RESULTS):
                _check_records(folder, results, expected)
            _check_optima(folder, sweep, results, expected)
            seeds, episodes = results.seed.values.tolist(), int(results.episode[-1])
            same_reference = _reference(results) == _reference(expected)
    except DamagedFileError:
        message = f"{folder / RESULTS} is damaged, or another program has changed it. It will be built again."
        warnings.warn(message, RsjaxWarning, stacklevel=2)
        return False
    check_covers(request, seeds, episodes, f"{folder} holds", UNDO_ADVICE)
    return same_reference and (seeds, episodes) == (request.seeds, request.episodes)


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


def _check_records(folder: Path, results: xr.Dataset, expected: xr.Dataset) -> None:
    """Test results that have no checksum against the checkpoints that remain."""
    damaged = DamagedFileError(f"{folder / RESULTS} differs from its checkpoints.")
    if any(name not in results or results[name].dims != part.dims for name, part in expected.data_vars.items()):
        raise damaged
    if "cumulative_regret" not in results or not results.indexes.keys() >= set(RUN_DIMENSIONS):
        raise damaged
    seeds, points = results.seed.to_index(), results.episode.to_index()
    labelled = all(np.array_equal(results[name], expected[name]) for name in RUN_DIMENSIONS[:3])
    if not (labelled and seeds.is_unique and points.is_unique and points.is_monotonic_increasing and points[0] > 0):
        raise damaged
    for checkpoint in Checkpoint.all_in(folder):
        try:
            header = checkpoint.header()
            *cells, own_seeds = np.array(header.runs).T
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
    low, high, new_low, new_high = (
        part[name].values for part in (results, expected) for name in ("optimum_lower", "optimum_upper")
    )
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
