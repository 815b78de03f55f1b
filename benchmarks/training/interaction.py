"""Training for GAIL, AIRL and DAgger, where one sample is one environment step."""

import tempfile
from typing import Any

import datasets
import numpy as np
from imitation.algorithms.adversarial.airl import AIRL
from imitation.algorithms.adversarial.gail import GAIL
from imitation.rewards import reward_nets
from imitation.util import logger
from imitation.util.networks import RunningNorm
from sacred import Ingredient
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import VecEnv

from benchmarks.environments.toy import ScriptedExpert
from benchmarks.methods import METHODS
from benchmarks.training.cloning import make_trainer_factory
from benchmarks.training.job import TrainingJob, TrainingResult
from benchmarks.type_aliases import Kwargs
from scil_imitation import SCILBC, Demonstrations, SCILRewardNet, SCILShapedRewardNet
from scil_imitation.space_utils.spaces import is_image_space

interaction = Ingredient("interaction", save_git_info=False)
interaction.add_config(
    # Few episodes, as is standard for GAIL. With many, BC alone solves these tasks.
    episodes={"cartpole": 4, "pendulum": 4, "catch": 10},
    discount={"cartpole": 0.95, "pendulum": 0.9, "catch": 0.5},
    ppo={
        "states": {
            "n_steps": 50,
            "batch_size": 125,
            "n_epochs": 5,
            "learning_rate": 3e-3,
            "ent_coef": 0.0,
        },
        "pixels": {
            "n_steps": 50,
            "batch_size": 125,
            "n_epochs": 3,
            "learning_rate": 1e-3,
            "ent_coef": 0.1,
        },
    },
    # With a lower entropy coefficient, imitation's AIRL stops exploring before it learns.
    ppo_for_airl={"states": {"ent_coef": 0.2}, "pixels": {"ent_coef": 0.3}},
    discriminator={
        "states": {"demo_batch_size": 128, "n_disc_updates_per_round": 16},
        "pixels": {"demo_batch_size": 128, "n_disc_updates_per_round": 4},
    },
    cloning_batches=2000,
    dagger_round_steps=440,
    curve_points=10,
)


@interaction.capture
def train_adversarial(
    job: TrainingJob,
    venv: VecEnv,
    demonstrations: Demonstrations,
    episodes: dict[str, int],
    discount: dict[str, float],
    ppo: dict[str, dict[str, Any]],
    ppo_for_airl: dict[str, Kwargs],
    discriminator: dict[str, Kwargs],
    cloning_batches: int,
    curve_points: int,
) -> TrainingResult:
    """Train a GAIL or AIRL method. All variants of an algorithm share networks and settings.

    Sacred supplies the arguments after `demonstrations` from the `interaction` config.
    """
    trainer_class = METHODS[job.method].trainer_class
    is_airl = issubclass(trainer_class, AIRL)
    is_image = is_image_space(venv.observation_space)
    modality = "pixels" if is_image else "states"
    kwargs = {**discriminator[modality], **METHODS[job.method].kwargs, **job.overrides}
    demonstrations = demonstrations.select(np.arange(episodes[job.task.name]))
    custom_logger = logger.configure(format_strs=[])
    gamma = discount[job.task.name]
    ppo_kwargs = dict(ppo[modality])
    if is_airl:
        ppo_kwargs.update(ppo_for_airl[modality])
    job.curve.start()
    generator = PPO("CnnPolicy" if is_image else "MlpPolicy", venv, gamma=gamma, **ppo_kwargs)
    if kwargs.pop("warm_start", False):
        bc_trainer = SCILBC(
            observation_space=venv.observation_space,
            action_space=venv.action_space,
            policy=generator.policy,
            demonstrations=demonstrations,
            rng=np.random.default_rng(job.seed),
            # Keeps the effect of the warm start separate from that of SupCon.
            supcon_weight=0,
            custom_logger=custom_logger,
        )
        bc_trainer.train(n_batches=cloning_batches, progress_bar=False)
        kwargs["warm_start"] = bc_trainer.policy
    trainer = trainer_class(
        demonstrations=list(demonstrations) if trainer_class in (GAIL, AIRL) else demonstrations,
        venv=venv,
        gen_algo=generator,
        reward_net=_make_reward_net(venv, demonstrations, is_airl, gamma),
        custom_logger=custom_logger,
        **kwargs,
    )
    round_steps = trainer.gen_train_timesteps
    n_rounds = max(1, job.n_samples // round_steps)
    curve_rounds = np.linspace(0, n_rounds, curve_points + 1).astype(int)[:-1]

    def record_curve_point(round_count: int) -> None:
        if round_count in curve_rounds:
            job.curve.record_policy(round_count * round_steps, trainer.policy)

    record_curve_point(0)
    trainer.train(n_rounds * round_steps, lambda round_index: record_curve_point(round_index + 1))
    return TrainingResult(trainer.policy, n_rounds * round_steps, len(demonstrations))


def _make_reward_net(
    venv: VecEnv, demonstrations: Demonstrations, is_shaped: bool, discount: float
) -> reward_nets.RewardNet:
    """Return imitation's reward network for states, and this library's for images.

    imitation's `CnnRewardNet` discards spatial position, so the baselines do not use it either.
    """
    spaces = (venv.observation_space, venv.action_space)
    if not is_image_space(venv.observation_space):
        if is_shaped:
            return reward_nets.BasicShapedRewardNet(
                *spaces, discount_factor=discount, normalize_input_layer=RunningNorm
            )
        return reward_nets.BasicRewardNet(*spaces, normalize_input_layer=RunningNorm)
    reward_net = (
        SCILShapedRewardNet(*spaces, NatureCNN, discount_factor=discount)
        if is_shaped
        else SCILRewardNet(*spaces, NatureCNN)
    )
    reward_net.fit(demonstrations)
    return reward_net


@interaction.capture
def train_dagger(job: TrainingJob, venv: VecEnv, dagger_round_steps: int) -> TrainingResult:
    """Train a DAgger method against the task's scripted expert, which labels every step."""
    datasets.disable_progress_bars()
    method = METHODS[job.method]
    bc_method = str(method.kwargs["bc_trainer"])
    job.curve.start()
    build_trainer = make_trainer_factory(
        bc_method, venv, None, job.seed, job.overrides, job.n_samples
    )
    bc_trainer = build_trainer()
    with tempfile.TemporaryDirectory() as scratch_directory:
        trainer = method.trainer_class(
            venv=venv,
            scratch_dir=scratch_directory,
            expert_policy=ScriptedExpert(job.task.name, venv.observation_space, venv.action_space),
            bc_trainer=bc_trainer,
            rng=np.random.default_rng(job.seed),
            custom_logger=bc_trainer.logger,
        )
        for round_index in range(max(1, job.n_samples // dagger_round_steps)):
            job.curve.record_policy(round_index * dagger_round_steps, trainer.policy)
            trainer.train(
                1,
                rollout_round_min_episodes=1,
                rollout_round_min_timesteps=dagger_round_steps,
                bc_train_kwargs={"progress_bar": False, "log_rollouts_venv": None},
            )
    n_steps = trainer.round_num * dagger_round_steps
    return TrainingResult(trainer.policy, n_steps, n_steps)
