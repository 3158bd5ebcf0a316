"""The commands that read stored results: `rsjax summary`, `rsjax export` and `rsjax plot`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import rsjax

if TYPE_CHECKING:
    from xarray import Dataset

_variable_option = click.option("--variable", metavar="NAME", help="A diagnostic to use in place of the regret.")
_over_option = click.option(
    "--over",
    type=click.Choice(["seed", "problem"]),
    help="What intervals are over. [default: instances if there are several, else seeds]",
)
_overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")


def _results_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the argument RESULTS, and --agent, --risk and --problem, whose values `_opened` takes."""
    for flag, metavar, text in [
        ("--problem", "NAME", "Only this problem, or this variant, such as horizon=10."),
        ("--risk", "SPEC", "Only this risk measure."),
        ("--agent", "NAME", "Only this agent. A bare label stands for all its settings."),
    ]:
        command = click.option(flag, multiple=True, metavar=metavar, help=f"{text} Repeat it for more.")(command)
    return click.argument("results", nargs=-1, required=True, type=Path)(command)


@contextlib.contextmanager
def _opened(folders: Sequence[Path], **filters: Sequence[str]) -> Iterator["Dataset"]:
    """The results of one folder or of several, cut down to the given `agent`, `risk` and `problem`."""
    from rsjax.analysis.combining import combine
    from rsjax.analysis.results import subset

    with combine(*folders) as results:
        yield subset(results, **filters)


@click.command()
@click.option("--compare", nargs=2, metavar="FIRST SECOND", help="The paired difference of two agents.")
@click.option("--exponent", is_flag=True, help="The fitted exponent of regret in the number of episodes.")
@click.option("--quarters", is_flag=True, help="The regret of the first quarter of the episodes, and of the last.")
@click.option("--scaling", metavar="COORDINATE", help="The fitted exponent of the final value in a swept number.")
@click.option("--latex", is_flag=True, help="Print only a LaTeX table of agents by risks, with the best marked.")
@click.option("--markdown", is_flag=True, help="Print that table in Markdown.")
@click.option(
    "--better",
    type=click.Choice(["lower", "higher"]),
    help="Which end of a --variable that table marks as the best. [default: lower regret, higher value]",
)
@_results_options
@_variable_option
@_over_option
def summary(results: Sequence[Path], latex: bool, markdown: bool, better: str | None, **options: Any) -> None:
    """Summarise the RESULTS in one folder or in several, with 95% bootstrap intervals."""
    asked = {name: options.pop(name) for name in ("compare", "exponent", "quarters", "scaling")}
    statistic = {name: options.pop(name) for name in ("variable", "over")}
    if latex + markdown + any(asked.values()) > 1:
        raise click.UsageError("--latex and --markdown each print one table alone; leave out the other reports.")
    if better and not (latex or markdown):
        raise click.UsageError("--better marks a table; add --latex or --markdown.")

    from rsjax.analysis.reports import describe

    with _opened(results, **options) as stored:
        if latex or markdown:
            table = rsjax.analysis.table(stored, **statistic, better=better)
            click.echo(table.to_latex() if latex else table.to_markdown())
        else:
            click.echo(describe(stored, **statistic, **asked))


@click.command()
@click.option("--out", required=True, metavar="FILE", type=Path, help="The CSV file.")
@_results_options
@_overwrite_option
def export(results: tuple[Path, ...], out: Path, overwrite: bool, **filters: tuple[str, ...]) -> None:
    """Write the RESULTS in one folder or in several as CSV, one row for each run and recorded episode."""
    with _opened(results, **filters) as stored:
        rsjax.analysis.export_csv(stored, out, overwrite=overwrite)
    click.echo(f"Wrote {out}")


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
@_results_options
@_variable_option
@_over_option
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
@_overwrite_option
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
    from rsjax.plot.layout import saving, write
    from rsjax.plot.look import agents_of_study, remembering
    from rsjax.plot.swept import pictures_of

    look |= {"labels": dict(look["labels"]), "styles": {name: {"color": value} for name, value in look["styles"]}}
    with (
        _opened(results, risk=look.pop("risk"), problem=look.pop("problem")) as stored,
        _opened(results[:1]) if len(results) > 1 else contextlib.nullcontext(stored) as first,
    ):
        shown = subset(remembering(stored, agents_of_study(first)), look.pop("agent"))
        if every:
            pictures = {_named(out, name): draw for name, draw in pictures_of(shown).items()}
        elif bound:
            pictures = {out: partial(rsjax.plot.bound, **_sweep_of(theorems))}
        elif scaling is not None:
            pictures = {out: partial(rsjax.plot.scaling, coordinate=scaling)}
        else:
            pictures = {out: rsjax.plot.sensitivity if sensitivity else rsjax.plot.regret}
        for path in pictures:  # Every file is checked before any is drawn.
            with saving(path, overwrite):
                pass
        for path, draw in pictures.items():
            write(draw(shown, **look), path, for_print=bool(look["width"]))
            click.echo(f"Wrote {path}")


def _named(out: Path, name: str) -> Path:
    """Where --all puts one picture: in the folder `out`, or beside it if it ends as a picture's file does."""
    return out / f"{name}.pdf" if out.is_dir() or not out.suffix else out.with_stem(f"{out.stem}-{name}")


def _sweep_of(path: Path | None) -> dict[str, Any]:
    """The problems and the agents of a configuration file, as arguments of `rsjax.plot.bound`."""
    from rsjax.cli.config import read_config, sweep_of

    if path is None:
        return {}
    request = sweep_of(read_config(path)[0].model_copy(update={"executor": None, "tune": None}), path, out=Path())[0]
    return {"problem": request.problems, "agents": {entry.name: entry.agent for entry in request.entries}}
