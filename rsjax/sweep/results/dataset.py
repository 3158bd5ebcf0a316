"""The results file: written block by block from the checkpoints, and opened lazily."""

import contextlib
import errno
import itertools
import math
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np
import xarray as xr

from rsjax.core import InputError, format_bytes
from rsjax.errors import ClusterError
from rsjax.io.archive import DamagedFileError, check_version
from rsjax.io.files import replacing
from rsjax.sweep.names import GAP, OPTIMUM, OPTIMUM_SOURCE, REGRET_ERROR, RESULTS, ROUNDING_STEP, RUN_DIMENSIONS
from rsjax.sweep.plan.jobs import Block, PreparedSweep
from rsjax.sweep.results.outline import VERSION, configuration_of, outline
from rsjax.sweep.results.seal import check_seal, seal
from rsjax.sweep.store.checkpoint import Checkpoint

_LOADED_BYTES = 10**8


def open_results(path: str | Path) -> xr.Dataset:
    """The results in a sweep's folder, or in a results file, which is first tested against its checksum.

    Over 100 MB, values stay on disk until they are read.
    """
    file = Path(path) / RESULTS if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise InputError(f"{file} does not exist; give the folder of a finished sweep, or its {RESULTS}.")
    try:
        check_seal(file)
        with contextlib.ExitStack() as opened:
            results = opened.enter_context(xr.open_dataset(file, engine="h5netcdf"))
            if "format_version" not in results.attrs:
                raise DamagedFileError(f"{file} was not written by rsjax: it has no format_version.")
            check_version(file, results.attrs["format_version"], VERSION)
            _complete(results)
            if results.nbytes <= _LOADED_BYTES:
                return results.load()
            opened.pop_all()
            return results
    except InputError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError, TypeError, AttributeError) as error:
        raise DamagedFileError(f"{file} is damaged, or is not a results file: {error}") from None


def _complete(results: xr.Dataset) -> None:
    """Give results from before `regret_error` and `rounding_step` both. They were played on a lattice."""
    if {REGRET_ERROR, ROUNDING_STEP} & set(results.variables) or not {
        "rounding_error",
        "optimum_upper",
        "cumulative_regret",
    } <= set(results):
        return
    described = configuration_of(results).get("problems", {})
    steps = (
        re.search(r"Lattice\(.*? by ([^,]+),", described.get(name, "")) for name in results.problem.values.tolist()
    )
    rounded = results.rounding_error.where(results.rounding_error > 0) * 0
    results[ROUNDING_STEP] = rounded + [float(step[1]) if step else np.nan for step in steps]
    known = results.optimum_lower.notnull() | results.optimum_upper.notnull()
    error = (results.optimum_upper - results.optimum_lower).fillna(np.inf).where(known) * results.episode
    results[REGRET_ERROR] = error.broadcast_like(results.cumulative_regret).transpose(*results.cumulative_regret.dims)


def write_results(folder: Path, sweep: PreparedSweep, blocks: list[Block], attributes: Mapping[str, Any]) -> None:
    """Gather the finished blocks into the results file. Only one file of records is in memory at a time."""
    request = sweep.request
    names = dict.fromkeys(
        ["cumulative_regret", REGRET_ERROR, *(name for job in sweep.jobs for name in job.resources.variables)]
    )
    fixed = outline(sweep)
    optima = fixed[OPTIMUM].values if OPTIMUM_SOURCE in fixed.coords else None
    names |= {} if optima is None else {GAP: None}
    column = {seed: index for index, seed in enumerate(request.seeds)}
    points, sizes = request.points, np.array([len(request.seeds), len(request.points)])
    tiles = -(-sizes // [32, 1024])
    tile = (1, 1, 1, *(-(-sizes // tiles)).tolist())
    written = sum(len(job.cells) * (len(job.resources.variables) + 1 + (GAP in names)) for job in sweep.jobs)
    attributes = {**_players(folder, blocks, request.episodes), **attributes}
    with replacing(folder / RESULTS) as scratch:
        _check_room(scratch, written * int(tiles.prod()) * (8 * math.prod(tile) + 200) + 10**6)
        fixed.assign_attrs(attributes).to_netcdf(scratch, engine="h5netcdf")
        with h5netcdf.File(scratch, "a") as file:
            for name in names:
                # What is never written takes no room, and an error that is not written is 0.
                blank = None if name == REGRET_ERROR else np.nan
                file.create_variable(name, RUN_DIMENSIONS, np.float64, fillvalue=blank, chunks=tile)
        with h5py.File(scratch, "a") as file:  # h5netcdf takes a millisecond a write.
            stored = {name: file[name] for name in names}
            for block in blocks:
                checkpoint = Checkpoint.of(folder, block)
                cells = [(request.reported_as[run[0]], *run[1:3]) for run in block.runs]
                places = [(cells[row], column[run[3]] - row) for row, run in enumerate(block.runs)]
                for episodes, records in checkpoint.records(checkpoint.header()):
                    wanted = points[np.searchsorted(points, episodes)] == episodes
                    if not wanted.any():
                        continue
                    first, row = np.searchsorted(points, episodes[wanted][0]), 0
                    for (cell, offset), neighbours in itertools.groupby(places):
                        end = row + len(list(neighbours))
                        target = (*cell, slice(offset + row, offset + end), slice(first, first + wanted.sum()))
                        for name, values in records.items():
                            stored[name][target] = values[row:end, wanted]
                        if common := sweep.common_error[cell[1:]]:
                            own = records[REGRET_ERROR][row:end, wanted] if REGRET_ERROR in records else 0
                            stored[REGRET_ERROR][target] = own + common * episodes[wanted]
                        if optima is not None and "monte_carlo_value" in records:
                            stored[GAP][target] = optima[cell[1:]] - records["monte_carlo_value"][row:end, wanted]
                        row = end
        seal(scratch)


def _players(folder: Path, blocks: list[Block], episodes: int) -> dict[str, str]:
    """The back ends and the devices that played the blocks, all of which must be finished."""
    backends, devices = set[str](), set[str]()
    for checkpoint in (Checkpoint.of(folder, block) for block in blocks):
        if not checkpoint.exists or (header := checkpoint.header()).episode < episodes:
            raise ClusterError(f"the executor has ended, but the block in {checkpoint.folder} is not finished.")
        backends.update(header.backends)
        devices.update(header.devices)
    return {"backend": ", ".join(sorted(backends)), "device": ", ".join(sorted(devices))}


def _check_room(path: Path, size: int) -> None:
    """Raise OSError unless `size` bytes can be written. HDF5 crashes the process if the disk fills under it."""
    if shutil.disk_usage(path.parent).free < size:
        raise OSError(errno.ENOSPC, f"{RESULTS} needs {format_bytes(size)} of free disk", str(path.parent))
    if hasattr(os, "posix_fallocate"):  # This meets quotas too.
        with path.open("wb") as file:
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    raise
