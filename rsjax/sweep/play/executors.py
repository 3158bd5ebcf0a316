"""What the driver asks of an engine. An executor only has to call a function on each of some byte strings.

The blocks write their checkpoints to the sweep's folder, which every machine must see under the same path. So nothing
comes back through the engine, and a unit that is lost and sent again goes on from its checkpoint.
"""

import abc
import contextvars
import dataclasses
import importlib
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from rsjax.core import InputError, format_bytes
from rsjax.sweep.plan.device import UNLIMITED, Share, Workers
from rsjax.sweep.plan.jobs import PreparedSweep
from rsjax.sweep.plan.resources import Estimate, this_machine

T = TypeVar("T")

PLUGIN_PREFIX = "rsjax_plugin_"  # Modules with this prefix were loaded from a user's file, and travel with the work.
SHARE: contextvars.ContextVar[Share] = contextvars.ContextVar("share")
"""On a worker, what the engine allows the unit that this thread is running."""


class Executor(Protocol):
    """An engine for independent units of work."""

    @property
    def units(self) -> int:
        """The most units to cut a sweep into. Each unit compiles its own programs."""

    def map(
        self, function: Callable[[bytes], object], units: Sequence[bytes], folder: Path
    ) -> Generator[int, None, None]:
        """Call `function` on every unit, and yield the index of each as it ends. Closing it cancels the rest."""


class Units(list[bytes]):
    """The units that the driver hands to `map`, with what an engine can use to size them and to send them again."""

    def __init__(self, units: Iterable[bytes], needs: Estimate | None = None) -> None:
        super().__init__(units)
        self.needs = needs

    @classmethod
    def of(cls, units: Sequence[bytes]) -> Self:
        """`units`, which need not have come from the driver."""
        return units if isinstance(units, cls) else cls(units)

    def advanced(self, index: int) -> bool:
        """Whether a unit has saved more work since this was last asked."""
        return False


class Engine(abc.ABC):
    """An executor that can tell the driver about its workers."""

    @abc.abstractmethod
    def _assume(self, memory: int | str | None) -> Workers:
        """The workers, as far as the settings tell."""

    @abc.abstractmethod
    def _ask(self, memory: int | str | None, folder: Path) -> Workers:
        """The workers as they are, which may take a job and a wait."""

    def _preview(self, memory: int | str | None) -> Workers:
        """The most that can be known of the workers without submitting anything."""
        return self._assume(memory)

    @abc.abstractmethod
    def _describe(self, needs: Estimate) -> str:
        """What would be submitted."""


def workers_of(executor: Executor | None, memory: int | str | None, folder: Path | None = None) -> Workers:
    """Who plays the blocks. An engine is asked only if there is a `folder`. Other executors' workers are like this."""
    if isinstance(executor, Engine):
        return executor._assume(memory) if folder is None else executor._ask(memory, folder)
    here = this_machine(memory)
    return here if executor is None else dataclasses.replace(here, units=executor.units, guessed=True)


def preview_workers(executor: Executor | None, memory: int | str | None) -> Workers:
    """The workers for a dry run."""
    return executor._preview(memory) if isinstance(executor, Engine) else workers_of(executor, memory)


def outline_of(executor: Executor, workers: Workers, sweep: PreparedSweep, needs: Estimate) -> list[str]:
    """The lines that a dry run adds for a cluster."""
    widths = " or ".join(f"{width:,}" for width in sorted({job.width for job in sweep.jobs}))
    device = workers.device.kind + (f" with {format_bytes(workers.device.memory)}" if workers.device.memory else "")
    budget = "" if workers.budget == UNLIMITED else f" and a budget of {format_bytes(workers.budget)}"
    return [
        f"blocks: {widths} runs each, for workers of {workers.slots} × {device}{budget}",
        *([f"jobs:   {executor._describe(needs)}"] if isinstance(executor, Engine) else []),
        *([f"assumed: {workers.assumed}"] if workers.assumed else []),
    ]


def within(share: Share, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` as a unit that has this share of its machine."""
    context = contextvars.copy_context()
    context.run(SHARE.set, share)
    return context.run(function, *arguments)


def library(module: str, extra: str) -> Any:
    """An optional module, which this extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f'this executor needs {module}; install it with pip install ".[{extra}]".') from None
