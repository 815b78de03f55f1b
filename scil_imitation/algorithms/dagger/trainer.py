"""DAgger that reads each round's demonstrations once, and saves without pickles."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from imitation.algorithms import dagger
from imitation.data import types
from imitation.util.logger import HierarchicalLogger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv

from scil_imitation.algorithms.bc import SCILBC
from scil_imitation.algorithms.dagger import checkpoints, pickle_reader
from scil_imitation.algorithms.dagger.collector import EpisodeCollector
from scil_imitation.algorithms.dagger.episodes import EpisodeStore
from scil_imitation.policies import checkpoints as policy_checkpoints
from scil_imitation.policies.flow import FlowPolicy
from scil_imitation.serialization import container, inert_pickle
from scil_imitation.space_utils.action_layout import is_composite_space
from scil_imitation.training import distributed
from scil_imitation.type_aliases import PathLike
from scil_imitation.utils.argument_checks import require_count

_LATEST_CHECKPOINT = "checkpoint-latest.safetensors"
_LATEST_PICKLE = "checkpoint-latest.pt"


class SCILDAgger(dagger.SimpleDAggerTrainer):
    """imitation's `SimpleDAggerTrainer` for a `SCILBC`, with the same arguments and files.

    The base class stores every frame of a stack as int64, and copies all rounds for each new one.
    This class appends only the new round's frames, and stores each frame once. It also accepts
    Dict observations, whose episodes it writes with `Demonstrations.save`.

    Args:
        bc_trainer: The trainer of the policy. Its action space must not be a Dict or a Tuple.
        expert_trajs: Demonstrations to add to the first round.
        **kwargs: The other arguments of `SimpleDAggerTrainer`.
    """

    bc_trainer: SCILBC

    def __init__(
        self,
        *,
        bc_trainer: SCILBC,
        expert_trajs: Sequence[types.Trajectory] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(bc_trainer, SCILBC):
            raise ValueError(f"bc_trainer is a {type(bc_trainer).__name__}: pass a SCILBC.")
        if is_composite_space(bc_trainer.action_space):
            raise ValueError(
                f"bc_trainer has the action space {bc_trainer.action_space}, but DAgger needs a "
                "Discrete, MultiDiscrete, MultiBinary or Box space: flatten the actions."
            )
        policy = bc_trainer.policy
        if isinstance(policy, FlowPolicy) and max(policy.n_obs_steps, policy.chunk_size) > 1:
            raise ValueError(
                f"bc_trainer has a FlowPolicy with n_obs_steps={policy.n_obs_steps} and "
                f"chunk_size={policy.chunk_size}, but DAgger switches between the policy and the "
                "expert at every step, and labels single steps: pass n_obs_steps=1, chunk_size=1 "
                "and n_action_steps=1, or use a SCILPolicy."
            )
        super().__init__(bc_trainer=bc_trainer, **kwargs)
        self._episodes = EpisodeStore()
        self._trained_episode_count = 0
        directory = self._demo_dir_path_for_round()
        for index, episode in enumerate(() if expert_trajs is None else expert_trajs):
            prefix = f"initial_data-dagger-demo-{index}"
            self._episodes.write_episode(directory, episode, prefix, self.rng)

    def create_trajectory_collector(self) -> dagger.InteractiveTrajectoryCollector:
        """Return a VecEnv that records the actions passed to `step` for the current round."""
        directory = self._demo_dir_path_for_round()
        return EpisodeCollector(
            write_episode=partial(self._episodes.write_episode, directory),
            venv=self.venv,
            get_robot_acts=lambda obs: self.policy.predict(types.maybe_unwrap_dictobs(obs))[0],
            beta=self.beta_schedule(self.round_num),
            save_dir=directory,
            rng=self.rng,
        )

    def _try_load_demos(self) -> None:
        self._episodes.read_new_files(self.scratch_dir, self.round_num)
        if self._episodes.last_round < self.round_num:
            raise dagger.NeedsDemosException(
                f"{self._demo_dir_path_for_round()} holds no new demonstrations: collect round "
                f"{self.round_num} with create_trajectory_collector() first."
            )
        if self._trained_episode_count < self._episodes.episode_count:
            assert self._episodes.demonstrations is not None
            self.bc_trainer.set_demonstrations(self._episodes.demonstrations)
            self._trained_episode_count = self._episodes.episode_count

    def save(self, path: PathLike) -> None:
        """Write the BC trainer, the round and all demonstrations to one file, atomically.

        The file holds no pickle. In distributed training only rank 0 writes.
        """
        if distributed.get_rank() != 0:
            return
        self._episodes.read_new_files(self.scratch_dir, self.round_num)
        section = self.bc_trainer.make_checkpoint_section()
        state = checkpoints.DAggerState(
            round_num=self.round_num,
            last_round=self._episodes.last_round,
            demonstrations=self._episodes.demonstrations,
            trained_episode_count=self._trained_episode_count,
            beta_schedule=self.beta_schedule,
            rng=self.rng,
            bc_rng=self.bc_trainer.rng,
            bc_checkpoint=policy_checkpoints.encode_checkpoint(self.bc_trainer.policy, section),
            is_bc_subclass=type(self.bc_trainer) is not SCILBC,
        )
        checkpoints.write_checkpoint(path, state)

    def save_trainer(self) -> tuple[Path, Path]:
        """Write imitation's pickles to `scratch_dir`, and the file that `load(scratch_dir)` reads.

        Returns:
            The paths of this round's pickles of the trainer and of the policy.
        """
        path = self.scratch_dir / _LATEST_CHECKPOINT
        try:
            self.save(path)
        except ValueError as error:
            paths = super().save_trainer()
            # `load` must not return an earlier round.
            path.unlink(missing_ok=True)
            warnings.warn(f"SCILDAgger.load cannot open this checkpoint. {error}", stacklevel=2)
            return paths
        return super().save_trainer()

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        venv: VecEnv,
        expert_policy: BasePolicy,
        scratch_dir: PathLike | None = None,
        beta_schedule: Callable[[int], float] | None = None,
        custom_logger: HierarchicalLogger | None = None,
        device: str | th.device = "auto",
        bc_trainer_cls: type[SCILBC] | None = None,
        **bc_arguments: object,
    ) -> "SCILDAgger":
        """Return the saved trainer. No pickle is executed, and nothing is imported.

        Args:
            path: A file from `save`, or the `scratch_dir` of `save_trainer`. From release 0.1.0,
                also a `checkpoint-*.pt` in that directory.
            venv: The environment.
            expert_policy: The expert.
            scratch_dir: The directory for new episodes. The default is the directory of
                `save_trainer`, or `<path>.scratch` for a file from `save`. Episodes that were
                collected after the checkpoint stay there, and are not trained on.
            beta_schedule: Replaces the stored schedule. Required unless that was imitation's.
            custom_logger: The logger.
            device: The device to train on.
            bc_trainer_cls: The class of `bc_trainer`. Required if that was a subclass of `SCILBC`.
            **bc_arguments: The arguments of `SCILBC` that a file cannot hold, as in `SCILBC.load`.

        Raises:
            ValueError: If the checkpoint is missing or damaged, or needs a further argument.
        """
        path = _find_checkpoint(Path(path).expanduser())
        is_pickle = inert_pickle.is_torch_archive(path)
        if scratch_dir is None:
            is_in_scratch_dir = is_pickle or path.name == _LATEST_CHECKPOINT
            scratch_dir = path.parent if is_in_scratch_dir else f"{path}.scratch"
        read_checkpoint = (
            pickle_reader.read_checkpoint if is_pickle else checkpoints.read_checkpoint
        )
        with container.report_malformed_content(path):
            state = read_checkpoint(path)
            require_count("round_num", state.round_num, minimum=0)
        if beta_schedule is None:
            beta_schedule = state.beta_schedule
        if beta_schedule is None:
            raise ValueError("A file cannot hold functions: pass beta_schedule to load again.")
        if state.is_bc_subclass and bc_trainer_cls is None:
            raise ValueError(f"{path} holds a subclass of SCILBC: pass it as bc_trainer_cls.")
        device = distributed.init_process_group(device)
        policy, section = policy_checkpoints.decode_checkpoint(state.bc_checkpoint, device, path)
        arguments = {**state.bc_arguments, "custom_logger": custom_logger, **bc_arguments}
        bc_trainer = (bc_trainer_cls or SCILBC).from_checkpoint_section(
            policy, section, **arguments
        )
        bc_trainer.rng = state.bc_rng
        episodes = EpisodeStore(state.demonstrations, state.last_round)
        if state.demonstrations is not None and state.trained_episode_count:
            is_trained = np.arange(episodes.episode_count) < state.trained_episode_count
            bc_trainer.set_demonstrations(state.demonstrations.select(is_trained))
        trainer = cls(
            venv=venv,
            scratch_dir=Path(scratch_dir).expanduser().resolve(),
            expert_policy=expert_policy,
            rng=state.rng,
            beta_schedule=beta_schedule,
            bc_trainer=bc_trainer,
            custom_logger=bc_trainer.logger,
        )
        episodes.ignore_existing_files(trainer.scratch_dir)
        trainer.round_num = state.round_num
        trainer._episodes = episodes
        trainer._trained_episode_count = state.trained_episode_count
        return trainer


def _find_checkpoint(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in (_LATEST_CHECKPOINT, _LATEST_PICKLE):
        if (path / name).exists():
            return path / name
    raise ValueError(
        f"path={str(path)!r} is a directory without {_LATEST_CHECKPOINT} or {_LATEST_PICKLE}: pass "
        "a file from save, or the scratch_dir of save_trainer."
    )
