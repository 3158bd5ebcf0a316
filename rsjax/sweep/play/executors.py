"""Running blocks on other machines. An executor only has to call a function on each of some byte strings.

The blocks write their checkpoints to the sweep's folder, which every machine must see under the same path. So nothing
comes back through the engine, and a unit that is lost and sent again goes on from its checkpoint.
"""

import contextlib
import dataclasses
import importlib
import itertools
import json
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
        if not isinstance(self.parameters, Mapping):
            raise InputError(f"parameters is {self.parameters!r}; it must map submitit's names to values.")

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
        if isinstance(self.address, int | float | list | dict):
            raise InputError(f'address is {self.address!r}; give the scheduler\'s address as "tcp://HOST:PORT".')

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


def distribute(
    work: WorkUnit, executor: Executor, warn: Callable[[str], object], finished: Callable[[WorkUnit], object]
) -> None:
    """Cut `work` into units of neighbouring blocks, run them, and report each that ends, with its faults."""
    cloudpickle = _engine("cloudpickle", "dask")
    for name, module in list(sys.modules.items()):
        if name.startswith(PLUGIN_PREFIX):
            cloudpickle.register_pickle_by_value(module)
    blocks, count = work.blocks, min(executor.units, len(work.blocks))
    cuts = [len(blocks) * index // count for index in range(count + 1)]
    units = [dataclasses.replace(work, blocks=blocks[first:end]) for first, end in itertools.pairwise(cuts)]
    with contextlib.closing(executor.map(_run_unit, [cloudpickle.dumps(unit) for unit in units], work.folder)) as ended:
        for index in ended:
            if (path := _report_path(units[index])).exists():
                report = json.loads(path.read_text(encoding="utf-8"))
                path.unlink()
                if report["error"]:
                    raise InputError(report["error"])
                for text in report["warnings"]:
                    warn(text)
            finished(units[index])


def _run_unit(unit: bytes) -> None:
    """Play a unit. A fault in a run goes into a file, since an engine would take it for a crash and try again."""
    work, texts, error = _engine("cloudpickle", "dask").loads(unit), list[str](), ""
    try:
        play_blocks(work, texts.append)
    except InputError as fault:
        error = str(fault)
    if error or texts:
        _report_path(work).write_text(json.dumps({"error": error, "warnings": texts}), encoding="utf-8")


def _report_path(unit: WorkUnit) -> Path:
    """Its name is that of a scratch file, so the next sweep in the folder clears one that was never read."""
    return unit.folder / ".report-{}-{}-{}-{}.partial.json".format(*unit.blocks[0].runs[0])


def _engine(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f'this executor needs {module}; install it with pip install ".[{extra}]".') from None
