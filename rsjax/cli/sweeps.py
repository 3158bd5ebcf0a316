"""`rsjax run` and `rsjax demo`."""

from pathlib import Path

import click

from rsjax.errors import ClusterError

DEMO = Path(__file__).with_name("demo.toml")

_memory = click.option(
    "--memory", metavar="SIZE", help="The budget for arrays, such as 2GB. [default: half the machine's]"
)
_progress = click.option("--progress/--no-progress", default=None, help="Show a progress bar. [default: in a terminal]")


@click.command()
@click.argument("config", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--out", metavar="DIR", type=click.Path(path_type=Path), help="The folder for results and checkpoints.")
@click.option("--dry-run", is_flag=True, help="Print the runs, memory, disk and jobs needed, with advice, and stop.")
@_memory
@_progress
def run(config: Path, out: Path | None, dry_run: bool, memory: str | None, progress: bool | None) -> None:
    """Run the sweep in a TOML file.

    The same command resumes it. With more seeds, episodes, agents, settings, problems or risk measures in the file, it
    plays only what is new.
    """
    if out is None and not dry_run:
        raise click.UsageError("Missing option '--out'.")
    _sweep(config, None if dry_run else out, memory, progress)


@click.command()
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(path_type=Path),
    default="rsjax-demo",
    show_default=True,
    help="The folder for the results.",
)
@click.option("--print-config", is_flag=True, help="Print the demo's configuration, to start your own from.")
@_progress
def demo(out: Path, print_config: bool, progress: bool | None) -> None:
    """Make the paper's Figure 1."""
    if print_config:
        click.echo(DEMO.read_text(encoding="utf-8"), nl=False)
    else:
        _sweep(DEMO, out, None, progress)


def _sweep(path: Path, out: Path | None, memory: str | None, progress: bool | None) -> None:
    """Run the sweep of a configuration file, or with no `out` only size it."""
    from rsjax.cli.schema import read_config

    config = read_config(path)  # Before JAX is imported, so that a mistyped key is reported at once.
    if config.executor is not None:
        import jax

        # The driver opens no card. Unlike the environment's variable, this setting does not pass to the workers.
        jax.config.update("jax_platforms", "cpu")

    from rsjax.cli import figures, reports
    from rsjax.cli.config import options_of, request_of, tuning_of
    from rsjax.sweep.driver import execute, plan_sweep
    from rsjax.sweep.names import RESULTS
    from rsjax.sweep.plan.advice import advice
    from rsjax.sweep.play.executors import outline_of, preview_workers

    options = options_of(config, out or Path(), memory, progress)
    request = request_of(config, path.parent, options.memory)
    tuning, attributes = tuning_of(config, request), {"configuration_file": config.text}
    if out is None:
        workers = preview_workers(options.executor, options.memory)
        stages = {"": request} if tuning is None else {"tuning\n": tuning.trials, "\nreport\n": tuning.report}
        for title, stage in stages.items():
            sweep, needs = plan_sweep(stage, options.memory, workers)
            cluster = [] if options.executor is None else outline_of(options.executor, workers, sweep, needs)
            click.echo("\n".join([f"{title}{needs}", *cluster]))
        click.echo("".join(f"advice: {line}\n" for line in advice(sweep)), nl=False)
        return
    before = (out / RESULTS).stat().st_mtime_ns if (out / RESULTS).exists() else None
    try:
        results = execute(request, options, attributes) if tuning is None else tuning.execute(options, attributes)
    except (KeyboardInterrupt, SystemExit, OSError, ClusterError):
        click.echo(f"The work so far is in {out}. Run the same command to continue.", err=True)
        raise
    with results:
        click.echo(reports.describe(results))
        fresh = (out / RESULTS).stat().st_mtime_ns != before
        *others, last = map(str, [out / RESULTS, *figures.leave_pictures(results, out)])
        click.echo(f"{'Wrote' if fresh else 'This sweep was already finished:'} {', '.join(others)} and {last}")
