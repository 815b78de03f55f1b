"""imitation's `train_adversarial` script, with `SCILGAIL` and `SCILAIRL`.

Example:
    python -m scil_imitation.scripts.train_adversarial gail with seals_cartpole \\
        demonstrations.n_expert_demos=10 algorithm_kwargs.supcon_weight=0.5
"""

import functools
import logging
from pathlib import Path

import sacred
import sacred.commands
from imitation.rewards.reward_nets import RewardNet
from imitation.scripts import train_adversarial as imitation_script
from imitation.scripts.ingredients import demonstrations, environment, policy_evaluation, reward, rl
from imitation.scripts.ingredients import logging as logging_ingredient
from sacred.run import Run
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from scil_imitation.algorithms.adversarial.reward_nets import SCILRewardNet, SCILShapedRewardNet
from scil_imitation.algorithms.adversarial.trainers import SCILAIRL, SCILGAIL
from scil_imitation.algorithms.adversarial.warm_start import get_encoder_kwargs
from scil_imitation.algorithms.ppo import to_ppo
from scil_imitation.policies.checkpoints import load_policy, save_policy
from scil_imitation.scripts import ingredients, results
from scil_imitation.scripts.ingredients import Config, copy_config, get_default_arguments
from scil_imitation.scripts.results import Statistics

# imitation's named configs leave these sections in `algorithm_kwargs`, and its script drops them.
_CONFIG_SECTIONS = ("shared", "airl", "gail")

train_adversarial_ex = sacred.Experiment("train_adversarial", save_git_info=False)
train_adversarial_ex.add_config(
    algorithm_kwargs=get_default_arguments(SCILGAIL, ["gen_algo", "reward_net"])
)
ingredients.inherit_experiment(
    train_adversarial_ex,
    imitation_script.train_adversarial_ex,
    [ingredients.make_policy_ingredient(), ingredients.make_reward_ingredient()],
)


@train_adversarial_ex.command
def gail() -> Statistics:
    """Train SCILGAIL, and write imitation's checkpoints and gen_policy.safetensors."""
    return _train(SCILGAIL)


@train_adversarial_ex.command
def airl() -> Statistics:
    """Train SCILAIRL, and write imitation's checkpoints and gen_policy.safetensors."""
    return _train(SCILAIRL)


@train_adversarial_ex.capture
def _train(
    trainer_class: type[SCILGAIL | SCILAIRL],
    algorithm_kwargs: Config,
    total_timesteps: float,
    checkpoint_interval: float,
    show_config: bool,
    _run: Run,
) -> Statistics:
    """Run one command. `algorithm_kwargs.warm_start` is the path of a policy file."""
    if show_config:
        sacred.commands.print_config(_run)
    arguments = copy_config(algorithm_kwargs)
    for section in _CONFIG_SECTIONS:
        arguments.pop(section, None)
    if arguments["warm_start"] is not None:
        arguments["warm_start"] = load_policy(arguments["warm_start"])
    custom_logger, log_directory = logging_ingredient.setup_logging()
    checkpoint_directory = log_directory / "checkpoints"
    trajectories = demonstrations.get_expert_trajectories()
    with environment.make_venv() as venv:
        reward_net = _make_reward_net(venv, arguments["warm_start"])
        trainer = trainer_class(
            venv=venv,
            demonstrations=trajectories,
            gen_algo=_make_generator(venv, reward_net, arguments["warm_start"]),
            reward_net=reward_net,
            log_dir=log_directory,
            custom_logger=custom_logger,
            **arguments,
        )

        def save_round(round_index: int) -> None:
            if checkpoint_interval > 0 and round_index % checkpoint_interval == 0:
                _save_checkpoint(trainer, checkpoint_directory / f"{round_index:05d}")

        trainer.train(int(total_timesteps), save_round)
        if checkpoint_interval >= 0:
            _save_checkpoint(trainer, checkpoint_directory / "final")
        policy_statistics = policy_evaluation.eval_policy(trainer.policy, trainer.venv_train)
    return results.collect_statistics(policy_statistics, trajectories)


@train_adversarial_ex.capture
def _make_reward_net(
    venv: VecEnv, warm_start: ActorCriticPolicy | None, _config: Config
) -> RewardNet:
    """Return the `reward` ingredient's network, with the defaults that our trainers give theirs."""
    net_class = _config["reward"]["net_cls"]
    net_kwargs = copy_config(_config["reward"]["net_kwargs"])
    rl_kwargs = _config["rl"]["rl_kwargs"]
    if issubclass(net_class, SCILShapedRewardNet) and "gamma" in rl_kwargs:
        net_kwargs.setdefault("discount_factor", rl_kwargs["gamma"])
    if issubclass(net_class, SCILRewardNet | SCILShapedRewardNet):
        net_kwargs = {**get_encoder_kwargs(warm_start), **net_kwargs}
    return reward.make_reward_net(venv, net_kwargs=net_kwargs)


@train_adversarial_ex.capture
def _make_generator(
    venv: VecEnv,
    reward_net: RewardNet,
    warm_start: ActorCriticPolicy | None,
    agent_path: str | None,
    _run: Run,
    _seed: int,
) -> BaseAlgorithm:
    """Return the `rl` ingredient's algorithm or, with a warm start, `to_ppo` with its settings."""
    config = _run.config["rl"]
    relabel_rewards = functools.partial(reward_net.predict_processed, update_stats=False)
    if agent_path is not None:
        return rl.load_rl_algo_from_path(
            agent_path=agent_path, venv=venv, relabel_reward_fn=relabel_rewards
        )
    if warm_start is None or config["rl_cls"] is not PPO:
        policy_config = copy_config(_run.config["policy"])
        return rl.make_rl_algo(venv, policy=policy_config, relabel_reward_fn=relabel_rewards)
    ppo_kwargs = copy_config(config["rl_kwargs"])
    if "rl.rl_kwargs.learning_rate" not in _run.config_modifications.added:
        # imitation's default suits a random policy, and `to_ppo` has its own.
        ppo_kwargs.pop("learning_rate", None)
    step_count = config["batch_size"] // venv.num_envs
    return to_ppo(warm_start, venv, warmup_steps=0, n_steps=step_count, seed=_seed, **ppo_kwargs)


@train_adversarial_ex.capture
def _save_checkpoint(trainer: SCILGAIL | SCILAIRL, directory: Path, _log: logging.Logger) -> None:
    imitation_script.save(trainer, directory)
    if isinstance(trainer.policy, ActorCriticPolicy):
        save = functools.partial(save_policy, trainer.policy)
        results.save_without_pickle(save, directory / "gen_policy.safetensors", _log)


if __name__ == "__main__":
    ingredients.run_command_line(train_adversarial_ex)
