"""Typed access to a model's settings, be they GGUF metadata or a JSON object."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bonsaiq.protocol.errors import ModelError

_SHORT = reprlib.Repr()
_SHORT.maxstring = 80
_SHORT.maxlevel = 2


def shown(value: object) -> str:
    """A value from a file, fit for a one-line message."""
    return _SHORT.repr(value[:7].tolist() if isinstance(value, np.ndarray) else value)


class Fields:
    """A getter without a default needs its key. JSON's null counts as absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = values
        self.prefix = prefix

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def under(self, prefix: str) -> "Fields":
        return Fields(self.values, self.prefix + prefix)

    def changed(self, values: Mapping[str, Any]) -> "Fields":
        """None takes a key away."""
        return Fields({**self.values, **{self.prefix + key: value for key, value in values.items()}}, self.prefix)

    def with_defaults(self, values: Mapping[str, Any]) -> "Fields":
        """A key that is null stays so."""
        return Fields({**{self.prefix + key: value for key, value in values.items()}, **self.values}, self.prefix)

    def section(self, key: str) -> "Fields":
        """The JSON object at `key`, which may be absent."""
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self._wrong(key, values, "an object")
        prefix = f"{self.prefix}{key}."
        return Fields({prefix + name: value for name, value in values.items()}, prefix)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(self.prefix + key)
        return default if value is None else value

    def integer(self, key: str, default: int | None = None, *, low: int = 1, high: int = 2**24) -> int:
        value = self._required(key, default)
        if type(value) is not int or not low <= value <= high:
            raise self._wrong(key, value, f"a whole number from {low} to {high}")
        return value

    def integers(self, key: str, default: list[int]) -> list[int]:
        value = self.get(key, default)
        if not isinstance(value, list) or any(type(each) is not int for each in value):
            raise self._wrong(key, value, "a list of whole numbers")
        return value

    def each(self, key: str, count: int) -> list["Fields"]:
        """`key` has one value for all, or a list with one for each. The results hold only `key`, with one value."""
        value = self.get(key)
        values = value.tolist() if isinstance(value, np.ndarray) else value
        if not isinstance(values, list):
            values = [value] * count
        if len(values) != count:
            raise self._wrong(key, value, f"one value or a list of {count}")
        return [Fields({self.prefix + key: each}, self.prefix) for each in values]

    def number(self, key: str, default: float | None = None, *, low: float = 0.0, high: float = 1e30) -> float:
        value = self._required(key, default)
        if type(value) not in (int, float) or not low <= value <= high or not math.isfinite(value):
            raise self._wrong(key, value, f"a number from {low:g} to {high:g}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self._required(key, default)
        if not isinstance(value, bool):
            raise self._wrong(key, value, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self._required(key, default)
        if not isinstance(value, str):
            raise self._wrong(key, value, "a string")
        return value

    def texts(self, key: str, default: list[str] | None = None) -> list[str]:
        value = self._required(key, default)
        if isinstance(value, np.ndarray) and not value.size:
            return []
        if not isinstance(value, list):
            raise self._wrong(key, value, "a list of strings")
        return value

    def array(self, key: str, kinds: str = "iu") -> NDArray[Any]:
        """`kinds` are NumPy's letters for the element types to accept."""
        value = self._required(key, None)
        if not isinstance(value, np.ndarray) or value.dtype.kind not in kinds:
            raise self._wrong(key, value, "a list of numbers" if "f" in kinds else "a list of whole numbers")
        return value

    def only(self, key: str, *supported: object) -> None:
        """Refuse a setting that would change the arithmetic, unless it is absent or has a supported value."""
        value = self.get(key)
        if value is not None and (isinstance(value, np.ndarray) or value not in supported):
            raise ModelError(f"{self.prefix}{key} = {shown(value)} is not supported")

    def _required(self, key: str, default: Any) -> Any:
        if (value := self.get(key, default)) is None:
            raise ModelError(f"{self.prefix}{key} is missing")
        return value

    def _wrong(self, key: str, value: object, wanted: str) -> ModelError:
        return ModelError(f"{self.prefix}{key} is {shown(value)}, but must be {wanted}")
