"""Checked access to a model's settings. A setting that would change results is never ignored."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from fusewright.errors import Error, quoted
from fusewright.ir.index import LARGEST_SIZE

T = TypeVar("T")

MAX_LAYERS, MAX_HEAD_SIZE = 1024, 4096
MAX_NUMBER = 1e38
"""A setting must fit float32, in which models compute."""
ORIGINAL_LENGTH = "original_max_position_embeddings"
TEXT = "text_config"
"""The section in which a multimodal model has the settings of its language model."""


class Settings:
    """A JSON object or GGUF's keys. Each getter checks its value, and names the file in an error.

    A setting that is absent or null takes the getter's `default`, and is an error if there is none.
    """

    def __init__(
        self, values: Mapping[str, Any], path: Path, prefix: str = "", names: Mapping[str, str] = {}
    ):
        """`names` holds the file's own name for a setting, where that differs."""
        self.values, self._path, self._prefix, self._names = values, path, prefix, names

    def with_defaults(self, defaults: Mapping[str, Any]) -> Settings:
        return Settings({**defaults, **self.values}, self._path, self._prefix, self._names)

    def with_values(self, values: Mapping[str, Any]) -> Settings:
        return Settings({**self.values, **values}, self._path, self._prefix, self._names)

    def renamed(self, own_names: Mapping[str, str]) -> Settings:
        """Makes each of some usual names stand for the setting that a family has in its place."""
        values = {usual: self.values.get(own) for usual, own in own_names.items()}
        names = {usual: self._names.get(own, own) for usual, own in own_names.items()}
        return Settings(
            {**self.values, **values}, self._path, self._prefix, {**self._names, **names}
        )

    def error(self, name: str, problem: str, hint: str | None = None) -> Error:
        spelled = self._prefix + self._names.get(name, name)
        return Error(f"{self._path}: {spelled} {problem}", hint=hint)

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def _get(self, name: str, default: Any) -> Any:
        value = self.values.get(name)
        if value is None and default is None:
            raise self.error(name, "is missing")
        return default if value is None else value

    def count(self, name: str, default: int | None = None, limit: int = LARGEST_SIZE) -> int:
        value = self._get(name, default)
        if type(value) is not int or value < 1:
            raise self.error(name, f"must be a positive integer, but is {quoted(value)}")
        if value > limit:
            raise self.error(name, f"must be at most {limit}, but is {quoted(value)}")
        return value

    def optional_count(self, name: str, limit: int = LARGEST_SIZE) -> int:
        """0 if the setting is absent, null or 0."""
        value = self._get(name, 0)
        return 0 if type(value) is int and not value else self.count(name, limit=limit)

    def numbers(self, name: str, length: int, default: float | None = None) -> list[float]:
        values = self._get(name, None if default is None else [default] * length)
        if not isinstance(values, list):
            raise self.error(name, "must be a list of numbers")
        if len(values) != length:
            raise self.error(name, f"must have {length} entries, but has {len(values)}")
        return [self.with_values({name: x}).number(name) for x in values]

    def listed(
        self, name: str, kind: type[T], default: list[T] | None = None, length: int | None = None
    ) -> list[T]:
        values = self._get(name, default)
        if not isinstance(values, list) or set(map(type, values)) - {kind}:
            raise self.error(name, f"must be a list of {kind.__name__}")
        if length not in (None, len(values)):
            raise self.error(name, f"must have {length} entries, but has {len(values)}")
        return values

    def number(self, name: str, default: float | None = None) -> float:
        value = self._get(name, default)
        if type(value) not in (int, float) or not value >= 0:
            raise self.error(name, f"must be a number, not negative, but is {quoted(value)}")
        if value > MAX_NUMBER:
            raise self.error(name, f"must be at most {MAX_NUMBER}, but is {quoted(value)}")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self._get(name, default)
        if not isinstance(value, bool):
            raise self.error(name, f"must be true or false, but is {quoted(value)}")
        return value

    def section(self, name: str) -> Settings:
        value = self._get(name, {})
        if not isinstance(value, dict):
            raise self.error(name, f"must be an object, but is {quoted(value)}")
        return Settings(value, self._path, f"{self._prefix}{name}.")

    def choice(self, name: str, supported: list[str], default: str | None = None) -> str:
        value = self._get(name, default)
        if (plain := str(value).strip().lower()) not in supported:
            hint = f"fusewright supports {', '.join(supported)}"
            raise self.error(name, f"is {quoted(value)}, which is not supported", hint)
        return plain

    def pattern(self, name: str, source: str) -> re.Pattern[str]:
        """A regular expression that the setting holds."""
        try:
            return re.compile(source)
        except (re.error, RecursionError, OverflowError) as error:
            problem = f"holds {quoted(source)}, which is no regular expression: {error}"
            raise self.error(name, problem) from None

    def refuse(self, name: str, harmless: Any = None, hint: str | None = None) -> None:
        """Raises an error if an unsupported setting has any value but `harmless`."""
        if self.values.get(name) not in (None, harmless):
            raise self.error(name, "is not supported", hint)
