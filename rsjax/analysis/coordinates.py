"""Final values along a swept coordinate, such as the horizon or a bonus."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr

from rsjax.analysis.accuracy import mean_errors
from rsjax.analysis.objectives import mismatch
from rsjax.analysis.samples import POOLED, ends, pooled_names, sample_unit, samples, select
from rsjax.core import InputError, unknown


class Series(NamedTuple):
    """The cells that differ only in one coordinate."""

    labels: dict[str, str]  # The problem, risk and agent, without that coordinate's setting.
    x: np.ndarray  # Its values, in increasing order.
    samples: list[np.ndarray]  # For each of them, the samples of the final value.
    note: str  # The agent's `mismatch`.
    errors: np.ndarray  # For each value, the most by which the mean can be off.
    problems: list[str]  # All that the samples are from.


def numeric_coordinates(results: xr.Dataset) -> dict[str, str]:
    """The dimension, `problem` or `agent`, of each coordinate that holds numbers."""
    return {
        str(name): str(values.dims[0])
        for name, values in results.coords.items()
        if values.dims in (("problem",), ("agent",)) and values.dtype.kind in "iuf"
    }


def series(
    results: xr.Dataset, coordinate: str, *, variable: str | None = None, over: str | None = None
) -> Iterator[Series]:
    """The final values along `coordinate`, for each problem, risk and agent. Those that lack it are left out."""
    values, unit, choices = ends(select(results, variable)), sample_unit(results, over), numeric_coordinates(results)
    if coordinate not in choices:
        error = unknown("numeric coordinate", coordinate, choices)
        raise error if choices else InputError(f"{error} Sweep the horizon, or a number of the problem or an agent.")
    dimension = choices[coordinate]
    values = values.isel({dimension: np.isfinite(values[coordinate].values)})
    x, groups = values[coordinate].values.astype(float), _groups(values, coordinate, dimension, unit)
    points: dict[tuple[str, ...], dict[float, tuple[np.ndarray, str, float, list[str]]]] = {}
    for group, at in dict.fromkeys(zip(groups, x.tolist(), strict=True)):
        part = values.isel({dimension: (groups == group) & (x == at)})
        errors, members = mean_errors(results, part, unit), pooled_names(part, unit)
        for labels, rows in samples(part, unit):
            if at in (found := points.setdefault(tuple({**labels, dimension: str(group)}.values()), {})):
                raise InputError(
                    f"several {dimension}s of {str(group)!r} have {coordinate} = {at:g}; select one of each"
                    + ', or pass over="problem".' * (dimension == "problem")
                )
            if len(rows):
                bound, names = errors[tuple(labels.values())][-1], members[labels["problem"]]
                found[at] = rows[:, -1], mismatch(results, labels["agent"], labels["risk"]), bound, names
    orders = [list(dict.fromkeys(names)) for names in zip(*points, strict=True)]
    for key in sorted(filter(points.get, points), key=lambda key: list(map(list.index, orders, key))):
        finals, notes, bounds, problems = zip(*(points[key][at] for at in sorted(points[key])), strict=True)
        note = notes[0] if len(set(notes)) == 1 else f"its objective varies with {coordinate}"
        labels = dict(zip(("problem", "risk", "agent"), key, strict=True))
        along = np.array(sorted(points[key]))
        yield Series(labels, along, list(finals), note, np.array(bounds), np.concatenate(problems).tolist())


def _groups(values: xr.DataArray, coordinate: str, dimension: str, unit: str) -> np.ndarray:
    """The name of each entry without this coordinate's setting."""
    pooled = dimension == unit
    names = values.coords.get("variant" if pooled else dimension, xr.full_like(values[dimension], "")).values.tolist()
    setting = re.compile(rf"(?:^|(?<=[\[,])){re.escape(coordinate.removeprefix(f'{dimension}_'))}=[^,\]]*,?")
    if not any(map(setting.search, names)):  # The user has assigned the coordinate.
        return values.label.values if dimension == "agent" and "label" in values.coords else np.full(len(names), POOLED)
    bare = (setting.sub("", name).replace(",]", "]").removesuffix("[]").rstrip(",") for name in names)
    return np.array([name or POOLED for name in bare])
