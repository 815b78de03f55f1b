"""A GPU gives the CPU's results."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO

from scil_imitation import (
    SCILAIRL,
    SCILBC,
    SCILGAIL,
    EnergyPolicy,
    SCILPolicy,
    load_policy,
    save_policy,
)
from scil_imitation.augmentation.pipeline import AUGMENTATION_NAMES
from scil_imitation.data import device_transfer
from scil_imitation.objectives import SimCLR
from tests.helpers import (
    DISCRETE_SPACE,
    IMAGE_SPACE,
    VECTOR_SPACE,
    flatten_weights,
    get_log_rows,
    make_random_trajectories,
    make_trained_trainer,
    make_trajectory,
    sample_space,
)
from tests.test_adversarial import DICT_SPACE, make_adversarial_trainer
from tests.test_mixed_actions import GAMEPAD_SPACE
from tests.test_objectives import OBJECTIVE_CLASSES as ALL_OBJECTIVES
from tests.test_parity import DICT_OBSERVATION_SPACE, POLICY_FACTORIES, SGD, detach_sde_noise

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")

CHANNELS_LAST_SPACE = spaces.Box(0, 255, (64, 64, 3), np.uint8)
ALL_POLICIES = POLICY_FACTORIES | {
    "deep": lambda: SCILPolicy(CHANNELS_LAST_SPACE, DISCRETE_SPACE),
    "pooled": lambda: SCILPolicy(CHANNELS_LAST_SPACE, DISCRETE_SPACE, network="pooled"),
    "our nature": lambda: SCILPolicy(IMAGE_SPACE, spaces.MultiBinary((2, 2)), network="nature"),
    "impala": lambda: SCILPolicy(IMAGE_SPACE, spaces.Box(-1, 1, (2,)), network="impala"),
    "our dict": lambda: SCILPolicy(
        DICT_OBSERVATION_SPACE, spaces.MultiDiscrete([2, 3], start=[-1, 4])
    ),
    "mixed": lambda: SCILPolicy(VECTOR_SPACE, GAMEPAD_SPACE),
    "offsets": lambda: SCILPolicy(spaces.Discrete(5, start=2), spaces.Discrete(3, start=-1)),
}


@pytest.fixture(autouse=True)
def _disable_tf32():
    with th.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("minibatch_size", [16, 8])
@pytest.mark.parametrize("name", ALL_POLICIES)
def test_update_matches_cpu(name, minibatch_size):
    policy = detach_sde_noise(ALL_POLICIES[name]())
    space_pair = policy.observation_space, policy.action_space
    options = {"precision": "fp32", "minibatch_size": minibatch_size, "n_batches": 1, **SGD}
    cpu, cuda = (
        make_trained_trainer(*space_pair, policy=copy.deepcopy(policy), device=device, **options)
        for device in ("cpu", "cuda")
    )
    assert cuda.policy.device.type == "cuda"
    assert (flatten_weights(cpu.policy) - flatten_weights(policy)).abs().max() > 1e-3
    th.testing.assert_close(
        flatten_weights(cuda.policy).cpu(), flatten_weights(cpu.policy), rtol=0, atol=1e-4
    )
    expected = {key: value for key, value in get_log_rows(cpu)[0].items() if value is not None}
    actual = {key: get_log_rows(cuda)[0][key] for key in expected}
    assert actual == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("network", ["deep", "pooled", "nature", "impala"])
def test_network_learns_the_brightest_channel(network, precision):
    actions = sample_space(DISCRETE_SPACE, 257)
    obs = sample_space(IMAGE_SPACE, 257) // 2
    obs[np.arange(257), actions] += 100
    trainer = make_trained_trainer(
        IMAGE_SPACE,
        policy=SCILPolicy(IMAGE_SPACE, DISCRETE_SPACE, network=network),
        demonstrations=[make_trajectory(obs[:200], actions[:199])],
        precision=precision,
        device="cuda",
        n_batches=100,
    )
    predicted, _ = trainer.policy.predict(obs[200:], deterministic=True)
    np.testing.assert_array_equal(predicted, actions[200:])


def test_energy_policy_trains_and_matches_cpu_inference():
    stick, obs = spaces.Box(-1, 1, (2,)), sample_space(VECTOR_SPACE, 201)
    options = {"demonstrations": [make_trajectory(obs, obs[:-1, :2])], "n_batches": 200}
    policy = EnergyPolicy(VECTOR_SPACE, stick)
    make_trained_trainer(VECTOR_SPACE, stick, policy=policy, device="cuda", **options)
    assert np.median(abs(policy.predict(obs)[0] - obs[:, :2])) < 0.2
    gpu_actions = policy.predict(obs, deterministic=True)[0]
    assert np.median(abs(gpu_actions - obs[:, :2])) < 0.1
    assert np.median(abs(gpu_actions - policy.cpu().predict(obs, deterministic=True)[0])) < 1e-4


def test_prefetching_matches_resident_data(monkeypatch):
    resident = make_trained_trainer(device="cuda", n_batches=9)
    monkeypatch.setattr(device_transfer, "get_memory_budget", lambda _: 0)
    th.testing.assert_close(
        *(
            flatten_weights(t.policy)
            for t in (resident, make_trained_trainer(device="cuda", n_batches=9))
        )
    )


def test_training_continues_after_load(tmp_path):
    make_trained_trainer(device="cuda", n_batches=5, average_weights=True).save(
        tmp_path / "trainer"
    )
    loaded = SCILBC.load(
        tmp_path / "trainer", demonstrations=make_random_trajectories(), device="cuda"
    )
    loaded.train(n_batches=4, progress_bar=False)
    uninterrupted = make_trained_trainer(device="cuda", n_batches=9, average_weights=True)
    th.testing.assert_close(flatten_weights(loaded.policy), flatten_weights(uninterrupted.policy))


@pytest.mark.parametrize("space", [VECTOR_SPACE, IMAGE_SPACE])
@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_saved_policy_loads_on_another_device(space, source, target, tmp_path):
    policy, obs = make_trained_trainer(space, device=source).policy, sample_space(space, 32)
    save_policy(policy, tmp_path / "policy")
    loaded = load_policy(tmp_path / "policy", target)
    assert loaded.device.type == target
    np.testing.assert_equal(*(p.predict(obs, deterministic=True) for p in (loaded, policy)))


@pytest.mark.parametrize("minibatch_size", [16, 8])
def test_objectives_and_augmentations_train(minibatch_size):
    objectives = [SimCLR(momentum=0.9), *(cls() for cls in ALL_OBJECTIVES)]
    options = {
        "objectives": objectives,
        "augmentation": AUGMENTATION_NAMES,
        "mirror_actions": {},
        "minibatch_size": minibatch_size,
    }
    extra = make_random_trajectories(DICT_OBSERVATION_SPACE, GAMEPAD_SPACE)
    trainer = make_trained_trainer(
        DICT_OBSERVATION_SPACE, GAMEPAD_SPACE, device="cuda", extra_rollouts=extra, **options
    )
    assert flatten_weights(trainer.objectives).is_cuda
    assert flatten_weights(trainer.objectives).isfinite().all()


@pytest.mark.parametrize("cls", [SCILGAIL, SCILAIRL])
def test_discriminator_trains(cls):
    def make_generator(venv):
        return PPO("MultiInputPolicy", venv, n_steps=8, batch_size=16, device="cuda")

    trainer = make_adversarial_trainer(
        cls, DICT_SPACE, generator=make_generator, augmentation="shift", demo_minibatch_size=8
    )
    before = flatten_weights(trainer.reward_train)
    trainer.train(32)
    assert before.is_cuda
    assert (flatten_weights(trainer.reward_train) - before).norm() > 0
