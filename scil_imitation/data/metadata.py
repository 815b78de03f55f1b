"""What a recording states about its observations and actions."""

import dataclasses
from collections.abc import Mapping

from gymnasium import spaces

from scil_imitation.data.preprocessing import Preprocessing
from scil_imitation.serialization.space_descriptions import build_space, describe_space
from scil_imitation.space_utils.action_columns import ActionColumns

_SPACE_FIELDS = ("action_space", "default_action_space", "default_observation_space")


@dataclasses.dataclass(frozen=True)
class Metadata:
    """The description that travels with the episodes of `Demonstrations`.

    Attributes:
        action_space: The space that the actions were recorded in. A trainer must use the same.
        action_columns: The names of the columns of flat actions, if they came from an input log.
        preprocessing: How raw frames and inputs became the observations and actions.
        default_action_space: A space of the actions, which a trainer may replace with another.
        default_observation_space: A space of the observations, before any frame stacking.
    """

    action_space: spaces.Space | None = None
    action_columns: ActionColumns | None = None
    preprocessing: Preprocessing | None = None
    default_action_space: spaces.Space | None = None
    default_observation_space: spaces.Space | None = None

    def to_dict(self) -> dict[str, object]:
        """Return the metadata as JSON data."""
        stated_spaces = {name: getattr(self, name) for name in _SPACE_FIELDS}
        return {
            "action_columns": self.action_columns and self.action_columns._asdict(),
            "preprocessing": self.preprocessing and self.preprocessing.to_dict(),
        } | {
            name: None if space is None else describe_space(space)
            for name, space in stated_spaces.items()
        }

    @classmethod
    def from_dict(cls, description: Mapping[str, Mapping[str, object] | None]) -> "Metadata":
        """Invert `to_dict`. Every key is optional."""
        fields = {name: value for name, value in description.items() if value}
        stated_spaces = {name: build_space(fields[name]) for name in fields.keys() & _SPACE_FIELDS}
        columns = fields.get("action_columns")
        preprocessing = fields.get("preprocessing")
        return cls(
            action_columns=ActionColumns(**columns) if columns else None,  # type: ignore[arg-type]
            preprocessing=Preprocessing.from_dict(preprocessing) if preprocessing else None,
            **stated_spaces,
        )

    def merge(self, other: "Metadata", source_name: str | None) -> "Metadata":
        """Return the metadata after appending the episodes of `other`, from `source_name`.

        Raises:
            ValueError: If the action spaces, action columns or preprocessing conflict.
        """
        action_space = other.action_space if self.action_space is None else self.action_space
        if other.action_space not in (None, action_space):
            raise ValueError(
                f"{source_name} has actions from {other.action_space}, but earlier files from "
                f"{action_space}: use a separate directory for each environment."
            )
        columns = self.action_columns or other.action_columns
        if columns and other.action_columns and other.action_columns.names != columns.names:
            raise ValueError(
                f"{source_name} has the action columns {other.action_columns.names}, but earlier "
                f"files have {columns.names}: load all videos with the same columns=[...]."
            )
        preprocessing = self.preprocessing or other.preprocessing
        if self.preprocessing and other.preprocessing:
            try:
                preprocessing = self.preprocessing.merge(other.preprocessing)
            except ValueError as error:
                raise ValueError(f"{source_name}: {error}") from None
        return Metadata(
            action_space,
            columns,
            preprocessing,
            _merge_defaults(self.default_action_space, other.default_action_space),
            _merge_defaults(self.default_observation_space, other.default_observation_space),
        )


def _merge_defaults(first: spaces.Space | None, second: spaces.Space | None) -> spaces.Space | None:
    """Return the only space that is stated, or None if two differ."""
    if first is None:
        return second
    return first if second is None or first == second else None
