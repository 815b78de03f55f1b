"""The `scil evaluate` command."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

import click

import scil_imitation
from scil_imitation.cli.options import (
    EXISTING_FILE,
    EXISTING_PATH,
    OUTPUT_FILE,
    add_reader_options,
    format_table,
    read_demonstrations_for_agent,
)

if TYPE_CHECKING:
    from scil_imitation import Agent


@click.command("evaluate")
@click.argument("checkpoint", type=EXISTING_FILE)
@click.argument("paths", nargs=-1, type=EXISTING_PATH)
@click.option("--env", "env_id", help="A gymnasium ID. MODULE:ID imports MODULE first.")
@click.option("--episodes", type=click.IntRange(min=1), default=10, help="With --env.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="With --env.")
@click.option("--video", type=OUTPUT_FILE, help="With --env: an .mp4 file for one episode.")
@click.option(
    "--deterministic/--sample",
    default=None,
    help="Take the mode, or sample. By default, the mode offline and samples with --env.",
)
@add_reader_options
def run_evaluate(
    checkpoint: Path,
    paths: tuple[Path, ...],
    env_id: str | None,
    episodes: int,
    seed: int,
    video: Path | None,
    deterministic: bool | None,
    **reader_options: object,
) -> None:
    """Score an agent offline on PATHS, or in an environment.

    Pass demonstrations that it was not trained on. Their size, crop, color, step rate, frame stack
    and controls default to the agent's.
    """
    if not paths and env_id is None:
        raise click.UsageError("There is nothing to evaluate on: pass PATHS or --env.")
    if video is not None and env_id is None:
        raise click.UsageError("--video records an environment: pass --env.")
    agent = scil_imitation.load_agent(checkpoint, device="auto")
    if paths:
        demonstrations = read_demonstrations_for_agent(paths, reader_options, agent)
        metrics = scil_imitation.evaluate_offline(
            agent.policy, demonstrations, deterministic=deterministic is not False
        )
        click.echo(format_table(metrics))
    if env_id is not None:
        _print_returns(agent, env_id, episodes, seed, video, deterministic=bool(deterministic))


def _print_returns(
    agent: "Agent",
    env_id: str,
    episode_count: int,
    seed: int,
    video: Path | None,
    *,
    deterministic: bool,
) -> None:
    import gymnasium as gym
    from stable_baselines3.common.utils import set_random_seed

    from scil_imitation.inference.env_predictor import EnvPredictor

    try:
        env = gym.make(env_id, render_mode="rgb_array") if video else gym.make(env_id)
    except gym.error.Error as error:
        raise ValueError(f"--env {env_id} cannot be created: {error}") from error
    set_random_seed(seed)
    with contextlib.closing(env):
        result = scil_imitation.evaluate(
            EnvPredictor(agent, env),
            env,
            episode_count,
            deterministic=deterministic,
            seed=seed,
            video=video,
        )
    click.echo(f"Mean return: {result}")
