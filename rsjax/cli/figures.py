"""`rsjax plot`, and the pictures that `rsjax run` leaves in its folder."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import rsjax
from rsjax.cli.reports import opened, over_option, overwrite_option, results_options, variable_option

if TYPE_CHECKING:
    from xarray import Dataset

_SCREEN_DPI, _PRINT_DPI = 130, 300


@click.command()
@click.option(
    "--out",
    required=True,
    metavar="FILE",
    type=Path,
    help="A .png, .pdf or .svg file. With --all, a folder for PDFs, or a file whose name each picture extends.",
)
@click.option("--sensitivity", is_flag=True, help="Draw the final regret against each swept setting of the agents.")
@click.option("--scaling", metavar="COORDINATE", help="Draw the final regret against this, with its fitted exponent.")
@click.option("--all", "every", is_flag=True, help="Draw the regret, and the sensitivity and scaling where they apply.")
@click.option("--bound", is_flag=True, help="Draw the confidence-set agents' regret under the bounds from their runs.")
@click.option(
    "--theorems",
    metavar="CONFIG",
    type=click.Path(dir_okay=False, path_type=Path),
    help="As --bound, with the theorems' bounds for the sweep in this TOML file.",
)
@results_options
@variable_option
@over_option
@click.option("--log", type=click.Choice(["x", "y", "xy", "none"]), help="The logarithmic axes.")
@click.option("--width", type=float, metavar="INCHES", help="The figure's width. It also sets the type at 8 points.")
@click.option("--height", type=float, metavar="INCHES", help="The height of each panel.")
@click.option("--fontsize", type=float, metavar="POINTS", help="The size of titles and labels.")
@click.option(
    "--label",
    "labels",
    nargs=2,
    multiple=True,
    metavar="NAME TEXT",
    help="Write TEXT for an agent, risk measure, problem, setting or variable. Repeat it for more.",
)
@click.option("--xlabel", metavar="TEXT", help="The label of the horizontal axes.")
@click.option("--ylabel", metavar="TEXT", help="The label of the vertical axes.")
@click.option("--title", multiple=True, metavar="TEXT", help="The figure's heading. Repeated, each panel's title.")
@click.option("--legend-title", metavar="TEXT", help="The legend's title, in place of the words on the intervals.")
@click.option("--math", is_flag=True, help="Set $...$ in these texts as mathematics.")
@click.option("--color", "styles", nargs=2, multiple=True, metavar="NAME COLOR", help="An agent's colour. Repeatable.")
@overwrite_option
def plot(results: Sequence[Path], out: Path, overwrite: bool, theorems: Path | None, **look: Any) -> None:
    """Plot the RESULTS in one folder or in several. By default it draws the regret against the episode."""
    sensitivity, scaling, every = look.pop("sensitivity"), look.pop("scaling"), look.pop("every")
    bound = look.pop("bound") or theorems is not None
    if sensitivity + (scaling is not None) + every + bound > 1:
        raise click.UsageError("give only one of --sensitivity, --scaling, --bound and --all.")
    if bound and any([look.pop("variable"), look.pop("over")]):
        raise click.UsageError("--bound and --theorems draw the regret over seeds; leave out --variable and --over.")
    if every and (look["xlabel"] is not None or len(look["title"]) > 1):
        raise click.UsageError("the pictures of --all differ in their panels and axes; rename those with --label.")

    from rsjax.analysis.results import subset
    from rsjax.io.files import writing
    from rsjax.plot.layout import check_format
    from rsjax.plot.look import agents_of_study, remembering

    look |= {"labels": dict(look["labels"]), "styles": {name: {"color": value} for name, value in look["styles"]}}
    with (
        opened(results, risk=look.pop("risk"), problem=look.pop("problem")) as stored,
        opened(results[:1]) if len(results) > 1 else contextlib.nullcontext(stored) as first,
    ):
        shown = subset(remembering(stored, agents_of_study(first)), look.pop("agent"))
        if every:
            pictures = {_named(out, name): draw for name, draw in _pictures_of(shown).items()}
        elif bound:
            pictures = {out: partial(rsjax.plot.bound, **_sweep_of(theorems))}
        elif scaling is not None:
            pictures = {out: partial(rsjax.plot.scaling, coordinate=scaling)}
        else:
            pictures = {out: rsjax.plot.sensitivity if sensitivity else rsjax.plot.regret}
        for path in pictures:  # Every file is checked before any is drawn.
            if not os.path.isdir(path):  # noqa: PTH112  `Path.is_dir` raises for a name that is too long.
                check_format(path.suffix)
            with writing(path, overwrite):
                pass
        for path, draw in pictures.items():
            _save(draw(shown, **look), path, _PRINT_DPI if look["width"] else _SCREEN_DPI)
            click.echo(f"Wrote {path}")


def leave_pictures(results: "Dataset", folder: Path) -> list[Path]:
    """The pictures in a sweep's folder. Those that are missing, or older than its results, are drawn first."""
    from rsjax.sweep.results_file import RESULTS

    pictures = {folder / f"{name}.png": draw for name, draw in _pictures_of(results).items()}
    for path, draw in pictures.items():
        if not path.exists() or path.stat().st_mtime_ns < (folder / RESULTS).stat().st_mtime_ns:
            _save(draw(results, crop=True), path, _SCREEN_DPI)
    return list(pictures)


def _pictures_of(results: "Dataset") -> dict[str, Callable[..., Any]]:
    """The pictures that apply to these results, by their names."""
    from rsjax.analysis.results import numeric_coordinates
    from rsjax.plot.swept import grids_of, trials_of

    pictures: dict[str, Callable[..., Any]] = {"regret": rsjax.plot.regret}
    if grids_of(trials_of(results)):
        pictures["sensitivity"] = rsjax.plot.sensitivity
    for name, dimension in numeric_coordinates(results).items():
        if dimension == "problem" and len({value for value in results[name].values if value > 0}) > 1:
            pictures["scaling-" + re.sub(r"\W", "_", name)] = partial(rsjax.plot.scaling, coordinate=name)
    return pictures


def _named(out: Path, name: str) -> Path:
    """Where --all puts one picture: in the folder `out`, or beside it if it ends as a picture's file does."""
    return out / f"{name}.pdf" if out.is_dir() or not out.suffix else out.with_stem(f"{out.stem}-{name}")


def _save(axes: Any, path: Path, dpi: int) -> None:
    import matplotlib.pyplot as plt

    plt.close(axes[0].figure)  # It can still be saved.
    rsjax.plot.save(axes, path, dpi=dpi, overwrite=True)


def _sweep_of(path: Path | None) -> dict[str, Any]:
    """The problems and the agents of a configuration file, as arguments of `rsjax.plot.bound`."""
    from rsjax.cli.config import read_config, sweep_of

    if path is None:
        return {}
    request = sweep_of(read_config(path)[0].model_copy(update={"executor": None, "tune": None}), path, out=Path())[0]
    return {"problem": request.problems, "agents": {entry.name: entry.agent for entry in request.entries}}
