"""`rsjax summary` and `rsjax export`: stored results as tables and CSV."""

import math
from pathlib import Path
from typing import Any

import click

import rsjax
from rsjax.cli.stored import filter_options, opened, over_option, overwrite_option, results_argument, variable_option


@click.command()
@results_argument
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
@filter_options
@variable_option
@over_option
def summary(
    results: tuple[Path, ...],
    compare: tuple[str, str] | None,
    exponent: bool,
    scaling: str | None,
    latex: bool,
    markdown: bool,
    better: str | None,
    variable: str | None,
    over: str | None,
    **filters: tuple[str, ...],
) -> None:
    """Summarise the RESULTS in one folder or in several, with 95% bootstrap intervals."""
    others = bool(compare or exponent or scaling)
    if latex + markdown + others > 1:
        raise click.UsageError("--latex and --markdown each print one table alone; leave out the other reports.")
    if better and not (latex or markdown):
        raise click.UsageError("--better marks a table; add --latex or --markdown.")
    with opened(results, **filters) as stored:
        if latex or markdown:
            table = rsjax.analysis.table(stored, variable=variable, over=over, better=better)
            click.echo(table.to_latex() if latex else table.to_markdown())
        elif others:
            click.echo("\n\n".join(_reports(stored, compare, exponent, scaling, variable, over)))
        else:
            click.echo(describe(stored, variable, over))


@click.command()
@results_argument
@click.option(
    "--out", required=True, metavar="FILE", type=click.Path(dir_okay=False, path_type=Path), help="The CSV file."
)
@filter_options
@overwrite_option
def export(results: tuple[Path, ...], out: Path, overwrite: bool, **filters: tuple[str, ...]) -> None:
    """Write the RESULTS in one folder or in several as CSV, one row for each run and recorded episode."""
    with opened(results, **filters) as stored:
        rsjax.analysis.export_csv(stored, out, overwrite=overwrite)
    click.echo(f"Wrote {out}")


def describe(results: Any, variable: str | None = None, over: str | None = None) -> str:
    """The summary table, with whatever a reader must know to read it rightly."""
    from rsjax.analysis.notes import caveats
    from rsjax.analysis.samples import check_whole, reference_of, select
    from rsjax.sweep.names import GAP

    check_whole(results)
    table, name = rsjax.analysis.summary(results, variable=variable, over=over), str(select(results, variable).name)
    sampled = name in ("monte_carlo_value", GAP)
    references = [reference_of(results, labels) if sampled else None for labels in table.to_dict("records")]
    if any(references):
        table["optimum"] = ["{:.5g} ({})".format(*reference) if reference else "" for reference in references]
    text = _text(results, table, f"{_final(results, variable)}: the mean", over)
    return "\n".join([text, *(f"note: {note}" for note in caveats(results, table, name))])


def _reports(
    results: Any,
    pair: tuple[str, str] | None,
    exponent: bool,
    scaling: str | None,
    variable: str | None,
    over: str | None,
) -> list[str]:
    from rsjax.analysis.notes import few_samples, regret_error, rounded
    from rsjax.analysis.samples import select

    texts, final = [], _final(results, variable)
    if pair:
        table = rsjax.analysis.compare(results, *pair, variable=variable, over=over)
        subject = f"{table.pop('first')[0]} less {table.pop('second')[0]}, in {final}: the mean paired difference"
        texts.append(_text(results, table, subject, over, counts=True))
        texts[-1] += "".join(f"\nnote: {note}" for note in few_samples(table) + regret_error(table))
    if exponent:
        table = rsjax.analysis.exponent(results, over=over)
        texts.append(_text(results, table, "cumulative_regret in the episode: the exponent", over, counts=True))
        texts[-1] += _why_nan(table, "a positive mean regret at each episode of the fit") + _exponent_error(table)
    if scaling:
        table = rsjax.analysis.scaling(results, scaling, variable=variable, over=over)
        texts.append(_text(results, table, f"{final}: its exponent in {scaling}", over))
        texts[-1] += _why_nan(
            table, f"two positive values of {scaling}, and a positive mean at each"
        ) + _exponent_error(table)
    texts[-1] += "".join(f"\nnote: {note}" for note in rounded(results, str(select(results, variable).name)))
    return texts


def _why_nan(fits: Any, needs: str) -> str:
    if not (fits.exponent.isna() | (fits.low.isna() & (fits.samples > 1))).any():
        return ""
    return f"\nnote: an exponent needs {needs}. Its interval needs that in every resample."


def _exponent_error(fits: Any) -> str:
    return (
        "\nnote: exponent_error is the most by which the regret error can move the exponent, and is no part of the 95% "
        "interval. It is unknown if a mean regret could be 0."
    ) * ("exponent_error" in fits)


def _final(results: Any, variable: str | None) -> str:
    from rsjax.analysis.samples import select

    return f"{select(results, variable).name} after {int(results.episode[-1]):,} episodes"


def _text(results: Any, frame: Any, subject: str, over: str | None, *, counts: bool = False) -> str:
    """A heading and the frame, without the columns that would say nothing."""
    from rsjax.analysis.accuracy import at_most
    from rsjax.analysis.notes import spread
    from rsjax.analysis.samples import sample_unit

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
    return "\n".join([heading, *map(str.rstrip, lines)])


def _number(value: float) -> str:
    """Five digits, or all the whole ones."""
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.5g}"
