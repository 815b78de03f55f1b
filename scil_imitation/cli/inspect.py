"""The `scil inspect` command."""

import datetime
from pathlib import Path

import click

import scil_imitation
from scil_imitation.cli.options import (
    FRAME_STACK_OPTION,
    OUTPUT_FILE,
    PATHS_ARGUMENT,
    add_reader_options,
    format_table,
    read_demonstrations,
)


@click.command("inspect")
@PATHS_ARGUMENT
@click.option(
    "-o",
    "--output",
    type=OUTPUT_FILE,
    default="inspection.png",
    help="The picture of frames with their actions.",
)
@add_reader_options
@FRAME_STACK_OPTION
def run_inspect(
    paths: tuple[Path, ...], output: Path, frame_stack: int | None, **reader_options: object
) -> None:
    """Show what is read from demonstrations, before training on them.

    Each row of the picture shows consecutive steps around a change of one control. If the game
    reacts before the control changes, or much later, correct --start-time.
    """
    from scil_imitation.evaluation.control_statistics import summarize_controls
    from scil_imitation.serialization.container import write_atomically
    from scil_imitation.space_utils.spaces import get_image_subspaces

    demonstrations = read_demonstrations(paths, reader_options, frame_stack)
    click.echo(f"Episodes: {len(demonstrations.episode_ends)}")
    click.echo(f"Steps: {len(demonstrations)}")
    if (preprocessing := demonstrations.preprocessing) and preprocessing.step_rate:
        seconds = len(demonstrations) / preprocessing.step_rate
        duration = datetime.timedelta(seconds=round(seconds))
        click.echo(f"Duration: {duration}, at {preprocessing.step_rate:g} steps per second")
    click.echo(f"Observations: {demonstrations.observation_space}")
    click.echo(f"\n{format_table(summarize_controls(demonstrations))}")
    if get_image_subspaces(demonstrations.observation_space):
        with write_atomically(output) as temporary_path:
            figure = scil_imitation.plots.frames(demonstrations)
            figure.savefig(temporary_path, format=output.suffix[1:] or "png")
        click.echo(f"\nWrote {output}")
