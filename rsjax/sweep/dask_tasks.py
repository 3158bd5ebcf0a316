"""Units as tasks for the workers of a Dask scheduler."""

import collections
import concurrent.futures
import dataclasses
import functools
import math
import time
import warnings
from collections.abc import Callable, Collection, Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rsjax.core import InputError, RsjaxWarning, check_count, memory_budget
from rsjax.errors import ClusterError
from rsjax.sweep.devices import Device, Share, Workers, own_cores, this_share
from rsjax.sweep.executors import Engine, Units, library, within
from rsjax.sweep.resources import Estimate

if TYPE_CHECKING:
    from distributed import Client, Future, Worker

_SECONDS_TO_CONNECT, _SECONDS_BETWEEN_COUNTS = 10, 5


@dataclasses.dataclass(frozen=True)
class Dask(Engine):
    """The workers of a running Dask scheduler. The scheduler sends a dead worker's units to the others.

    Attributes:
        address: The scheduler's address. The workers' threads on one machine divide its cores and memory between them.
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
        distributed, resumable = library("distributed", "dask"), Units.of(units)
        with self._client() as client:
            submit = functools.partial(client.submit, _in_a_task, _threads_by_host(client), function, pure=False)
            futures = {submit(unit): index for index, unit in enumerate(units)}
            while futures:
                index = futures.pop(future := self._next_ended(client, futures))
                try:
                    future.result()
                except distributed.KilledWorker as error:  # Workers that are themselves jobs die at their time limit.
                    if not resumable.advanced(index):
                        raise ClusterError(f"a unit's workers keep dying before they save any work. {error}") from None
                    futures[submit(units[index])] = index
                except concurrent.futures.CancelledError as error:
                    raise ClusterError(f"the Dask scheduler at {self.address} has dropped the work: {error}") from None
                else:
                    yield index

    def _next_ended(self, client: "Client", futures: Collection["Future"]) -> "Future":
        """Wait for one of `futures`, and say so if there is no worker to run it."""
        next_count = time.monotonic()
        while (ended := next((future for future in futures if future.done()), None)) is None:
            if time.monotonic() >= next_count:
                next_count = time.monotonic() + _SECONDS_BETWEEN_COUNTS
                if not client.nthreads():
                    message = f"waiting for a worker to join the Dask scheduler at {self.address}."
                    warnings.warn(message, RsjaxWarning, stacklevel=2)
                    next_count = math.inf
            time.sleep(0.05)
        return ended

    def _client(self) -> "Client":
        distributed = library("distributed", "dask")
        try:
            return distributed.Client(self.address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"no Dask scheduler answers at address {self.address!r}: {error}") from None

    def _describe(self, needs: Estimate) -> str:
        return f"{needs.units} tasks for the Dask scheduler at {self.address}"

    def _workers(self, memory: int | str | None) -> Workers:
        """Figures that hold for each of the scheduler's workers."""
        try:
            with self._client() as client:
                answers = client.run(_look_around, _threads_by_host(client), memory, on_error="return").values()
        except InputError:  # A dry run may come before the cluster is started.
            answers = []
        if not answers:
            assumed = "the workers have this machine's cores and memory and no GPU, since none answered."
            return Workers(
                Device(), own_cores(), memory_budget(memory), units=self.units, assumed=assumed, filled=False
            )
        if not (found := [answer for answer in answers if isinstance(answer, Workers)]):
            raise ClusterError(f"the Dask workers cannot run rsjax, which each needs: {next(iter(answers))!r}")
        device = min((one.device for one in found), key=lambda one: (one.platform != "cpu", one.memory or 0))
        slots = min(one.slots for one in found if one.device.platform == device.platform)
        count = min(self.units, sum(one.count for one in found))
        return Workers(device, slots, min(one.budget for one in found), count, self.units)


def _threads_by_host(client: "Client") -> dict[str, int]:
    """How many tasks can run at once on each host."""
    threads = collections.Counter[str]()
    for address, count in client.nthreads().items():
        threads[_host(address)] += count
    return dict(threads)


def _host(address: str) -> str:
    return str(library("distributed.comm", "dask").get_address_host(address))


def _share(worker: "Worker", hosts: dict[str, int]) -> Share:
    threads, limit = worker.state.nthreads, worker.memory_manager.memory_limit
    return Share(None, limit // threads if limit else None, hosts.get(_host(worker.address), threads), threads)


def _look_around(hosts: dict[str, int], memory: int | str | None, dask_worker: "Worker") -> Workers:
    share = _share(dask_worker, hosts)
    return dataclasses.replace(this_share(memory, share), count=share.of_allocation)


def _in_a_task(hosts: dict[str, int], function: Callable[[bytes], object], unit: bytes) -> None:
    within(_share(library("distributed", "dask").get_worker(), hosts), function, unit)
