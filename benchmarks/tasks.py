"""The benchmark tasks and their environments."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import gymnasium as gym
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecMonitor

from benchmarks import doom_controller
from benchmarks.environments import dmc, magical, mujoco, procgen, pusht, toy
from scil_imitation import atari

N_ENVS = 10
N_LEVELS = 100
FIRST_TUNING_SEED = 100
_FIRST_UNSEEN_LEVEL = 1_000_000
# The suites with one discrete action, which the report aggregates.
DISCRETE_SUITES = ("atari", "procgen")

_ENV_FACTORIES: dict[str, Callable[[], gym.Env]] = {
    **doom_controller.SCENARIOS,
    "pusht": pusht.PushT,
    "half_cheetah": mujoco.HalfCheetah,
    **toy.ENV_FACTORIES,
    **{name: partial(dmc.PixelEnv, name) for name in dmc.TASK_SPECS},
}


@dataclasses.dataclass(frozen=True)
class Task:
    """An environment and its default source of demonstrations."""

    name: str
    suite: str
    demonstrator: str
    paper_gain: str = ""
    """SCIL over BC in the paper's Table I, in percent of BC's gain over a random policy."""

    @property
    def is_arcade(self) -> bool:
        """Whether this is an Atari or Procgen game."""
        return self.suite in DISCRETE_SUITES

    def make_env(self, *, seed: int, levels: Sequence[int], max_steps: int) -> VecEnv:
        """Return a monitored VecEnv of at most `N_ENVS` environments.

        Args:
            seed: The environment seed. Procgen ignores it.
            levels: Procgen's levels. Their count limits the number of environments in every
                suite, and unseen levels select MAGICAL's test variants.
            max_steps: The step limit of an episode. Procgen ignores it.
        """
        if self.suite == "procgen":
            return procgen.make_env(self.name, levels, N_ENVS)
        n_envs = min(N_ENVS, len(levels))
        if self.suite == "atari":
            game = self.name.title().replace("_", "")
            return atari.make_env(game, n_envs=n_envs, seed=N_ENVS * seed, max_steps=max_steps)
        factories: list[Callable[[], gym.Env]]
        if self.suite == "magical":
            is_test = levels[0] >= _FIRST_UNSEEN_LEVEL
            test_indices = [index if is_test else None for index in range(n_envs)]
            factories = [partial(magical.MagicalEnv, self.name, index) for index in test_indices]
        else:
            factories = [_ENV_FACTORIES[self.name]] * n_envs
        venv = DummyVecEnv([partial(_make_time_limited_env, make, max_steps) for make in factories])
        venv.seed(N_ENVS * seed)
        if self.suite == "dmc":
            return VecFrameStack(VecMonitor(venv), dmc.FRAME_STACK, "first")
        return VecMonitor(venv)


def _make_time_limited_env(make_env: Callable[[], gym.Env], max_steps: int) -> TimeLimit:
    return TimeLimit(make_env(), max_steps)


TASKS = {
    task.name: task
    for task in [
        Task("ms_pacman", "atari", "atari_head", "33 ± 31"),
        Task("montezuma_revenge", "atari", "action_log", "27 ± 15"),
        Task("space_invaders", "atari", "a3c", "3 ± 5"),
        Task("coinrun", "procgen", "ppo_sampled"),
        # This agent's action distribution is nearly uniform, so samples would be mostly noise.
        Task("fruitbot", "procgen", "ppo_greedy"),
        Task("jumper", "procgen", "ppo_sampled"),
        Task("defend_the_center", "vizdoom", "scripted"),
        Task("health_gathering_supreme", "vizdoom", "scripted"),
        Task("pusht", "pusht", "pusht_human"),
        Task("half_cheetah", "mujoco", "trained"),
        Task("cartpole", "gail", "scripted"),
        Task("pendulum", "gail", "scripted"),
        Task("catch", "gail", "scripted"),
        Task("catch_dagger", "dagger", "scripted"),
        Task("reacher_easy", "dmc", "scripted"),
        Task("finger_spin", "dmc", "trained"),
        Task("cheetah_run", "dmc", "trained"),
        Task("move_to_region", "magical", "scripted"),
        Task("move_to_corner", "magical", "scripted"),
    ]
}


def get_training_levels(*, tuning: bool) -> range:
    """Return the demonstrated levels, within the 0 to 199 that the Procgen agents trained on."""
    first = N_LEVELS if tuning else 0
    return range(first, first + N_LEVELS)


def get_unseen_levels(count: int, *, tuning: bool) -> range:
    """Return `count` evaluation levels, disjoint between tuning and reported runs."""
    first = 2 * _FIRST_UNSEEN_LEVEL if tuning else _FIRST_UNSEEN_LEVEL
    return range(first, first + count)
