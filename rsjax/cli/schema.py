"""The keys of a configuration file, and their types. Values are checked by the library, where they are used."""

import re
import tomllib
from pathlib import Path
from typing import Any, Self

import pydantic

from rsjax.errors import InputError, unknown
from rsjax.io.files import decode

_LARGEST_FILE = 10**7


class _Table(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid", protected_namespaces=())

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        if isinstance(table, dict) and cls.model_config["extra"] == "forbid":
            for key in table:
                if key not in cls.model_fields:
                    error = unknown("key", key, cls.model_fields)
                    misplaced = cls is not Config and key in Config.model_fields
                    raise InputError(f"{key} belongs at the top, before the first [table].") if misplaced else error
        return table


class Env(_Table):
    """The [env] table."""

    source: str
    horizon: Any = None
    start: Any = None
    discount: float | None = None
    resolution: float | None = None
    model: Any = None
    layout: str | None = None
    return_range: Any = None
    reward_range: Any = None
    instances: pydantic.PositiveInt | None = None
    params: dict[str, Any] = {}
    features: dict[str, Any] | None = None
    models: dict[str, Any] | None = None
    values: dict[str, Any] | None = None
    policies: dict[str, Any] | None = None


class Kind(_Table):
    """A table whose `kind` names a class, and whose other keys are that class's parameters."""

    model_config = pydantic.ConfigDict(extra="allow")

    kind: str

    @property
    def parameters(self) -> dict[str, Any]:
        """Every key but `kind`."""
        return dict(self.model_extra or {})


class Tune(_Table):
    """The [tune] table."""

    seeds: Any = 16
    episodes: int | None = None


class Config(_Table):
    """A whole file."""

    episodes: int
    seeds: Any
    risk: Any
    record: Any = None
    dtype: str = "float32"
    rollouts: int = 1000
    block_size: int | None = None
    reference: Any = None
    memory: Any = None
    checkpoint_seconds: float = 30.0
    keep_policies: bool = False
    env: Env
    agents: dict[str, Kind]
    executor: Kind | None = None
    tune: Tune | None = None
    _text: str = ""

    @property
    def text(self) -> str:
        """The file as it was written."""
        return self._text

    @classmethod
    def parse(cls, text: str) -> Self:
        """The configuration in TOML `text`."""
        config = cls.model_validate(tomllib.loads(text))
        config._text = text
        return config


def read_config(path: Path) -> Config:
    """Read and check a configuration file."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}. `rsjax demo --print-config` prints an example."
        ) from None
    if len(content) > _LARGEST_FILE:
        raise InputError(f"{path} is over 10 MB, so it is not a configuration file.")
    text = decode(content, str(path))
    try:
        return Config.parse(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1]
        raise InputError(f"{path} is not valid TOML: {error}. The line is {line[:200]!r}.") from None
    except pydantic.ValidationError as error:
        raise InputError(f"{path}: {' '.join(map(_explain, error.errors()))}") from None
    except (RecursionError, ValueError) as error:  # Thousands of nested brackets, or of digits.
        raise InputError(f"{path} cannot be read as TOML: {error}.") from None


def _explain(error: Any) -> str:
    place = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"{place} is missing; add it."
    if error["type"] == "value_error":
        return (f"in [{place}], " if place else "") + str(error["ctx"]["error"])
    table = error["type"] in ("model_type", "dict_type")
    wanted = "should be a table" if table else error["msg"].removeprefix("Input ")
    return f"{place} is {error['input']!r}; it {wanted}."
