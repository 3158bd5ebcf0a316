"""Results as one long table."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from rsjax.analysis.samples import run_variables, select
from rsjax.io.tables.writing import write_csv
from rsjax.sweep.names import RUN_DIMENSIONS

_ROWS_AT_ONCE = 200_000


def export_csv(results: xr.Dataset, path: str | Path, *, overwrite: bool = False) -> None:
    """Write one row for each run and recorded episode, with a column for each variable. It streams from disk.

    Labels stay text when a spreadsheet opens the file.
    """
    variables = {name: select(results, name) for name in run_variables(results)}
    grid = select(results, "cumulative_regret")
    seeds_at_once = max(1, _ROWS_AT_ONCE // grid.sizes["episode"])

    def frames() -> Iterator[pd.DataFrame]:
        for *cell, first in itertools.product(*map(range, grid.shape[:3]), range(0, grid.sizes["seed"], seeds_at_once)):
            where = (*cell, slice(first, first + seeds_at_once))
            part = grid[where]
            seed, episode = np.meshgrid(part.seed, part.episode, indexing="ij")
            labels = {name: part[name].item() for name in RUN_DIMENSIONS[:3]}
            columns = {name: values[where].values.ravel() for name, values in variables.items()}
            yield pd.DataFrame({**labels, "seed": seed.ravel(), "episode": episode.ravel(), **columns})

    write_csv(path, frames(), overwrite=overwrite)
