"""The settings in a JSON file or in GGUF metadata, read so that none is passed over unnoticed."""

import dataclasses
import json
import reprlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from jax_nvfp4._base import checks

_MAX_JSON_BYTES = 1 << 28  # the index of a model with a trillion weights has some tens of megabytes

Rule: TypeAlias = "tuple[Any, ...] | Mapping[str, Rule] | Callable[[Settings, str], object]"
"""What a setting may be: one of a tuple's values, an object with a rule per key, or whatever a function accepts."""


def anything(settings: "Settings", key: str) -> None:
    """The rule of a setting that cannot change a result."""


def each(rule: Rule) -> Rule:
    """The rule of a list, or of an object with keys of its author's choice, all of whose items follow `rule`."""

    def check(settings: Settings, key: str) -> None:
        value = settings.get(key)
        if isinstance(value, list):
            items = Settings(settings.file, {str(i): item for i, item in enumerate(value)}, settings.name(key) + ".")
        else:
            items = settings.section(key)
        items.check_rest(dict.fromkeys(items.values, rule))

    return check


@dataclasses.dataclass(frozen=True)
class Settings:
    """One object of a file. A null is as good as absent. It remembers which keys were asked for."""

    file: Path
    values: Mapping[str, Any]
    prefix: str = ""  # where the object lies in the file, for messages
    spelling: Mapping[str, str] = dataclasses.field(default_factory=dict)  # the file's key for one that is asked for
    _asked: set[str] = dataclasses.field(default_factory=set)

    @classmethod
    def read(cls, file: Path) -> "Settings":
        return cls(file, read_json(file))

    def name(self, key: str) -> str:
        return self.prefix + self.spelling.get(key, key)

    def get(self, key: str, default: Any = None) -> Any:
        key = self.spelling.get(key, key)
        self._asked.add(key)
        return default if self.values.get(key) is None else self.values[key]

    def error(self, key: str, rule: str) -> ValueError:
        found = "missing" if self.get(key) is None else reprlib.repr(self.get(key))
        return ValueError(f"{self.file}: {self.name(key)} is {found}; {rule}")

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value <= most or value != int(value):
            raise self.error(key, f"it must be an integer from {least} to {most}")
        return int(value)

    def real(self, key: str, default: float | None = None, *, least: float, most: float) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value <= most:
            raise self.error(key, f"it must be a number from {least:g} to {most:g}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        if self.get(key, default) not in (False, True):
            raise self.error(key, "it must be true or false")
        return bool(self.get(key, default))

    def choice(self, key: str, choices: Collection[Any], default: Any = None) -> Any:
        """The one of `choices` that the setting is. Producers differ in their capitals, so those do not count."""
        value = self.get(key, default)
        for choice in choices:
            if _folded(choice) == _folded(value):
                return choice
        raise self.error(key, f"only {checks.one_of([repr(choice) for choice in choices])} is supported")

    def section(self, key: str) -> "Settings":
        if not isinstance(self.get(key, {}), dict):
            raise self.error(key, "it must be an object")
        return Settings(self.file, self.get(key, {}), self.name(key) + ".")

    def check_rest(self, rules: Mapping[str, Rule], matters: Callable[[str], bool] = lambda key: True) -> None:
        """Holds each key that nobody has asked for to its rule.

        One that has no rule is an error if it `matters`, unless it is switched off: false, zero or empty.
        """
        for key, value in self.values.items():
            if key in self._asked or value is None:
                continue
            rule = rules.get(key)
            if rule is None:
                if value and matters(key):
                    raise self.error(key, "this setting is not supported, and it could change the results")
            elif isinstance(rule, tuple):
                self.choice(key, rule)
            elif isinstance(rule, Mapping):
                self.section(key).check_rest(rule)
            else:
                rule(self, key)


def read_json(file: Path) -> dict[str, Any]:
    """The object in a file; an empty one, if there is no file."""
    if not file.is_file():
        if file.is_symlink():
            raise FileNotFoundError(f"{file} is a link that leads to no file")
        return {}
    if (size := file.stat().st_size) > _MAX_JSON_BYTES:
        raise ValueError(f"{file} has {size} bytes; the limit for a JSON file is {_MAX_JSON_BYTES}")
    data = file.read_bytes()
    refuse_lfs_pointer(file, data)
    try:
        content = json.loads(data)  # from bytes, json recognizes a byte-order mark and UTF-16
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{file} holds a JSON {type(content).__name__} where an object is needed")
    return content


def refuse_lfs_pointer(file: Path, start: bytes) -> None:
    """A clone without Git LFS has a few lines of text in the place of each large file."""
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{file} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def _folded(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value
