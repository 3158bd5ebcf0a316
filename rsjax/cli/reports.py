"""`rsjax summary` and `rsjax export`: stored results as tables and CSV."""

from pathlib import Path
from typing import Any

import click

import rsjax

results_argument = click.argument("results", type=click.Path(path_type=Path))
variable_option = click.option("--variable", metavar="NAME", help="A diagnostic to use in place of the regret.")
over_option = click.option(
    "--over",
    type=click.Choice(["seed", "problem"]),
    help="What intervals are over. [default: instances if there are several, else seeds]",
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")


@click.command()
@results_argument
@click.option("--compare", nargs=2, metavar="FIRST SECOND", help="The paired difference of two agents.")
@click.option("--exponent", is_flag=True, help="The fitted exponent of regret in the number of episodes.")
@variable_option
@over_option
def summary(
    results: Path, compare: tuple[str, str] | None, exponent: bool, variable: str | None, over: str | None
) -> None:
    """Summarise stored RESULTS, with 95% bootstrap intervals."""
    with rsjax.open_results(results) as stored:
        if compare:
            click.echo(_table(rsjax.analysis.compare(stored, *compare, variable=variable, over=over)))
        if exponent:
            click.echo(_table(rsjax.analysis.exponent(stored, over=over)))
        if not compare and not exponent:
            click.echo(describe(stored, variable, over))


@click.command()
@results_argument
@click.option(
    "--out", required=True, metavar="FILE", type=click.Path(dir_okay=False, path_type=Path), help="The CSV file."
)
@overwrite_option
def export(results: Path, out: Path, overwrite: bool) -> None:
    """Write stored RESULTS as CSV, one row for each run and recorded episode."""
    with rsjax.open_results(results) as stored:
        rsjax.analysis.export_csv(stored, out, overwrite=overwrite)
    click.echo(f"Wrote {out}")


def describe(results: Any, variable: str | None = None, over: str | None = None) -> str:
    """The summary table, with whatever a reader must know to read it rightly."""
    from rsjax.analysis.samples import check_whole, is_bracketed, reference_of, sample_unit, select
    from rsjax.sweep.names import GAP

    check_whole(results)
    table, unit = rsjax.analysis.summary(results, variable=variable, over=over), sample_unit(results, over)
    name, episodes = select(results, variable).name, int(results.episode[-1])
    sampled, spread = name in ("monte_carlo_value", GAP), f"{results.sizes[unit]:,} {unit}s"
    if sampled and unit == "seed" and results.sizes[unit] == 1:
        spread = "the rollouts of one seed"
    references = [reference_of(results, labels) if sampled else None for labels in table.to_dict("records")]
    if any(references):
        table["optimum"] = ["{:.5g} ({})".format(*reference) if reference else "" for reference in references]
    lines = [
        f"{name} after {episodes:,} episodes: the mean and its 95% interval over {spread}",
        _table(table.drop(columns="samples")),
    ]
    if name == GAP:
        lines.append(
            "note: the gap is the optimum less the Monte Carlo value of the policy at that episode. It is not "
            "cumulative regret, and the errors of both terms can take it below 0."
        )
    for agent in results.agent.values:
        optimised = results.optimised.sel(agent=agent)
        if others := sorted(set(optimised.values[optimised.values != results.risk.values])):
            lines.append(
                f"note: {agent} is scored by measures that it does not optimise; it optimises {', '.join(others)}."
            )
    if loose := results.risk.values[is_bracketed(results).any("problem").values].tolist():
        lines.append(
            f"note: the optimum of {', '.join(loose)} is only bracketed; regret is against the planner's policy."
        )
    if error := float(results.rounding_error.max()):
        lines.append(f"note: these figures are for rounded rewards, which move a return by at most {error:.3g}.")
    if table["mean"].isna().any() and name == "cumulative_regret":
        lines.append("note: NaN means that an agent's policy held NaN, or took an action that its state does not have.")
    return "\n".join(lines)


def _table(frame: Any) -> str:
    shown = frame.drop(columns="problem") if frame["problem"].nunique() == 1 else frame
    return shown.to_string(index=False, float_format="{:.5g}".format)
