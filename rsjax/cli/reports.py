"""`rsjax summary` and `rsjax export`: stored results as tables and CSV. `rsjax plot` shares their options."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import rsjax

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import Dataset

variable_option = click.option("--variable", metavar="NAME", help="A diagnostic to use in place of the regret.")
over_option = click.option(
    "--over",
    type=click.Choice(["seed", "problem"]),
    help="What intervals are over. [default: instances if there are several, else seeds]",
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")


def results_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the argument RESULTS, and --agent, --risk and --problem, whose values `opened` takes."""
    for flag, metavar, text in [
        ("--problem", "NAME", "Only this problem, or this variant, such as horizon=10."),
        ("--risk", "SPEC", "Only this risk measure."),
        ("--agent", "NAME", "Only this agent. A bare label stands for all its settings."),
    ]:
        command = click.option(flag, multiple=True, metavar=metavar, help=f"{text} Repeat it for more.")(command)
    return click.argument("results", nargs=-1, required=True, type=Path)(command)


@contextlib.contextmanager
def opened(folders: Sequence[Path], **filters: Sequence[str]) -> Iterator["Dataset"]:
    """The results of one folder or of several, cut down to the given `agent`, `risk` and `problem`."""
    from rsjax.analysis.combining import combine
    from rsjax.analysis.results import subset

    with combine(*folders) as results:
        yield subset(results, **filters)


@click.command()
@click.option("--compare", nargs=2, metavar="FIRST SECOND", help="The paired difference of two agents.")
@click.option("--exponent", is_flag=True, help="The fitted exponent of regret in the number of episodes.")
@click.option("--scaling", metavar="COORDINATE", help="The fitted exponent of the final value in a swept number.")
@click.option("--latex", is_flag=True, help="Print only a LaTeX table of agents by risks, with the best marked.")
@click.option("--markdown", is_flag=True, help="Print that table in Markdown.")
@click.option(
    "--better",
    type=click.Choice(["lower", "higher"]),
    help="Which end of a --variable that table marks as the best. [default: lower regret, higher value]",
)
@results_options
@variable_option
@over_option
def summary(results: Sequence[Path], latex: bool, markdown: bool, better: str | None, **options: Any) -> None:
    """Summarise the RESULTS in one folder or in several, with 95% bootstrap intervals."""
    asked = {name: options.pop(name) for name in ("compare", "exponent", "scaling")}
    statistic = {name: options.pop(name) for name in ("variable", "over")}
    if latex + markdown + any(asked.values()) > 1:
        raise click.UsageError("--latex and --markdown each print one table alone; leave out the other reports.")
    if better and not (latex or markdown):
        raise click.UsageError("--better marks a table; add --latex or --markdown.")
    with opened(results, **options) as stored:
        if latex or markdown:
            table = rsjax.analysis.table(stored, **statistic, better=better)
            click.echo(table.to_latex() if latex else table.to_markdown())
        else:
            click.echo(_reports(stored, **asked, **statistic) if any(asked.values()) else describe(stored, **statistic))


@click.command()
@click.option("--out", required=True, metavar="FILE", type=Path, help="The CSV file.")
@results_options
@overwrite_option
def export(results: tuple[Path, ...], out: Path, overwrite: bool, **filters: tuple[str, ...]) -> None:
    """Write the RESULTS in one folder or in several as CSV, one row for each run and recorded episode."""
    with opened(results, **filters) as stored:
        rsjax.analysis.export_csv(stored, out, overwrite=overwrite)
    click.echo(f"Wrote {out}")


def describe(results: "Dataset", variable: str | None = None, over: str | None = None) -> str:
    """The summary table, with whatever a reader must know to read it rightly."""
    from rsjax.analysis.results import check_whole, reference_of, select
    from rsjax.analysis.tables import caveats
    from rsjax.sweep.results_file import GAP

    check_whole(results)
    table, name = rsjax.analysis.summary(results, variable=variable, over=over), str(select(results, variable).name)
    sampled = name in ("monte_carlo_value", GAP)
    references = [reference_of(results, labels) if sampled else None for labels in table.to_dict("records")]
    if any(references):
        table["optimum"] = ["{:.5g} ({})".format(*reference) if reference else "" for reference in references]
    return _text(results, table, f"{_final(results, variable)}: the mean", over, caveats(results, table, name))


def _reports(
    results: "Dataset", compare: Sequence[str], exponent: bool, scaling: str, variable: str | None, over: str | None
) -> str:
    """The comparison and the fitted exponents that were asked for."""
    from rsjax.analysis.results import select
    from rsjax.analysis.tables import few_samples, regret_error, rounded

    texts, final = [], _final(results, variable)
    if compare:
        table = rsjax.analysis.compare(results, *compare, variable=variable, over=over)
        subject = f"{table.pop('first')[0]} less {table.pop('second')[0]}, in {final}: the mean paired difference"
        texts.append(_text(results, table, subject, over, few_samples(table) + regret_error(table), counts=True))
    if exponent:
        table = rsjax.analysis.exponent(results, over=over)
        notes = _notes_on(table, "a positive mean regret at each episode of the fit")
        texts.append(_text(results, table, "cumulative_regret in the episode: the exponent", over, notes, counts=True))
    if scaling:
        table = rsjax.analysis.scaling(results, scaling, variable=variable, over=over)
        notes = _notes_on(table, f"two positive values of {scaling}, and a positive mean at each")
        texts.append(_text(results, table, f"{final}: its exponent in {scaling}", over, notes))
    return "\nnote: ".join(["\n\n".join(texts), *rounded(results, str(select(results, variable).name))])


def _notes_on(fits: "DataFrame", needs: str) -> Iterator[str]:
    """Why an exponent is missing, and what its error means."""
    if (fits.exponent.isna() | (fits.low.isna() & (fits.samples > 1))).any():
        yield f"an exponent needs {needs}. Its interval needs that in every resample."
    if "exponent_error" in fits:
        yield (
            "exponent_error is the most by which the regret error can move the exponent, and is no part of the 95% "
            "interval. It is unknown if a mean regret could be 0."
        )


def _final(results: "Dataset", variable: str | None) -> str:
    from rsjax.analysis.results import select

    return f"{select(results, variable).name} after {int(results.episode[-1]):,} episodes"


def _text(
    results: "Dataset",
    frame: "DataFrame",
    subject: str,
    over: str | None,
    notes: Iterable[str],
    *,
    counts: bool = False,
) -> str:
    """A heading, the frame without the columns that would say nothing, and the notes."""
    from rsjax.analysis.results import at_most, sample_unit
    from rsjax.analysis.tables import spread

    idle = [name for name in ("chosen", "note") if name in frame and not frame[name].any()]
    idle += [name for name in ["problem", *["samples"] * (not counts)] if frame[name].nunique() == 1]
    idle += ["rounding_step"] * ("rounding_step" in frame)  # A note says it in words.
    bounds = {
        name: ["unknown" if math.isnan(error) else at_most(error) for error in frame[name]]
        for name in ("regret_error", "exponent_error")
        if name in frame
    }
    heading = f"{subject} and its 95% interval over {spread(frame, sample_unit(results, over))}"
    lines = frame.assign(**bounds).drop(columns=idle).to_string(index=False, float_format=_number).splitlines()
    return "\n".join([heading, *map(str.rstrip, lines), *(f"note: {note}" for note in notes)])


def _number(value: float) -> str:
    """Five digits, or all the whole ones."""
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.5g}"
