"""Matching the named columns of an input log to the parts of a Dict or Tuple action space."""

import re
from typing import NamedTuple

from gymnasium import spaces

from scil_imitation.space_utils.action_layout import ActionLayout, get_subspaces


class ActionColumns(NamedTuple):
    """The names of the columns of flat actions.

    Attributes:
        names: One lower-case name for each column.
        is_ordered: Whether the user listed the columns, so that their order is valid where the
            names do not identify the parts.
    """

    names: list[str]
    is_ordered: bool


class _Column(NamedTuple):
    position: int
    name: str
    """The column's name without the keys that it has matched so far."""


def match_columns(columns: ActionColumns, space: spaces.Space) -> list[int]:
    """Return the index in `columns.names` of each column of the flattened `space`.

    A column belongs to the Dict key that starts its name, as "stick_x" and "move.stick[0]" do,
    whatever the letter case and punctuation. Outer keys may be omitted where that is unambiguous.
    The other columns go in order to a Tuple's unmatched parts, or to a Dict's only unmatched key.

    Raises:
        ValueError: If the names leave the assignment ambiguous and `columns.is_ordered` is false.
    """
    positions = list(range(len(columns.names)))
    keys = _list_keys(space)
    if not keys or (keys == columns.names and len(keys) == ActionLayout(space).size):
        return positions
    candidates = list(map(_Column, positions, columns.names))
    matched = _match_space(candidates, space, columns.is_ordered)
    if matched is None and not columns.is_ordered:
        raise ValueError(
            f"The log's columns {columns.names} do not match the keys of the action space {space}: "
            "pass columns={key: [column, ...], ...} to load_demonstrations, or rename the columns."
        )
    return matched or positions


def _match_space(columns: list[_Column], space: spaces.Space, is_ordered: bool) -> list[int] | None:
    """Return the positions of `columns` in the order of `space`, or None if they do not fit."""
    if len(columns) != ActionLayout(space).size:
        return None
    parts = get_subspaces(space)
    if not parts:
        if not is_ordered and all(column.name.isdecimal() for column in columns):
            columns = sorted(columns, key=lambda column: int(column.name))
        return [column.position for column in columns]
    groups: dict[object, list[_Column]] = {key: [] for key in parts}
    unmatched = []
    for column in columns:
        match = _find_part(column, space)
        if match is None:
            unmatched.append(column)
        else:
            key, inner_column = match
            groups[key].append(inner_column)
    missing_counts = {key: ActionLayout(parts[key]).size - len(groups[key]) for key in parts}
    if min(missing_counts.values()) < 0:
        return None
    if isinstance(space, spaces.Dict) and sum(map(bool, missing_counts.values())) > 1:
        return None
    positions = []
    for key, missing_count in missing_counts.items():
        group = sorted(groups[key] + unmatched[:missing_count])
        del unmatched[:missing_count]
        matched = _match_space(group, parts[key], is_ordered)
        if matched is None:
            return None
        positions += matched
    return positions


def _find_part(column: _Column, space: spaces.Space) -> tuple[object, _Column] | None:
    """Return the key of the part that `column` names, and the column without that key."""
    parts = get_subspaces(space)
    if isinstance(space, spaces.Dict):
        stripped_names = {key: _strip_key(column.name, key) for key in parts}
        suffixes = {key: name for key, name in stripped_names.items() if name is not None}
        if suffixes:
            longest_key = min(suffixes, key=lambda key: len(suffixes[key]))
            return longest_key, column._replace(name=suffixes[longest_key])
    owners = [
        key
        for key, part in parts.items()
        if any(_strip_key(column.name, inner_key) is not None for inner_key in _list_keys(part))
    ]
    return (owners[0], column) if len(owners) == 1 else None


def _strip_key(name: str, key: object) -> str | None:
    """Return the rest of `name` after `key`, or None if `name` does not start with `key`."""
    characters = re.sub(r"[\W_]", "", str(key).lower()) or str(key)
    prefix = r"[\W_]*".join(map(re.escape, characters))
    # The key ends at punctuation, at an axis letter, or where letters change to digits.
    boundary = r"[\W_]|[xyz]?$" + ("" if characters[-1:].isdecimal() else r"|\d")
    match = re.fullmatch(rf"{prefix}(?={boundary})[\W_]*(.*?)[\W_]*", name)
    return match[1] if match else None


def _list_keys(space: spaces.Space) -> list[object]:
    """Return the keys of all Dict spaces at any depth of `space`."""
    parts = get_subspaces(space)
    own_keys = list(parts) if isinstance(space, spaces.Dict) else []
    return own_keys + [key for part in parts.values() for key in _list_keys(part)]
