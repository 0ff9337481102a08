"""Typed access to metadata, so that a missing or mistyped key is an error with a name."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ggufkit.container.values import INTEGER_KINDS, Kind, Metadata
from ggufkit.errors import ModelError


@dataclass(frozen=True)
class Keys:
    """The keys under `prefix`. A getter with no default requires its key."""

    path: Path
    metadata: Metadata
    prefix: str = ""

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.metadata

    def under(self, prefix: str) -> "Keys":
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def integer(self, key: str, default: int | None = None) -> int:
        return int(self._get(key, default, INTEGER_KINDS, "an integer"))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, (Kind.F32, Kind.F64), "a float"))

    def flag(self, key: str, default: bool | None = None) -> bool:
        return bool(self._get(key, default, (Kind.BOOL,), "a bool"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, (Kind.STRING,), "a string"))

    def integers(self, key: str, default: list[int] | None = None) -> list[int]:
        kinds = {*INTEGER_KINDS, Kind.BOOL}
        return list(self._get(key, default, kinds, "an array of integers", array=True))

    def numbers(self, key: str, default: list[float] | None = None) -> list[float]:
        return list(self._get(key, default, (Kind.F32, Kind.F64), "an array of floats", array=True))

    def texts(self, key: str, default: list[str] | None = None) -> list[str]:
        return list(self._get(key, default, (Kind.STRING,), "an array of strings", array=True))

    def per_layer(self, key: str, layers: int, default: int | None = None) -> list[int]:
        """A key that holds one integer for all layers, or an array with one for each."""
        value = self.metadata.get(self.prefix + key)
        if value is None or value.kind is not Kind.ARRAY:
            return [self.integer(key, default)] * layers
        return (self.integers(key) + [0] * layers)[:layers]

    def _get(
        self, key: str, default: Any, kinds: Collection[Kind], wanted: str, array: bool = False
    ) -> Any:
        name = self.prefix + key
        value = self.metadata.get(name)
        if value is None:
            if default is None:
                message = f"{self.path} lacks the key {name}. Get a complete copy of the model"
                raise ModelError("key.missing", message)
            return default
        if value.item_kind not in kinds or array != (value.kind is Kind.ARRAY):
            raise ModelError(
                "key.type",
                f"{self.path}: the key {name} is {value.type_name}, not {wanted}. "
                "Convert the model again, or correct the key with `ggufkit repack --set`",
            )
        return value.decode()
