"""The device that a sweep's blocks are sized for, which need not be on this machine."""

import dataclasses
from typing import Any, Self

import jax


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
