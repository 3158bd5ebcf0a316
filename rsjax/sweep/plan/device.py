"""The devices and the workers that a sweep's blocks are sized for, which need not be on this machine."""

import contextlib
import dataclasses
from typing import Any, Self

import jax

UNLIMITED = 2**63  # The budget of workers that will be given whatever their blocks need.


@dataclasses.dataclass(frozen=True)
class Device:
    """One CPU or accelerator.

    Attributes:
        platform: JAX's name for the platform, such as "cpu" or "gpu".
        kind: The model's name.
        memory: The bytes that JAX may allocate on an accelerator, or None where the device does not say.
    """

    platform: str = "cpu"
    kind: str = "cpu"
    memory: int | None = None

    @classmethod
    def of(cls, device: Any = None) -> Self:
        """One of this process's JAX devices, by default the first."""
        device = device or jax.local_devices()[0]
        return cls(device.platform, device.device_kind, (device.memory_stats() or {}).get("bytes_limit"))


@dataclasses.dataclass(frozen=True)
class Workers:
    """The processes that play a sweep's blocks. Where they differ, these are the figures of the least.

    Attributes:
        device: The device of each.
        slots: The cores of each, or its accelerators.
        budget: The bytes that each may use for arrays on its host.
        count: How many can work at once.
        units: The most units to cut the sweep into.
        divided: Whether the units divide these slots and this budget between them, as processes on one machine do.
        assumed: What was taken for granted about them, in words.
        guessed: Whether these are merely the driver's figures, since the executor tells nothing.
    """

    device: Device
    slots: int
    budget: int
    count: int = 1
    units: int = 1
    divided: bool = False
    assumed: str = ""
    guessed: bool = False


@dataclasses.dataclass(frozen=True)
class Share:
    """What an engine allows one unit, of the machine that it runs on.

    Attributes:
        cores: Its cores, if the engine names a number.
        limit: The bytes at which the engine would kill it, if it would.
        of_machine: How many units may run on the machine at once.
        of_allocation: How many of those are known to see the same cores, control group and accelerators.
    """

    cores: int | None = None
    limit: int | None = None
    of_machine: int = 1
    of_allocation: int = 1


def on_the_cpu() -> contextlib.AbstractContextManager[Any]:
    """A context in which this thread's arrays stay off the accelerators. JAX takes most of a card for its first."""
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:  # JAX has been told to leave the CPU out.
        return contextlib.nullcontext()
