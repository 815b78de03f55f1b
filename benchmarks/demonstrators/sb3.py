"""Stable-Baselines3 agents as demonstrators."""

import io
import pickle
import zipfile
from pathlib import Path

import huggingface_sb3
import numpy as np
import torch as th
from gymnasium import spaces
from imitation.data.rollout import PolicyCallable
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticCnnPolicy
from stable_baselines3.common.vec_env import VecEnv

from benchmarks.type_aliases import Observations, Prediction

_CHECKPOINT_ERRORS = (
    zipfile.BadZipFile,
    pickle.UnpicklingError,
    AttributeError,
    KeyError,
    RuntimeError,
)


def download_checkpoint(repository: str) -> Path:
    """Fetch a checkpoint such as `sb3/ppo-MsPacmanNoFrameskip-v4`, as imitation's loader does."""
    return Path(huggingface_sb3.load_from_hub(repository, f"{repository.split('/')[-1]}.zip"))


def load_checkpoint(path: Path, venv: VecEnv) -> PolicyCallable:
    """Load the weights of a PPO or A2C `CnnPolicy`, without SB3's `load`, which runs pickles."""
    try:
        with zipfile.ZipFile(path) as archive:
            weights = th.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=True)
        n_actions = len(weights["action_net.bias"])
        actions = np.arange(venv.action_space.n)  # type: ignore[attr-defined]
        if n_actions != len(actions):
            minimal_actions = venv.env_method("get_wrapper_attr", "ale")[0].getMinimalActionSet()
            actions = np.array([action.value for action in minimal_actions])
        action_space = spaces.Discrete(len(actions))
        policy = ActorCriticCnnPolicy(venv.observation_space, action_space, lambda _: 0.0)
        # Before SB3 1.7, a shared extractor was saved under one name only.
        policy.load_state_dict(
            {key: weights[_get_shared_extractor_key(key)] for key in policy.state_dict()}
        )
    except _CHECKPOINT_ERRORS as error:
        raise ValueError(
            f"{path} is not a PPO or A2C checkpoint of SB3's default CnnPolicy for this game "
            f"({error!r}). For other agents, pass their recorded rollouts."
        ) from error

    def predict(obs: Observations, *_: object) -> Prediction:
        return actions[policy.predict(obs)[0]], None

    return predict


def _get_shared_extractor_key(name: str) -> str:
    return name.removeprefix("pi_").removeprefix("vf_")


def train_ppo(venv: VecEnv, n_steps: int, seed: int) -> PolicyCallable:
    """Return a PPO policy trained for `n_steps`, as a demonstrator that needs no download."""
    agent = PPO(
        "CnnPolicy",
        venv,
        learning_rate=5e-4,
        n_steps=128,
        batch_size=256,
        n_epochs=2,
        gamma=0.99,
        ent_coef=0.01,
        seed=seed,
    )
    policy = agent.learn(n_steps).policy
    return lambda obs, state, episode_starts: (policy.predict(obs)[0], None)
