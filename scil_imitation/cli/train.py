"""The `scil train` command."""

import math
import signal
from pathlib import Path
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from stable_baselines3.common.policies import ActorCriticPolicy

    from scil_imitation import SCILBC, Demonstrations

_POLICY_CLASS_NAMES = {"default": "SCILPolicy", "energy": "EnergyPolicy", "flow": "FlowPolicy"}
_EVALUATION_COUNT = 10
_MAX_CHECKPOINT_INTERVAL = 1000
_EMBEDDING_PLOT_STEP_COUNT = 300


@click.command("train")
@PATHS_ARGUMENT
@click.option(
    "-o",
    "--output",
    type=OUTPUT_FILE,
    default="agent.safetensors",
    help="The checkpoint. Plots go to a directory beside it, with the suffix -plots.",
)
@click.option("--epochs", type=click.IntRange(min=1), default=10, help="Passes over the steps.")
@click.option("--batch-size", type=click.IntRange(min=1), default=32, help="Steps per update.")
@click.option(
    "--validation",
    type=click.FloatRange(0, 1, max_open=True),
    default=0.1,
    help="The fraction of the steps to hold out.",
)
@click.option(
    "--policy",
    "policy_name",
    type=click.Choice(list(_POLICY_CLASS_NAMES)),
    default="default",
    help="SCILPolicy, EnergyPolicy or FlowPolicy.",
)
@click.option("--network", default="auto", help="The image network, as in SCILPolicy.")
@click.option("--supcon-weight", type=click.FloatRange(min=0), help="As in SCILBC; 0 is plain BC.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds the split and training.")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
@click.option("--resume", is_flag=True, help="Finish the interrupted run in --output.")
@click.option("--overwrite", is_flag=True, help="Replace an existing --output.")
@add_reader_options
@FRAME_STACK_OPTION
def run_train(
    paths: tuple[Path, ...],
    output: Path,
    epochs: int,
    batch_size: int,
    validation: float,
    policy_name: str,
    network: str,
    supcon_weight: float | None,
    seed: int,
    device: str,
    resume: bool,
    overwrite: bool,
    frame_stack: int | None,
    **reader_options: object,
) -> None:
    """Train an agent on demonstrations with SCILBC.

    Ctrl-C saves a checkpoint. To continue, repeat the command with --resume: the run keeps its
    original length and training settings.
    """
    _check_output(output, resume=resume, overwrite=overwrite)
    import numpy as np
    from imitation.util import logger

    demonstrations = read_demonstrations(paths, reader_options, frame_stack)
    rng = np.random.default_rng(seed)
    held_out = None
    if validation:
        demonstrations, held_out = demonstrations.split(validation, rng)
    plot_directory = output.with_name(f"{output.stem}-plots")
    custom_logger = logger.configure(plot_directory, format_strs=[])
    if resume:
        trainer = scil_imitation.SCILBC.load(
            output,
            demonstrations=demonstrations,
            device=device,
            validation=held_out,
            custom_logger=custom_logger,
        )
    else:
        overrides: dict[str, float] = (
            {} if supcon_weight is None else {"supcon_weight": supcon_weight}
        )
        trainer = scil_imitation.SCILBC(
            observation_space=demonstrations.observation_space,
            action_space=demonstrations.action_space,
            rng=rng,
            policy=_build_policy(policy_name, network, demonstrations, seed),
            demonstrations=demonstrations,
            batch_size=batch_size,
            validation=held_out,
            device=device,
            custom_logger=custom_logger,
            **overrides,  # type: ignore[arg-type]
        )
    click.echo(f"Training on {len(demonstrations)} steps, with {len(held_out or ())} held out.")
    printer = _ValidationPrinter(trainer)
    try:
        if resume:
            trainer.resume(on_batch_end=printer.print_new_rows)
        else:
            interval = math.ceil(epochs * len(demonstrations) / batch_size / _EVALUATION_COUNT)
            trainer.train(
                n_epochs=epochs,
                lr_schedule="cosine",
                on_batch_end=printer.print_new_rows,
                log_interval=interval,
                checkpoint_path=output,
                checkpoint_interval=min(interval, _MAX_CHECKPOINT_INTERVAL),
            )
    except KeyboardInterrupt:
        trainer.save(output)
        click.echo(f"\nSaved {output}. To continue, repeat the command with --resume.", err=True)
        raise click.exceptions.Exit(128 + signal.SIGINT) from None
    printer.print_new_rows()
    if held_out is not None:
        click.echo(f"\n{format_table(scil_imitation.evaluate_offline(trainer.policy, held_out))}\n")
    _save_plots(trainer, demonstrations, plot_directory)
    click.echo(f"The agent is in {output}, and its plots are in {plot_directory}.")


class _ValidationPrinter:
    """Prints the validation metrics of each new row of a trainer's history."""

    def __init__(self, trainer: "SCILBC") -> None:
        self._trainer = trainer
        self._row_count = len(trainer.history)

    def print_new_rows(self) -> None:
        from tqdm import tqdm

        for row in self._trainer.history[self._row_count :]:
            metrics = [f"{key} {row[key]:.3f}" for key in row if key.startswith("validation")]
            if metrics:
                tqdm.write(f"Update {row['updates']}: {', '.join(metrics)}")
        self._row_count = len(self._trainer.history)


def _check_output(output: Path, *, resume: bool, overwrite: bool) -> None:
    if resume and overwrite:
        raise click.UsageError("--resume and --overwrite exclude each other: pass one of them.")
    if resume and not output.exists():
        raise click.UsageError(f"There is no checkpoint {output} to resume: omit --resume.")
    if output.exists() and not (resume or overwrite):
        raise click.UsageError(f"{output} exists: pass --resume, --overwrite or another --output.")


def _build_policy(
    policy_name: str, network: str, demonstrations: "Demonstrations", seed: int
) -> "ActorCriticPolicy":
    import torch as th

    th.manual_seed(seed)
    cls = getattr(scil_imitation, _POLICY_CLASS_NAMES[policy_name])
    return cls(demonstrations.observation_space, demonstrations.action_space, network=network)


def _save_plots(trainer: "SCILBC", demonstrations: "Demonstrations", directory: Path) -> None:
    plots = scil_imitation.plots
    if trainer.history:
        plots.training_curves(trainer).savefig(directory / "curves.png")
    plots.actions(demonstrations, trainer.action_space).savefig(directory / "actions.png")
    if len(demonstrations) > 1:
        figure = plots.embeddings(
            trainer.policy, demonstrations, n_steps=_EMBEDDING_PLOT_STEP_COUNT
        )
        figure.savefig(directory / "embeddings.png")
