"""The options that several commands share, and the reading of demonstrations with them."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

import scil_imitation

if TYPE_CHECKING:
    import pandas as pd

    from scil_imitation import Agent, Demonstrations
    from scil_imitation.data.preprocessing import Padding

_Command = TypeVar("_Command", bound=Callable[..., None])

EXISTING_PATH = click.Path(exists=True, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
PATHS_ARGUMENT = click.argument("paths", nargs=-1, required=True, type=EXISTING_PATH)
FRAME_STACK_OPTION = click.option(
    "--frame-stack", type=click.IntRange(min=1), help="Frames per observation, to show motion."
)


class NumberTuple(click.ParamType):
    """A fixed number of comma-separated numbers.

    Args:
        name: Their comma-separated names, such as "HEIGHT,WIDTH".
        number_type: The type of each number.
    """

    def __init__(self, name: str, number_type: click.ParamType = click.INT) -> None:
        self.name = name
        self._number_type = number_type

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[float, ...]:
        texts = str(value).split(",")
        if len(texts) != len(self.name.split(",")):
            self.fail(f"{value!r} does not have the format {self.name}.", param, ctx)
        return tuple(self._number_type.convert(text, param, ctx) for text in texts)


class _Assignment(click.ParamType):
    """A keyword argument. Its value is JSON, or else text."""

    name = "NAME=VALUE"

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[str, object]:
        name, separator, text = str(value).partition("=")
        if not separator:
            self.fail(f"{value!r} does not have the format {self.name}.", param, ctx)
        return name, _parse_value(text)


def _parse_value(text: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return text


def _split_names(ctx: click.Context, param: click.Parameter, value: str | None) -> list[str] | None:
    return None if value is None else [name.strip() for name in value.split(",")]


_READER_OPTIONS = [
    click.option("--fps", type=float, help="Steps per second. By default, every frame is a step."),
    click.option("--size", type=NumberTuple("HEIGHT,WIDTH"), help="Resize frames to this."),
    click.option(
        "--crop", type=NumberTuple("TOP,LEFT,HEIGHT,WIDTH"), help="Keep this part of each frame."
    ),
    click.option("--grayscale", is_flag=True, default=None, help="Convert frames to gray."),
    click.option(
        "--columns", metavar="NAME,...", callback=_split_names, help="The controls to learn."
    ),
    click.option(
        "--relative",
        metavar="NAME,...",
        callback=_split_names,
        help="The controls to sum over each step. By default, those named like mouse_dx.",
    ),
    click.option(
        "--exclude",
        type=NumberTuple("START,END", click.FLOAT),
        multiple=True,
        help="Seconds of each video to leave out, such as a menu. Repeatable.",
    ),
    click.option(
        "--start-time",
        metavar="TIME",
        callback=lambda _ctx, _param, text: text and _parse_value(text),
        help="The log's time at the first frame: seconds, a date, first_row or creation_time.",
    ),
    click.option("--action-delay", type=float, help="The reaction time to subtract, in seconds."),
    click.option("--time-column", metavar="NAME", help="The log's time column."),
    click.option("--time-unit", metavar="UNIT", help="Its unit: s, ms, us or ns."),
    click.option(
        "--option",
        "assignments",
        type=_Assignment(),
        multiple=True,
        help="Any option of load_demonstrations, with a JSON value. Repeatable.",
    ),
]


def add_reader_options(command: _Command) -> _Command:
    """Add the options of `load_demonstrations` to a command that takes `**reader_options`."""
    for add_option in reversed(_READER_OPTIONS):
        command = add_option(command)
    return command


def read_demonstrations(
    paths: Sequence[Path], reader_options: Mapping[str, object], frame_stack: int | None
) -> "Demonstrations":
    """Load `paths` with the options that the user passed, and stack `frame_stack` frames."""
    demonstrations = scil_imitation.load_demonstrations(paths, **_to_keywords(reader_options))
    return demonstrations if frame_stack is None else _stack_frames(demonstrations, frame_stack)


def read_demonstrations_for_agent(
    paths: Sequence[Path], reader_options: Mapping[str, object], agent: "Agent"
) -> "Demonstrations":
    """Load `paths` as the agent's demonstrations were loaded, unless an option says otherwise."""
    from scil_imitation.data.readers.recordings import find_recordings
    from scil_imitation.space_utils.spaces import merge_by_key

    record = agent.preprocessing
    keywords = _to_keywords(reader_options)
    if record.size is not None and any(map(find_recordings, paths)):
        defaults: dict[str, object] = {
            "size": record.size,
            "crop": record.crop,
            "grayscale": record.grayscale,
        }
        if record.controls:
            columns: dict[str, list[str]] = {}
            for control in record.controls:
                columns.setdefault(control.part, []).append(control.name)
            defaults["columns"] = merge_by_key(columns)
            defaults["allow_unused_columns"] = "columns" not in keywords
            defaults["relative"] = [
                item.name for item in record.controls if item.kind == "relative"
            ]
        if "frame_skip" not in keywords:
            defaults["fps"] = record.step_rate
        keywords = defaults | keywords
    demonstrations = scil_imitation.load_demonstrations(paths, **keywords)
    return _stack_frames(demonstrations, record.frame_stack, record.padding)


def format_table(table: "pd.DataFrame") -> str:
    """Return all rows of `table` as aligned text."""
    return table.to_string(float_format="{:.3f}".format, na_rep="-")


def _to_keywords(reader_options: Mapping[str, object]) -> dict[str, object]:
    keywords = {name: value for name, value in reader_options.items() if value not in (None, ())}
    assignments = keywords.pop("assignments", ())
    assert isinstance(assignments, tuple)
    return keywords | dict(assignments)


def _stack_frames(
    demonstrations: "Demonstrations", depth: int, padding: "Padding" = "zeros"
) -> "Demonstrations":
    """Return stacks of `depth` frames, which some formats have already."""
    current_depth = demonstrations.preprocessing.frame_stack if demonstrations.preprocessing else 1
    if current_depth == depth:
        return demonstrations
    if current_depth > 1:
        raise ValueError(
            f"The demonstrations have stacks of {current_depth} frames, and not of {depth}: for "
            f"Atari-HEAD, pass --option frame_stack={depth}."
        )
    return demonstrations.stack_frames(depth, padding=padding)
