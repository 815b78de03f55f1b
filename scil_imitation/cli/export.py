"""The `scil export` command."""

import logging
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import click

import scil_imitation
from scil_imitation.cli.options import EXISTING_FILE, OUTPUT_FILE, NumberTuple

if TYPE_CHECKING:
    from scil_imitation.inference.agent import ColorOrder


@click.command("export")
@click.argument("checkpoint", type=EXISTING_FILE)
@click.option("-o", "--output", type=OUTPUT_FILE, help="By default, CHECKPOINT with suffix .onnx.")
@click.option(
    "--color-order",
    type=click.Choice(["rgb", "bgr", "rgba", "bgra"], case_sensitive=False),
    default="rgb",
    help="The channels of the game's frames.",
)
@click.option(
    "--frame-size",
    type=NumberTuple("HEIGHT,WIDTH"),
    help="The size of the game's frames, if it is not that of the captures.",
)
@click.option("--deterministic", is_flag=True, help="Take the mode instead of sampling.")
def run_export(
    checkpoint: Path,
    output: Path | None,
    color_order: "ColorOrder",
    frame_size: tuple[int, int] | None,
    deterministic: bool,
) -> None:
    """Write an ONNX model that maps raw frames to controls.

    Its inputs are `frame` and `state`, and its outputs `controls` and `next_state`. An episode
    starts from a state of zeros.
    """
    output = output or checkpoint.with_suffix(".onnx")
    if output.exists() and output.samefile(checkpoint):
        raise ValueError(f"--output {output} is the checkpoint itself: pass another path.")
    agent = scil_imitation.load_agent(checkpoint, color_order=color_order)
    # torch's exporter warns about its own internals, and about operators of torchvision.
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        scil_imitation.export_onnx(
            agent, output, deterministic=deterministic, frame_size=frame_size
        )
    rate = f", at {agent.step_rate:g} steps per second" if agent.step_rate else ""
    click.echo(f"Wrote {output}, with the controls {', '.join(agent.control_names)}{rate}.")
