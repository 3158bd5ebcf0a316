"""The `rsjax` command: its subcommands, its exit statuses, and the set-up that a library must leave to a program."""

import importlib.metadata
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import click

from rsjax.cli.check_device import check_device
from rsjax.cli.figures import plot
from rsjax.cli.listing import listing
from rsjax.cli.reports import export, summary
from rsjax.cli.solve import solve
from rsjax.cli.sweeps import demo, run
from rsjax.compilation_cache import healing_cache
from rsjax.errors import OWN_CODE, ClusterError, InputError, RsjaxWarning
from rsjax.version import __version__

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"


class _Group(click.Group):
    def invoke(self, context: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("always", RsjaxWarning)
            warnings.showwarning = _WarningPrinter()
            try:
                with healing_cache():
                    return super().invoke(context)
            except BrokenPipeError:
                raise
            except (InputError, OSError, ClusterError) as error:
                click.echo(f"error: {error}", err=True)
                context.exit(2 if isinstance(error, InputError) else 1)
            except KeyboardInterrupt:
                click.echo("Interrupted.", err=True)
                context.exit(130)
            except Exception as error:
                for note in getattr(error, "__notes__", []):
                    if note.startswith(OWN_CODE):
                        click.echo(f"error: {note} Its traceback follows.", err=True)
                raise


class _WarningPrinter:
    """Shows each distinct warning once, without its place in the source."""

    def __init__(self) -> None:
        self.shown: set[str] = set()

    def __call__(self, message: Any, *details: Any, **more: Any) -> None:
        if str(message) not in self.shown:
            self.shown.add(str(message))
            click.echo(f"warning: {message}", err=True)


@click.group(cls=_Group, commands=[demo, run, solve, summary, plot, export, listing, check_device])
@click.version_option(__version__, prog_name="rsjax")
def main() -> None:
    """Risk-sensitive distributional reinforcement learning: regret sweeps, and optimal policies for your own MDPs."""
    os.environ.setdefault("MPLBACKEND", "Agg")
    if "jax" not in sys.modules:  # JAX reads these as it is imported.
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rsjax"
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES", "-1")
        # On many Intel CPUs, jaxlib 0.10 logs a false alarm about SIGILL for each cached program (jax#38445).
        # Level 1 is JAX's own default, which a parent process may have passed on.
        if importlib.metadata.version("jaxlib").startswith("0.10.") and os.environ.get(_LOG_LEVEL, "1") == "1":
            os.environ[_LOG_LEVEL] = "3"
