"""The keys by which files name this package's classes, so that the classes can move."""

from collections.abc import Callable
from typing import TypeVar

_ClassT = TypeVar("_ClassT", bound=type)

_class_by_key: dict[str, type] = {}
_key_by_class: dict[type, str] = {}


def register(key: str) -> Callable[[_ClassT], _ClassT]:
    """Return a class decorator that registers the class, but not its subclasses, under `key`.

    Files store `key`, so it changes only with a migration.
    """

    def add_class(cls: _ClassT) -> _ClassT:
        _class_by_key[key] = cls
        _key_by_class[cls] = key
        return cls

    return add_class


def get_key(cls: type) -> str | None:
    """Return the key of `cls`, or None if it is not registered."""
    return _key_by_class.get(cls)


def get_class(key: str) -> type:
    """Return the class that is registered under `key`.

    Raises:
        ValueError: If no class has that key.
    """
    if key not in _class_by_key:
        raise ValueError(
            f"The file needs the class with the key {key!r}, which is not one of "
            f"{sorted(_class_by_key)}: upgrade scil_imitation."
        )
    return _class_by_key[key]
