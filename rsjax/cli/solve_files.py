"""The folder that `rsjax solve --out` writes."""

import json
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from rsjax import io
from rsjax.cli.answers import Answer, as_json, frontier_rows
from rsjax.core import InputError, RsjaxWarning, TooLargeError
from rsjax.core.numerics import digest
from rsjax.io.policy.export import tidy
from rsjax.io.tables.writing import write_csv
from rsjax.plot import solution as pictures
from rsjax.risk import RiskMeasure

_NO_GLYPH = r"Glyph \d+ .* missing from font"
_SHARED = ("summary.csv", "summary.json", "comparison.png")
_EACH = (
    "policy.npz",
    "policy.csv",
    "policy.png",
    "distribution.csv",
    "distribution.png",
    "frontier.csv",
    "frontier.png",
)


def reserve(out: Path, measures: Sequence[RiskMeasure], *, overwrite: bool) -> None:
    """Make sure, before any work is done, that the files can be written and that none would be lost."""
    taken = [name for name in _names(measures) if os.path.lexists(out / name)]
    if taken and not overwrite:
        raise InputError(f"{out / taken[0]} exists; choose another --out, or add --overwrite to replace it.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise InputError(f"--out is {out}, which cannot be written as a folder: {error.strerror}.") from None


def write(out: Path, found: Sequence[Answer]) -> list[str]:
    """Write every file, and return their names. Earlier files are replaced only once all the new ones are made."""
    try:
        with tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as scratch:
            folder = Path(scratch)
            _write_summary(folder, found)
            for item in {item.solution.risk.spec: item for item in found}.values():
                _write_one(folder, item)
            names = _names([item.solution.risk for item in found])
            written = [name for name in names if (folder / name).exists()]
            for name in names:
                if name in written:
                    (folder / name).replace(out / name)
                else:  # One left by an earlier run would pass for part of this one.
                    (out / name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"the results cannot be written to {out}: {error.strerror}.") from None
    return written


def _names(measures: Sequence[RiskMeasure]) -> list[str]:
    return [*_SHARED, *dict.fromkeys(f"{_stem(measure)}.{name}" for measure in measures for name in _EACH)]


def _stem(measure: RiskMeasure) -> str:
    """The measure's SPEC as a file name that every system allows."""
    stem = re.sub(r"[^\w.-]", "_", measure.spec)
    return stem if len(stem) <= 80 else f"{stem[:70]}_{digest(stem.encode())[:8]}"


def _write_summary(folder: Path, found: Sequence[Answer]) -> None:
    data = [as_json(item) for item in found]
    (folder / "summary.json").write_text(json.dumps(data, indent=2) + "\n")
    rows = [
        {key: entry[key] for key in ("risk", "sense", "value", "lower", "upper", "mean")}
        | {f"scored_{key}": value for key, value in entry.get("scored", {}).items()}
        for entry in data
    ]
    write_csv(folder / "summary.csv", pd.DataFrame(rows))
    laws = {f"best for {item.spec}": item.solution.distribution for item in found}
    if found[0].rival is not None:
        laws["the scored policy"] = found[0].rival.distribution
    if len(laws) > 1:
        _picture(folder / "comparison.png", partial(pictures.distribution, laws))


def _write_one(folder: Path, item: Answer) -> None:
    solution, mdp, law = item.solution, item.solution.mdp, item.solution.distribution

    def path(name: str) -> Path:
        return folder / f"{_stem(solution.risk)}.{name}"

    io.save_policy(path("policy.npz"), solution.policy, mdp)
    try:
        table = io.policy_table(mdp, solution.policy)
    except TooLargeError as error:
        warnings.warn(f"no table or picture was made for {item.spec}: {error}", RsjaxWarning, stacklevel=1)
    else:
        write_csv(path("policy.csv"), table)
        _picture(path("policy.png"), partial(pictures.draw_policy_table, mdp, table))
    total = "return" if solution.sense == "reward" else "total_cost"
    seen = law.probs > 0
    columns = {total: tidy(law.atoms[seen]), "probability": law.probs[seen], "cumulative": law.cdf()[seen]}
    write_csv(path("distribution.csv"), pd.DataFrame(columns))
    _picture(path("distribution.png"), partial(pictures.distribution, solution))
    if item.frontier is not None:
        write_csv(path("frontier.csv"), pd.DataFrame(frontier_rows(item.frontier)))
        _picture(path("frontier.png"), partial(pictures.frontier, item.frontier))


def _picture(path: Path, draw: Callable[..., Any]) -> None:
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    draw(ax=figure.subplots())
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _NO_GLYPH)
        figure.savefig(path, dpi=130)
    for warning in caught:  # Matplotlib warns once for every character.
        missing = re.match(_NO_GLYPH, str(warning.message))
        message = "the pictures' font lacks some characters of your ids; set font.family in matplotlibrc."
        warnings.warn(RsjaxWarning(message) if missing else warning.message, stacklevel=1)
