"""Results as one long table."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from rsjax.analysis.accuracy import resolutions, rounding
from rsjax.analysis.objectives import mismatch, texts
from rsjax.analysis.samples import NONE_PLAYED, played, run_variables, select, warn_of_missing
from rsjax.core import InputError
from rsjax.io.tables.writing import write_csv
from rsjax.sweep.names import REFERENCE_NAMES, REGRET_ERROR, ROUNDING_STEP, RUN_DIMENSIONS, TUNING
from rsjax.sweep.results.tuning_record import is_tuned

_ROWS_AT_ONCE = 200_000


def export_csv(results: xr.Dataset, path: str | Path, *, overwrite: bool = False) -> None:
    """Write one row for each run and recorded episode, with a column for each variable. It streams from disk.

    Further columns hold what the agent `optimised`, a `note` if that is not the row's risk measure, the settings
    `chosen` by tuning, and the coordinates of the agent and the problem. Labels stay text when a spreadsheet opens the
    file. Runs that combined results lack are left out with a warning.

    `regret_error` follows the regret unless it is 0 throughout, and is empty where there is no bound. If some problem
    was rounded there is a column `rounding_step`, and the `note` of that problem's rows says so.
    """
    grid = select(results, "cumulative_regret")
    variables = {name: select(results, name).variable for name in run_variables(results)}
    seeds_at_once, exists = max(1, _ROWS_AT_ONCE // grid.sizes["episode"]), played(grid)
    exists = np.broadcast_to(True, grid.shape[:-1]) if exists is None else exists
    if not exists.any():
        raise InputError(NONE_PLAYED)
    counts = {
        str(name): (runs.size - runs.sum(), runs.size) for name, runs in zip(grid.agent.values, exists, strict=True)
    }
    warn_of_missing(grid, "runs", counts)

    seeds = [slice(first, first + seeds_at_once) for first in range(0, grid.sizes["seed"], seeds_at_once)]
    blocks: list[Any] = list(itertools.product(*map(range, grid.shape[:3]), seeds))
    if (errors := variables.pop(REGRET_ERROR, None)) is not None and any(
        (errors[at].values > 0).any() for at in blocks
    ):
        variables = {"cumulative_regret": grid.variable, REGRET_ERROR: errors, **variables}
    steps = resolutions(results, grid.problem.values)

    def frames() -> Iterator[pd.DataFrame]:
        for where in blocks:
            if not (kept := exists[where]).any():
                continue
            part = grid[where]
            seed, episode = np.meshgrid(part.seed.values[kept], part.episode, indexing="ij")
            labels = {name: part[name].item() for name in RUN_DIMENSIONS[:3]}
            columns = {name: values[where].values[kept].ravel() for name, values in variables.items()}
            if REGRET_ERROR in columns:
                columns[REGRET_ERROR] = np.where(np.isinf(columns[REGRET_ERROR]), np.nan, columns[REGRET_ERROR])
            if steps:
                columns[ROUNDING_STEP] = np.full(seed.size, steps.get(labels["problem"], np.nan))
            row = {**labels, "seed": seed.ravel(), "episode": episode.ravel(), **columns}
            # A user's diagnostic may have the name of a further column, and keeps it.
            for name, value in _further(results, part, labels):
                row[name + "_" * (name in row)] = value
            yield pd.DataFrame(row)

    write_csv(path, frames(), overwrite=overwrite)


def _further(results: xr.Dataset, cell: xr.DataArray, labels: dict[str, str]) -> Iterator[tuple[str, Any]]:
    place = {name: [label] for name, label in labels.items()}
    yield "optimised", "".join(texts(results, "optimised", **place)) or "unknown"
    notes = mismatch(results, labels["agent"], labels["risk"]), rounding(results, place["problem"])
    yield "note", "; ".join(filter(None, notes))
    if is_tuned(results):
        yield "chosen", "".join(texts(results, "chosen", **place))
    for name, value in cell.coords.items():
        if not value.ndim and name not in (*RUN_DIMENSIONS, *REFERENCE_NAMES) and not str(name).startswith(TUNING):
            yield str(name), value.item()
