"""Running blocks on other machines. An executor only has to call a function on each of some byte strings.

The blocks write their checkpoints to the sweep's folder, which every machine must see under the same path. So nothing
comes back through the engine, and a unit that is lost and sent again goes on from its checkpoint.
"""

import contextlib
import dataclasses
import importlib
import itertools
import shutil
import sys
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from rsjax.core import InputError, check_choice, check_count
from rsjax.sweep.play.worker import WorkUnit, play_blocks

PLUGIN_PREFIX = "rsjax_plugin_"  # Modules with this prefix were loaded from a user's file, and travel with the work.


class Executor(Protocol):
    """An engine for independent units of work."""

    @property
    def units(self) -> int:
        """The most units to cut a sweep into. Each unit compiles its own programs."""

    def map(
        self, function: Callable[[bytes], object], units: Sequence[bytes], folder: Path
    ) -> Generator[int, None, None]:
        """Call `function` on every unit, and yield the index of each as it ends. Closing it cancels the rest."""


@dataclasses.dataclass(frozen=True)
class Submitit:
    """One Slurm job for each unit, through submitit.

    Attributes:
        cluster: "slurm", or "local" for processes on this machine.
        units: The most jobs.
        retries: How often a job that fails or is killed is sent again.
        parameters: For submitit's ``update_parameters``, such as `timeout_min`, `cpus_per_task` or `slurm_partition`.
    """

    cluster: str = "slurm"
    units: int = 16
    retries: int = 2
    parameters: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("cluster", self.cluster, ["slurm", "local"])
        check_count("units", self.units)
        check_count("retries", self.retries, at_least=0)

    def map(
        self, function: Callable[[bytes], object], units: Sequence[bytes], folder: Path
    ) -> Generator[int, None, None]:
        """Submit the units as one job array. Its logs are kept only if it fails."""
        logs, submitit = folder / "submitit", _engine("submitit", "slurm")
        try:
            engine = submitit.AutoExecutor(logs, cluster=self.cluster)
            engine.update_parameters(**{"timeout_min": 24 * 60, **self.parameters})
        except (RuntimeError, NameError, ValueError, AssertionError) as error:
            raise InputError(f"submitit cannot use cluster {self.cluster!r} as configured: {error}") from None
        jobs = dict(enumerate(engine.map_array(function, units)))
        failures = dict.fromkeys(jobs, 0)
        try:
            while jobs:
                time.sleep(0.2)
                for index in [index for index, job in jobs.items() if job.done()]:
                    if (failure := jobs.pop(index).exception()) is None:
                        yield index
                    elif failures[index] < self.retries:
                        failures[index] += 1
                        jobs[index] = engine.submit(function, units[index])
                    else:
                        raise RuntimeError(
                            f"a job failed {failures[index] + 1} times; its logs are in {logs}"
                        ) from failure
        finally:
            for job in jobs.values():
                job.cancel(check=False)
        shutil.rmtree(logs, ignore_errors=True)


@dataclasses.dataclass(frozen=True)
class Dask:
    """The workers of a running Dask scheduler. The scheduler sends a dead worker's units to the others.

    Attributes:
        address: The scheduler's address. Each unit uses all the cores it sees, so start workers with one thread.
        units: The most tasks.
    """

    address: str
    units: int = 64

    def __post_init__(self) -> None:
        check_count("units", self.units)

    def map(
        self, function: Callable[[bytes], object], units: Sequence[bytes], folder: Path
    ) -> Generator[int, None, None]:
        """Submit one task for each unit."""
        distributed = _engine("distributed", "dask")
        try:
            client = distributed.Client(self.address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"no Dask scheduler answers at address {self.address!r}: {error}") from None
        with client:
            futures = {future: index for index, future in enumerate(client.map(function, units, pure=False))}
            for future in distributed.as_completed(futures, loop=client.loop):
                future.result()
                yield futures.pop(future)


def distribute(work: WorkUnit, executor: Executor, finished: Callable[[WorkUnit], object]) -> None:
    """Cut `work` into units of neighbouring blocks, run them, and report each that ends."""
    cloudpickle = _engine("cloudpickle", "dask")
    for name, module in list(sys.modules.items()):
        if name.startswith(PLUGIN_PREFIX):
            cloudpickle.register_pickle_by_value(module)
    blocks, count = work.blocks, min(executor.units, len(work.blocks))
    cuts = [len(blocks) * index // count for index in range(count + 1)]
    units = [dataclasses.replace(work, blocks=blocks[first:end]) for first, end in itertools.pairwise(cuts)]
    with contextlib.closing(executor.map(_run_unit, [cloudpickle.dumps(unit) for unit in units], work.folder)) as ended:
        for index in ended:
            finished(units[index])


def _run_unit(unit: bytes) -> None:
    play_blocks(_engine("cloudpickle", "dask").loads(unit))


def _engine(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f'this executor needs {module}; install it with pip install ".[{extra}]".') from None
