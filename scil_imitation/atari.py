"""Atari environments whose observations and actions match those of the Atari-HEAD reader."""

from collections.abc import Sequence

import cv2
import gymnasium as gym
import numpy as np
from stable_baselines3.common import atari_wrappers, vec_env

from scil_imitation.data.frame_store import require_stack_depth
from scil_imitation.utils.argument_checks import require_between, require_count

FRAME_SKIP = 4
FRAME_STACK = 4
SCREEN_SIZE = 84
# ALE's episode limit of 30 minutes, in steps of FRAME_SKIP frames.
MAX_STEPS = 27_000
_EMULATOR_FPS = 60

_DIRECTIONS = ("UP", "RIGHT", "LEFT", "DOWN", "UPRIGHT", "UPLEFT", "DOWNRIGHT", "DOWNLEFT")
ACTION_MEANINGS = ("NOOP", "FIRE", *_DIRECTIONS, *(f"{name}FIRE" for name in _DIRECTIONS))


def get_mirror_actions(action_meanings: Sequence[str] = ACTION_MEANINGS) -> list[int]:
    """Return the `mirror_actions` of `SCILBC` that swap LEFT and RIGHT in an Atari action set.

    Args:
        action_meanings: The name of each action; by default ALE's 18, as in `make_env`.

    Raises:
        ValueError: If an action's mirror image is not in the set.
    """
    names = list(action_meanings)
    mirrored_names = [
        name.replace("LEFT", "RIGHT") if "LEFT" in name else name.replace("RIGHT", "LEFT")
        for name in names
    ]
    if missing := set(mirrored_names) - set(names):
        raise ValueError(
            f"action_meanings={names} lacks {sorted(missing)}, so this game cannot be mirrored."
        )
    return [names.index(name) for name in mirrored_names]


def to_frame(previous: np.ndarray, screen: np.ndarray, size: int = SCREEN_SIZE) -> np.ndarray:
    """Max-pool two consecutive screens, convert to grayscale and resize, as `make_env` does.

    Args:
        previous: The earlier uint8 RGB screen, shape (H, W, 3).
        screen: The later screen, with the same shape.
        size: The height and width of the result.

    Returns:
        A uint8 frame of shape (size, size).
    """
    # The maximum keeps the sprites that the console renders only on alternate frames.
    grayscale = cv2.cvtColor(np.maximum(previous, screen), cv2.COLOR_RGB2GRAY)
    return cv2.resize(grayscale, (size, size), interpolation=cv2.INTER_AREA)


class _MaxSkipWarpEnv(gym.Wrapper):
    """SB3's `MaxAndSkipEnv` and `WarpFrame` in one, fetching only the screens that they use."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(0, 255, (SCREEN_SIZE, SCREEN_SIZE, 1), np.uint8)
        self.action_space = gym.spaces.Discrete(len(ACTION_MEANINGS))
        self.metadata = env.metadata | {"render_fps": _EMULATOR_FPS // FRAME_SKIP}
        # Skiing and Lost Luggage have no legal action with FIRE, and ALE executes those as NOOP.
        legal_actions = env.get_wrapper_attr("get_action_meanings")()
        self._legal_indices = [
            legal_actions.index(name if name in legal_actions else "NOOP")
            for name in ACTION_MEANINGS
        ]
        self._emulator = env.get_wrapper_attr("ale")
        self._screens = np.zeros((2, *self._emulator.getScreenDims(), 3), np.uint8)

    def get_action_meanings(self) -> list[str]:
        return list(ACTION_MEANINGS)

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[np.ndarray, dict[str, object]]:
        _, info = self.env.reset(seed=seed, options=options)
        self._screens[:] = self._emulator.getScreenRGB()
        return to_frame(*self._screens)[..., None], info

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, object]]:
        total_reward = 0.0
        for remaining_frame_count in reversed(range(FRAME_SKIP)):
            _, reward, terminated, truncated, info = self.env.step(self._legal_indices[action])
            total_reward += float(reward)
            if remaining_frame_count < len(self._screens):
                self._emulator.getScreenRGB(self._screens[remaining_frame_count])
            if terminated or truncated:
                break
        return to_frame(*self._screens)[..., None], total_reward, terminated, truncated, info


def make_env(
    game: str,
    *,
    n_envs: int = 1,
    seed: int = 0,
    frame_stack: int = FRAME_STACK,
    sticky_actions: float = 0.25,
    noop_max: int = 30,
    max_steps: int = MAX_STEPS,
) -> vec_env.VecEnv:
    """Create a vectorized Atari environment with ALE's 18 actions and unclipped rewards.

    Episodes span all lives. Observations are uint8, with shape (frame_stack, 84, 84). This needs
    the `atari` extra.

    Args:
        game: The name in ALE's ids, such as "MsPacman".
        n_envs: The number of environments.
        seed: The base seed. Environment i is seeded with `seed + i`.
        frame_stack: The number of frames in an observation.
        sticky_actions: The probability that an emulator frame repeats the previous action.
        noop_max: The maximum number of no-ops at the start of an episode.
        max_steps: The number of steps after which an episode is truncated.

    Raises:
        ValueError: If `n_envs`, `frame_stack` or `sticky_actions` is out of range.
    """
    require_count("n_envs", n_envs)
    require_stack_depth("frame_stack", frame_stack)
    require_between("sticky_actions", sticky_actions, 0, 1)

    def make_single_env() -> gym.Env:
        env = gym.make(
            f"ale_py:ALE/{game}-v5",
            obs_type="ram",  # The cheapest type; the wrapper fetches the screens.
            render_mode="rgb_array",
            frameskip=1,
            repeat_action_probability=sticky_actions,
            full_action_space=True,
            max_num_frames_per_episode=FRAME_SKIP * max_steps,
        )
        return _MaxSkipWarpEnv(atari_wrappers.NoopResetEnv(env, noop_max) if noop_max else env)

    venv = vec_env.DummyVecEnv([make_single_env] * n_envs)
    venv.seed(seed)
    return vec_env.VecFrameStack(vec_env.VecTransposeImage(vec_env.VecMonitor(venv)), frame_stack)
