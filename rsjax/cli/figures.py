"""`rsjax plot`, and the pictures that `rsjax run` leaves in its folder."""

from pathlib import Path
from typing import Any

import click

import rsjax
from rsjax.cli.reports import over_option, overwrite_option, results_argument, variable_option
from rsjax.errors import unknown

_FORMATS = (".png", ".pdf", ".svg")


@click.command()
@results_argument
@click.option(
    "--out",
    required=True,
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .png, .pdf or .svg file.",
)
@click.option("--agent", multiple=True, metavar="NAME", help="Draw only these agents.")
@click.option("--risk", multiple=True, metavar="SPEC", help="Draw only these risk measures.")
@click.option("--bound", is_flag=True, help="Draw the confidence-set agents' regret under the bounds from their runs.")
@click.option(
    "--theorems",
    metavar="CONFIG",
    type=click.Path(dir_okay=False, path_type=Path),
    help="As --bound, with the theorems' bounds for the sweep in this TOML file.",
)
@variable_option
@over_option
@overwrite_option
def plot(
    results: Path,
    out: Path,
    overwrite: bool,
    variable: str | None,
    over: str | None,
    bound: bool,
    theorems: Path | None,
    **chosen: tuple[str, ...],
) -> None:
    """Plot stored RESULTS again."""
    if (bound or theorems) and (variable or over):
        raise click.UsageError("--bound and --theorems draw the regret over seeds; leave out --variable and --over.")

    from rsjax.analysis.samples import select

    with rsjax.open_results(results) as stored:
        for dimension, names in chosen.items():
            choices = select(stored, variable)[dimension].values
            for name in set(names) - set(choices):
                raise unknown(dimension, name, choices)
        selection = stored.sel({dimension: list(dict.fromkeys(names)) for dimension, names in chosen.items() if names})
        if bound or theorems:
            save_plot(selection, out, overwrite=overwrite, draw=rsjax.plot.bound, **_sweep_of(theorems))
        else:
            save_plot(selection, out, overwrite=overwrite, variable=variable, over=over)
    click.echo(f"Wrote {out}")


def leave_pictures(results: Any, folder: Path) -> list[Path]:
    """The pictures in a sweep's folder. Those that are missing, or older than its results, are drawn first."""
    from rsjax.sweep.names import RESULTS

    picture = folder / "regret.png"
    if not picture.exists() or picture.stat().st_mtime_ns < (folder / RESULTS).stat().st_mtime_ns:
        save_plot(first_panels(results), picture, overwrite=True)
    return [picture]


def first_panels(results: Any) -> Any:
    """As many of the risk measures as one picture holds."""
    from rsjax.plot.style import MOST_PANELS

    if results.sizes["risk"] > MOST_PANELS:
        click.echo(f"note: the plot shows the first {MOST_PANELS} risk measures; see rsjax plot --risk for others.")
    return results.isel(risk=slice(MOST_PANELS))


def save_plot(results: Any, path: Path, *, overwrite: bool, draw: Any = None, **options: Any) -> None:
    """Draw the learning curves, or what `draw` draws, in the format that the file's name asks for."""
    import matplotlib.pyplot as plt

    from rsjax.io.files import replacing, writing

    if path.suffix.lower() not in _FORMATS:
        raise unknown("picture format", path.suffix, _FORMATS)
    with writing(path, overwrite) as target, replacing(target) as scratch:
        figure = (draw or rsjax.plot.regret)(results, **options)[0].figure
        plt.close(figure)  # It can still be saved.
        figure.savefig(scratch, dpi=130)


def _sweep_of(path: Path | None) -> dict[str, Any]:
    """The problems and the agents of a configuration file, as arguments of `rsjax.plot.bound`."""
    from rsjax.cli.config import request_of
    from rsjax.cli.schema import read_config

    if path is None:
        return {}
    config = read_config(path)
    request = request_of(config, path.parent, config.memory)
    return {"problem": request.problems, "agents": {entry.name: entry.agent for entry in request.entries}}
