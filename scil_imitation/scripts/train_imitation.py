"""imitation's `train_imitation` script, with `SCILBC` and `SCILDAgger`.

Example:
    python -m scil_imitation.scripts.train_imitation bc with seals_cartpole \\
        demonstrations.n_expert_demos=10 bc.supcon_weight=0.5
"""

import logging
from collections.abc import Sequence

import numpy as np
import sacred
from imitation.data import serialize, types
from imitation.scripts.ingredients import demonstrations, environment, expert, policy_evaluation
from imitation.scripts.ingredients import logging as logging_ingredient
from imitation.scripts.ingredients import policy as imitation_policy
from imitation.scripts.train_imitation import train_imitation_ex as imitation_experiment
from imitation.util import util
from imitation.util.logger import HierarchicalLogger
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from scil_imitation.algorithms.bc import SCILBC
from scil_imitation.algorithms.dagger import episodes
from scil_imitation.algorithms.dagger.trainer import SCILDAgger
from scil_imitation.policies.actor_critic import SCILPolicy
from scil_imitation.policies.checkpoints import load_policy
from scil_imitation.scripts import ingredients, results
from scil_imitation.scripts.ingredients import Config, copy_config, get_default_arguments
from scil_imitation.scripts.results import Statistics

# The lengths of training in imitation's script.
_DEFAULT_BC_LENGTH = {"n_batches": 50_000}
_DEFAULT_DAGGER_ROUND_LENGTH = {"n_epochs": 4}

policy_ingredient = ingredients.make_policy_ingredient()
bc_ingredient = sacred.Ingredient("bc", ingredients=[policy_ingredient], save_git_info=False)
bc_ingredient.add_config(
    agent_path=None,
    train_kwargs=get_default_arguments(SCILBC.train, ["log_rollouts_venv"]),
    **get_default_arguments(SCILBC, ["policy", "demonstrations", "custom_logger"]),
)


@bc_ingredient.capture
def _accept_nested_settings(
    optimizer_kwargs: object, train_kwargs: object, n_bins: object, mirror_actions: object
) -> None:
    """Make Sacred accept new keys in these dicts, which it does only for captured parameters."""


train_imitation_ex = sacred.Experiment("train_imitation", save_git_info=False)
ingredients.inherit_experiment(
    train_imitation_ex, imitation_experiment, [bc_ingredient, policy_ingredient]
)


@train_imitation_ex.command
def bc(bc: Config, _log: logging.Logger) -> Statistics:
    """Train SCILBC, and write final.safetensors and imitation's final.th to the log directory."""
    custom_logger, log_directory = logging_ingredient.setup_logging()
    trajectories = demonstrations.get_expert_trajectories()
    with environment.make_venv() as venv:
        trainer = _make_bc_trainer(venv, trajectories, custom_logger)
        trainer.train(**_get_train_arguments(bc, venv, _DEFAULT_BC_LENGTH))
        util.save_policy(trainer.policy, log_directory / "final.th")
        results.save_without_pickle(trainer.save, log_directory / "final.safetensors", _log)
        policy_statistics = policy_evaluation.eval_policy(trainer.policy, venv)
    return results.collect_statistics(policy_statistics, trajectories)


@train_imitation_ex.command
def dagger(
    bc: Config, dagger: Config, _rnd: np.random.Generator, _log: logging.Logger
) -> Statistics:
    """Train SCILDAgger, and write final.safetensors and the checkpoints in scratch/."""
    custom_logger, log_directory = logging_ingredient.setup_logging()
    trajectories = None
    if dagger["use_offline_rollouts"]:
        trajectories = demonstrations.get_expert_trajectories()
    with environment.make_venv() as venv:
        bc_trainer = _make_bc_trainer(venv, None, custom_logger)
        trainer = SCILDAgger(
            venv=venv,
            scratch_dir=log_directory / "scratch",
            expert_trajs=trajectories,
            expert_policy=expert.get_expert_policy(venv),
            custom_logger=custom_logger,
            bc_trainer=bc_trainer,
            beta_schedule=dagger["beta_schedule"],
            rng=_rnd,
        )
        round_arguments = {
            name: dagger[name]
            for name in ("rollout_round_min_episodes", "rollout_round_min_timesteps")
            if dagger.get(name) is not None
        }
        trainer.train(
            int(dagger["total_timesteps"]),
            bc_train_kwargs=dict(_get_train_arguments(bc, venv, _DEFAULT_DAGGER_ROUND_LENGTH)),
            **round_arguments,
        )
        trainer.save_trainer()
        results.save_without_pickle(bc_trainer.save, log_directory / "final.safetensors", _log)
        policy_statistics = policy_evaluation.eval_policy(bc_trainer.policy, venv)
    return results.collect_statistics(policy_statistics, _read_dagger_trajectories(trainer))


@train_imitation_ex.capture
def _make_bc_trainer(
    venv: VecEnv,
    trajectories: Sequence[types.Trajectory] | None,
    custom_logger: HierarchicalLogger,
    bc: Config,
    policy: Config,
    _rnd: np.random.Generator,
) -> SCILBC:
    arguments = copy_config(bc)
    del arguments["train_kwargs"]
    agent_path = arguments.pop("agent_path")
    return SCILBC(
        observation_space=venv.observation_space,
        action_space=venv.action_space,
        policy=_make_policy(venv, policy) if agent_path is None else load_policy(agent_path),
        demonstrations=trajectories,
        custom_logger=custom_logger,
        rng=_rnd,
        **arguments,
    )


def _make_policy(venv: VecEnv, config: Config) -> ActorCriticPolicy:
    if not issubclass(config["policy_cls"], SCILPolicy):
        # SB3's own policies need the channels-first images that its algorithms give them.
        venv = BaseAlgorithm._wrap_env(venv)
    return imitation_policy.make_policy(venv, policy_kwargs=copy_config(config["policy_kwargs"]))


def _get_train_arguments(bc: Config, venv: VecEnv, default_length: Config) -> Config:
    """Return the arguments of `SCILBC.train`, with `default_length` if the config sets none."""
    arguments = {"log_rollouts_venv": venv, **copy_config(bc["train_kwargs"])}
    if arguments["n_epochs"] is None and arguments["n_batches"] is None:
        arguments.update(default_length)
    return arguments


def _read_dagger_trajectories(trainer: SCILDAgger) -> list[types.Trajectory]:
    """Return the collected episodes that are in imitation's format, which holds their rewards."""
    trajectories: list[types.Trajectory] = []
    for round_index in range(trainer.round_num):
        directory = episodes.get_round_directory(trainer.scratch_dir, round_index)
        for path in episodes.list_episode_paths(directory):
            if path.is_dir():
                trajectories.extend(serialize.load(path))
    return trajectories


if __name__ == "__main__":
    ingredients.run_command_line(train_imitation_ex)
