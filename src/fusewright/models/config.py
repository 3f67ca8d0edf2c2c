"""Checked access to a config.json. A setting that would change results is never ignored."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusewright.errors import Error


class Settings:
    def __init__(self, values: Mapping[str, Any], path: Path, prefix: str = ""):
        self._values, self._path, self._prefix = values, path, prefix

    def error(self, name: str, problem: str, hint: str | None = None) -> Error:
        return Error(f"{self._path}: {self._prefix}{name} {problem}", hint=hint)

    def _get(self, name: str, default: Any) -> Any:
        value = self._values.get(name)
        if value is None and default is None:
            raise self.error(name, "is missing")
        return default if value is None else value

    def count(self, name: str, default: int | None = None) -> int:
        value = self._get(name, default)
        if type(value) is not int or value < 1:
            raise self.error(name, f"must be a positive integer, but is {value!r}")
        return value

    def number(self, name: str, default: float) -> float:
        value = self._get(name, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.error(name, f"must be a number, not negative, but is {value!r}")
        return float(value)

    def flag(self, name: str) -> bool:
        value = self._get(name, False)
        if not isinstance(value, bool):
            raise self.error(name, f"must be true or false, but is {value!r}")
        return value

    def section(self, name: str) -> Settings:
        value = self._get(name, {})
        if not isinstance(value, dict):
            raise self.error(name, f"must be an object, but is {value!r}")
        return Settings(value, self._path, f"{self._prefix}{name}.")

    def choice(self, name: str, supported: list[str], default: str | None = None) -> str:
        value = self._get(name, default)
        if (plain := str(value).strip().lower()) not in supported:
            hint = f"fusewright supports {', '.join(supported)}"
            raise self.error(name, f"is {value!r}, which is not supported", hint)
        return plain

    def refuse(self, name: str, harmless: Any = None, hint: str | None = None) -> None:
        if self._values.get(name) not in (None, harmless):
            raise self.error(name, "is not supported", hint)
