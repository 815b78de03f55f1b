"""Forward passes for published agent weights. benchmarks/README.md lists the sources."""

from pathlib import Path

import numpy as np
import torch as th
from imitation.data.rollout import PolicyCallable
from PIL import Image
from safetensors.torch import load_file
from stable_baselines3.common.vec_env import VecEnv
from torch.nn import functional as F

from benchmarks.environments.procgen import CANONICAL_ACTIONS
from benchmarks.type_aliases import Observations, Prediction, RecurrentState
from scil_imitation import atari

# A fully greedy agent would produce the same trajectory on every visit to a level.
_GREEDY_SAMPLING_PROBABILITY = 0.02


class _Layers:
    """Maps a layer name to its weight and bias."""

    def __init__(self, path: Path) -> None:
        self.weights = load_file(path)

    def __getitem__(self, name: str) -> tuple[th.Tensor, th.Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]


def load_procgen_ppo(path: Path, game: str, *, greedy: bool, seed: int) -> PolicyCallable:
    """Return an IMPALA-CNN policy that, like a human, uses the simplest equivalent action."""
    layers = _Layers(path)
    generator = th.Generator().manual_seed(seed)
    canonical_actions = np.array(CANONICAL_ACTIONS[game])
    sampling_probability = _GREEDY_SAMPLING_PROBABILITY if greedy else 1

    def predict(obs: Observations, *_: object) -> Prediction:
        features = th.tensor(obs).contiguous(memory_format=th.channels_last) / 255
        for stage in (0, 4, 8):
            features = F.max_pool2d(
                F.conv2d(features, *layers[f"model.{stage}"], padding=1), 3, 2, 1
            )
            for block in (f"model.{stage + 2}", f"model.{stage + 3}"):
                residual = F.conv2d(features.relu(), *layers[f"{block}.model.1"], padding=1)
                features = features + F.conv2d(
                    residual.relu(), *layers[f"{block}.model.3"], padding=1
                )
        hidden = F.linear(features.flatten(1).relu(), *layers["model.14"]).relu()
        logits = F.linear(hidden, *layers["model.16"])[:, : len(canonical_actions)]
        is_sampled = th.rand(len(logits), generator=generator) < sampling_probability
        actions = np.where(is_sampled, _sample_actions(logits, generator), logits.argmax(1))
        return canonical_actions[actions], None

    return predict


def load_atari_a3c(path: Path, venv: VecEnv, seed: int) -> PolicyCallable:
    """Return a recurrent six-action policy that reads the emulator's full-size screen."""
    layers = _Layers(path)
    generator = th.Generator().manual_seed(seed)
    emulators = venv.env_method("get_wrapper_attr", "ale")
    action_names = ("NOOP", "FIRE", "RIGHT", "LEFT", "RIGHTFIRE", "LEFTFIRE")
    ale_ids = np.array([atari.ACTION_MEANINGS.index(name) for name in action_names])
    gru_names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    gru_weights = [layers.weights[f"gru.{name}"] for name in gru_names]

    def predict(
        obs: Observations, state: RecurrentState, episode_starts: np.ndarray | None
    ) -> Prediction:
        features = th.tensor(
            np.stack([_preprocess_a3c_screen(ale.getScreenRGB()) for ale in emulators])
        )
        for index in range(1, 5):
            features = F.elu(F.conv2d(features, *layers[f"conv{index}"], stride=2, padding=1))
        hidden = th.zeros(len(features), 256) if state is None else th.tensor(state[0])
        if episode_starts is not None:
            hidden[th.tensor(episode_starts)] = 0
        hidden = th.gru_cell(features.flatten(1), hidden, *gru_weights)
        logits = F.linear(hidden, *layers["actor_linear"])
        return ale_ids[_sample_actions(logits, generator)], (hidden.numpy(),)

    return predict


def _preprocess_a3c_screen(screen: np.ndarray) -> np.ndarray:
    gray = screen[35:195].mean(axis=2)
    normalized = ((gray - gray.min()) * 255 / (np.ptp(gray) or 1)).round().astype(np.uint8)
    resized = Image.fromarray(normalized).resize((80, 80), Image.Resampling.BILINEAR)
    return np.asarray(resized, np.float32)[None] / 255


def _sample_actions(logits: th.Tensor, generator: th.Generator) -> np.ndarray:
    return th.multinomial(logits.softmax(1), 1, generator=generator)[:, 0].numpy()
