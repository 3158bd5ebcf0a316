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
from types import ModuleType
from typing import Protocol, Self

from rsjax.core import InputError, format_bytes
from rsjax.sweep.cells import Job
from rsjax.sweep.devices import UNLIMITED, Share, Workers, this_machine
from rsjax.sweep.resources import Estimate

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
    """The units that the driver hands to `map`, with what an engine can use to size them and to send them again.

    Attributes:
        needs: What the sweep needs.
        advanced: Whether the unit with this index has saved more work since this was last asked.
    """

    def __init__(
        self, units: Iterable[bytes], needs: Estimate | None = None, advanced: Callable[[int], bool] = lambda _: False
    ) -> None:
        super().__init__(units)
        self.needs, self.advanced = needs, advanced

    @classmethod
    def of(cls, units: Sequence[bytes]) -> Self:
        """`units`, which need not have come from the driver."""
        return units if isinstance(units, cls) else cls(units)


class Engine(abc.ABC):
    """An executor that can tell the driver about its workers."""

    @abc.abstractmethod
    def _workers(self, memory: int | str | None) -> Workers:
        """The workers, as far as they are known without submitting anything."""

    @abc.abstractmethod
    def _describe(self, needs: Estimate) -> str:
        """What would be submitted."""


def workers_of(executor: Executor | None, memory: int | str | None) -> Workers:
    """Who plays the blocks. The workers of a user's own executor are taken to be like this machine."""
    if isinstance(executor, Engine):
        return executor._workers(memory)
    here = this_machine(memory)
    return here if executor is None else dataclasses.replace(here, units=executor.units, filled=False)


def outline_of(executor: Executor, workers: Workers, jobs: list[Job], needs: Estimate) -> list[str]:
    """The lines that a dry run adds for a cluster."""
    widths = " or ".join(f"{width:,}" for width in sorted({job.width for job in jobs}))
    device = workers.device.kind + (f" with {format_bytes(workers.device.memory)}" if workers.device.memory else "")
    budget = "" if workers.budget == UNLIMITED else f" and a budget of {format_bytes(workers.budget)}"
    return [
        f"blocks: {widths} runs each, for workers of {workers.slots} × {device}{budget}",
        *([f"jobs:   {executor._describe(needs)}"] if isinstance(executor, Engine) else []),
        *([f"assumed: {workers.assumed}"] if workers.assumed else []),
    ]


def within(share: Share, function: Callable[[bytes], object], unit: bytes) -> None:
    """Call `function` on a unit that has this share of its machine."""
    context = contextvars.copy_context()
    context.run(SHARE.set, share)
    context.run(function, unit)


def library(module: str, extra: str) -> ModuleType:
    """An optional module, which this extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f'this executor needs {module}; install it with pip install ".[{extra}]".') from None
