"""`rsjax check-device`: a report on whether this machine's device is right, and how fast it is."""

import importlib.metadata
import os
import platform
import warnings

import click

from rsjax.errors import InputError, RsjaxWarning
from rsjax.version import __version__

_USUAL_PROBLEMS = ("zero-mean", "small", "betting-game", "random-mixture", "american-put", "trading")
_SWEEP_SECONDS = 5


@click.command("check-device")
@click.argument("agents", nargs=-1)
@click.option(
    "--problem",
    "problems",
    metavar="NAME",
    multiple=True,
    default=_USUAL_PROBLEMS,
    help=f"Only this problem; repeat it for several. One of {', '.join(_USUAL_PROBLEMS)} (the default), or large.",
)
def check_device(agents: tuple[str, ...], problems: tuple[str, ...]) -> None:
    """Check this machine's device against the CPU, and time it.

    The report covers every agent, or only the AGENTS named. It takes about ten minutes, and the exit status is 1 if a
    check fails.
    """
    from rsjax.sweep import benchmark, device_check

    if not (cases := benchmark.cases(problems, agents)):
        raise InputError("none of these agents is tried on these problems; every agent is tried on small.")
    warnings.simplefilter("ignore", RsjaxWarning)  # The classes of the cases need not meet the theorems' terms.
    click.echo(_machine())
    click.echo(f"\nEach check is {device_check.SEEDS} runs of {device_check.EPISODES} episodes.\n")
    click.echo("| agent | problem | runs equal to the CPU's | repeats | runs in a block | episodes/s | check |")
    click.echo("|---" * 7 + "|")
    failed, timings = 0, {}
    for case, expected in zip(cases, device_check.outcomes_on_cpu(cases), strict=True):
        try:
            found, again = device_check.outcomes(*case), device_check.outcomes(*case)
            rate, width, repeats = timings[case] = benchmark.time_block(*case)
        except Exception as error:  # The report is of most use when something breaks, so it goes on.
            cells, passed = ["", "", "", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"], False
        else:
            (equal, agrees), repeats = device_check.agreement(found, expected), repeats and (found == again).all()
            cells = [f"{equal} of {len(found)}", "yes" if repeats else "no", f"{width:,}", f"{rate:,.0f}"]
            passed = agrees and repeats
        failed += not passed
        click.echo(f"| {' | '.join([*case, *cells, 'passed' if passed else 'FAILED'])} |")
    if headline := timings.get(("linear-cvar", "zero-mean")):
        click.echo(_whole_sweep(headline.rate, headline.width))
    click.echo(f"\n{failed} of {len(cases)} checks failed." if failed else "\nEvery check passed.")
    click.get_current_context().exit(min(failed, 1))


def _machine() -> str:
    import jax

    from rsjax import native
    from rsjax.core import format_bytes
    from rsjax.sweep.plan.device import Device

    device, versions = Device.of(), [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib")]
    memory = "" if device.memory is None else f", with {format_bytes(device.memory)} for JAX"
    facts = {
        "versions": ", ".join([f"rsjax {__version__}", *versions, f"Python {platform.python_version()}"]),
        "system": f"{platform.system()} on {platform.machine()}, with {os.cpu_count()} cores",
        "device": f"{jax.local_device_count()} of {device.kind}{memory}",
        "runtime": " ".join(jax.local_devices()[0].client.platform_version.split()),
        "back end": native.backend(),
        "XLA_FLAGS": os.environ.get("XLA_FLAGS") or "none",
    }
    return "\n".join(f"{name + ':':<11}{text}" for name, text in facts.items())


def _whole_sweep(rate: float, width: int) -> str:
    """Time a sweep of a few seconds, with a full block for each core or accelerator."""
    from rsjax.sweep import benchmark, run
    from rsjax.sweep.plan.resources import slots

    seeds, episodes = width * len(slots()), max(200, round(_SWEEP_SECONDS * rate / width))
    for length in (1, episodes):  # The first leaves the program in the cache.
        results = run(*benchmark.case("linear-cvar", "zero-mean"), episodes=length, seeds=seeds, progress=False)
    return (
        f"\nA whole sweep of linear-cvar on zero-mean, {seeds:,} runs of {episodes:,} episodes with their records and "
        f"checkpoints, plays {seeds * episodes / results.wall_seconds:,.0f} episodes/s."
    )
