"""DeepMind Control, MAGICAL and self-supervised suites. Tests skip without optional packages."""

import contextlib
import importlib.util

import numpy as np
import pytest
from gymnasium import spaces

from benchmarks import methods, tasks
from benchmarks.demonstrators import collect_demonstrations, state_agents
from benchmarks.environments import dmc, magical
from benchmarks.training.cloning import make_trainer_factory
from scil_imitation import Demonstrations
from tests.helpers import IMAGE_SPACE, flatten_weights, make_random_trajectories
from tests.test_adversarial import make_noise_env


def skip_without(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def run_episode(env, policy):
    with contextlib.closing(env):
        first_frame, _ = env.reset(seed=0)
        episode_return = 0
        done = False
        while not done:
            last_frame, reward, terminated, truncated, _ = env.step(policy())
            episode_return += reward
            done = terminated or truncated
    assert first_frame in env.observation_space
    assert last_frame in env.observation_space
    assert not np.array_equal(first_frame, last_frame)
    return episode_return


@skip_without("dm_control")
def test_reacher_controller_reaches_target():
    env = dmc.PixelEnv("reacher_easy")
    assert run_episode(env, lambda: dmc.compute_reacher_action(env.state)) > 900


@skip_without("dm_control")
def test_reacher_demonstrations_are_mostly_nonzero(tmp_path):
    task = tasks.TASKS["reacher_easy"]
    demonstrations = collect_demonstrations(
        task, "scripted", data_directory=tmp_path, steps=200, ppo_steps=0, tuning=True
    )
    assert (abs(demonstrations.actions).max(axis=1) > 0.01).mean() > 0.5


@skip_without("magical")
@pytest.mark.parametrize("name", magical.TASK_IDS)
def test_scripted_policy_solves_magical(name):
    env = magical.MagicalEnv(name, None)
    assert run_episode(env, env.compute_scripted_action) == 1


class NegationPool:
    """A pool whose optimal action is the negated state."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self):
        self._rng = np.random.default_rng(0)

    def reset(self):
        self._states = self._rng.uniform(-1, 1, (state_agents.N_ENVS, 1))
        return (self._states,)

    def step(self, actions):
        rewards = -np.abs(actions + self._states)[:, 0]
        return self.reset()[0], rewards


@pytest.mark.parametrize(
    ("train_agent", "steps"), [(state_agents.train_ppo, 30_000), (state_agents.train_sac, 3000)]
)
def test_state_agent_learns_in_pool(train_agent, steps):
    policy = train_agent(NegationPool(), steps, seed=0)
    np.testing.assert_allclose(policy(np.array([[-0.5], [0.5]]))[0], [[0.5], [-0.5]], atol=0.25)


def test_pretrained_method_drops_objective_for_bc():
    demonstrations = Demonstrations(make_random_trajectories(IMAGE_SPACE))
    venv = make_noise_env(IMAGE_SPACE)
    untrained = make_trainer_factory("vae_plain", venv, demonstrations, 0, {}, 32)()
    pretrained = make_trainer_factory("vae_pre", venv, demonstrations, 0, {}, 32)()
    assert (len(pretrained.objectives), pretrained.supcon_weight) == (0, 0)
    for module_name, is_updated in [("features_extractor", True), ("action_net", False)]:
        pair = [
            flatten_weights(getattr(trainer.policy, module_name))
            for trainer in (untrained, pretrained)
        ]
        assert pair[0].equal(pair[1]) != is_updated


def test_every_task_has_suite_and_methods():
    covered = {
        name for suite in methods.SUITE_METHODS for name in methods.get_methods_by_task(suite)
    }
    assert covered == set(tasks.TASKS)
