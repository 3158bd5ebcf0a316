"""What the commands that read stored results share: their options, and the opening of the folders."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

results_argument = click.argument("results", nargs=-1, required=True, type=click.Path(path_type=Path))
variable_option = click.option("--variable", metavar="NAME", help="A diagnostic to use in place of the regret.")
over_option = click.option(
    "--over",
    type=click.Choice(["seed", "problem"]),
    help="What intervals are over. [default: instances if there are several, else seeds]",
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --agent, --risk and --problem, whose values `opened` takes."""
    for flag, metavar, text in [
        ("--problem", "NAME", "Only this problem, or this variant, such as horizon=10."),
        ("--risk", "SPEC", "Only this risk measure."),
        ("--agent", "NAME", "Only this agent. A bare label stands for all its settings."),
    ]:
        command = click.option(flag, multiple=True, metavar=metavar, help=f"{text} Repeat it for more.")(command)
    return command


@contextlib.contextmanager
def opened(folders: Sequence[Path], **filters: Sequence[str]) -> Iterator[Any]:
    """The results of one folder or of several, cut down to the given `agent`, `risk` and `problem`."""
    from rsjax.analysis.selection import combine, subset

    with combine(*folders) as results:
        yield subset(results, **filters)
