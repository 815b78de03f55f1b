"""Timing cases for discriminator updates and DAgger rounds, against imitation's trainers."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from imitation.algorithms.adversarial.airl import AIRL
from imitation.algorithms.adversarial.common import AdversarialTrainer
from imitation.algorithms.adversarial.gail import GAIL
from imitation.algorithms.bc import BC
from imitation.algorithms.dagger import SimpleDAggerTrainer
from imitation.policies.base import ZeroPolicy
from imitation.rewards.reward_nets import BasicRewardNet, CnnRewardNet, RewardNet
from imitation.util import logger
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from benchmarks.timing import synthetic
from benchmarks.timing.runner import TimingCase, Workload, WorkloadPair
from benchmarks.timing.synthetic import DISCRETE_ACTIONS, RGB_SHAPE, STACK_SHAPE, NoiseEnv, Shape
from scil_imitation import (
    SCILAIRL,
    SCILBC,
    SCILGAIL,
    SCILDAgger,
    SCILRewardNet,
    SCILShapedRewardNet,
)

_TrainerClass = Callable[..., AdversarialTrainer]
# The baseline trainer, this library's trainer and the reward network factory.
_DISCRIMINATORS: dict[str, tuple[_TrainerClass, _TrainerClass, Callable[..., RewardNet]]] = {
    "Nature": (GAIL, SCILGAIL, partial(SCILRewardNet, features_extractor=NatureCNN)),
    "Shaped Nature": (AIRL, SCILAIRL, partial(SCILShapedRewardNet, features_extractor=NatureCNN)),
    "`CnnRewardNet`": (GAIL, SCILGAIL, partial(CnnRewardNet, hwc_format=False)),
    "`BasicRewardNet`": (GAIL, SCILGAIL, BasicRewardNet),
}


def _prepare_discriminators(name: str, shape: Shape, batch_size: int) -> WorkloadPair:
    baseline_class, scil_class, make_reward_net = _DISCRIMINATORS[name]
    reward_net = make_reward_net(synthetic.make_observation_space(shape), DISCRETE_ACTIONS)

    def make_workload(trainer_class: _TrainerClass) -> Workload:
        venv = DummyVecEnv([lambda: NoiseEnv(shape)])
        policy = "CnnPolicy" if len(shape) > 1 else "MlpPolicy"
        trainer = trainer_class(
            demonstrations=synthetic.make_trajectories(shape, 1024),
            demo_batch_size=batch_size,
            venv=venv,
            gen_algo=PPO(policy, venv, n_steps=128, n_epochs=1),
            reward_net=copy.deepcopy(reward_net),
            custom_logger=logger.configure(format_strs=[]),
        )
        trainer.train_gen()
        return trainer.train_disc

    return make_workload(baseline_class), make_workload(scil_class)


def generate_discriminator_cases() -> Iterator[TimingCase]:
    """One `train_disc` with the same network; ours includes SupCon. "Nature" is `SCILRewardNet`
    with SB3's `NatureCNN`."""
    for name, shape, batch_size in [
        ("Nature", STACK_SHAPE, 128),
        ("Nature", RGB_SHAPE, 48),
        ("Shaped Nature", STACK_SHAPE, 128),
        ("`CnnRewardNet`", RGB_SHAPE, 32),
        ("`BasicRewardNet`", (8,), 32),
        ("`BasicRewardNet`", (8,), 1024),
    ]:
        yield TimingCase(
            f"{name}, {synthetic.format_shape(shape)}, batch {batch_size}",
            f"`{_DISCRIMINATORS[name][0].__name__}`",
            partial(_prepare_discriminators, name, shape, batch_size),
        )


def _run_dagger(
    dagger_class: type[SimpleDAggerTrainer], bc_class: type[BC], round_count: int
) -> None:
    venv = VecFrameStack(DummyVecEnv([lambda: NoiseEnv((1, 44, 44))]), 4, "first")
    rng = np.random.default_rng(0)
    custom_logger = logger.configure(format_strs=[])
    bc_trainer = bc_class(
        observation_space=venv.observation_space,
        action_space=DISCRETE_ACTIONS,
        policy=synthetic.make_sb3_policy(venv.observation_space, DISCRETE_ACTIONS),
        rng=rng,
        custom_logger=custom_logger,
    )
    with tempfile.TemporaryDirectory() as scratch_directory:
        trainer = dagger_class(
            venv=venv,
            scratch_dir=scratch_directory,
            expert_policy=ZeroPolicy(venv.observation_space, DISCRETE_ACTIONS),
            bc_trainer=bc_trainer,
            rng=rng,
            custom_logger=custom_logger,
        )
        trainer.train(
            NoiseEnv.episode_length * round_count,
            rollout_round_min_episodes=1,
            rollout_round_min_timesteps=1,
            bc_train_kwargs={"n_batches": 1, "progress_bar": False, "log_rollouts_venv": None},
        )


def generate_dagger_cases() -> Iterator[TimingCase]:
    """Rounds of 128 steps of 4x44x44 with the same policy and one update each, which measures
    collecting, saving and loading a round."""

    def prepare(round_count: int) -> WorkloadPair:
        return (
            partial(_run_dagger, SimpleDAggerTrainer, BC, round_count),
            partial(_run_dagger, SCILDAgger, SCILBC, round_count),
        )

    for round_count in (2, 8):
        name = f"One of {round_count} rounds"
        yield TimingCase(name, "`SimpleDAggerTrainer`", partial(prepare, round_count), round_count)
