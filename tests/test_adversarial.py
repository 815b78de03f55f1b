"""SCILGAIL and SCILAIRL against imitation's trainers and reference gradients."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from imitation.algorithms.adversarial.airl import AIRL
from imitation.algorithms.adversarial.gail import GAIL
from imitation.data import rollout, types
from imitation.policies.base import NormalizeFeaturesExtractor
from imitation.rewards import reward_nets
from imitation.rewards.reward_nets import BasicRewardNet, BasicShapedRewardNet
from imitation.util import logger
from imitation.util.networks import RunningNorm
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import DummyVecEnv

from scil_imitation import (
    SCILAIRL,
    SCILGAIL,
    Demonstrations,
    SCILRewardNet,
    SCILShapedRewardNet,
    to_ppo,
)
from scil_imitation.algorithms.adversarial.embedding import run_and_embed
from tests.helpers import (
    DISCRETE_SPACE,
    IMAGE_SPACE,
    VECTOR_SPACE,
    compute_supcon_reference,
    flatten_weights,
    make_random_trajectories,
    make_trained_trainer,
    sample_space,
)

CHANNELS_LAST_SPACE = spaces.Box(0, 255, (36, 44, 3), np.uint8)
DICT_SPACE = spaces.Dict({"screen": CHANNELS_LAST_SPACE, "speed": VECTOR_SPACE})
CONTINUOUS_SPACE = spaces.Box(-1, 1, (2,))
SHORT_PPO_KWARGS = {"warmup_steps": 0, "n_steps": 8, "batch_size": 16}


class NoiseEnv(gym.Env):
    def __init__(self, observations, actions, reward):
        self.observation_space = copy.deepcopy(observations)
        self.action_space = copy.deepcopy(actions)
        self.action_space.seed(7)
        self.observation_space.seed(7)
        self._reward = reward

    def reset(self, *, seed=None, options=None):
        self._step_count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self._step_count += 1
        return self.observation_space.sample(), self._reward, self._step_count == 6, False, {}


def make_noise_env(observations=VECTOR_SPACE, actions=DISCRETE_SPACE, reward=0.0):
    return DummyVecEnv([lambda: NoiseEnv(observations, actions, reward)] * 2)


def make_small_ppo(venv, **policy_kwargs):
    policy_names = {0: "MultiInputPolicy", 3: "CnnPolicy"}
    policy_name = policy_names.get(len(venv.observation_space.shape or ()), "MlpPolicy")
    options = {"n_steps": 8, "batch_size": 16, "n_epochs": 1, "device": "cpu"}
    return PPO(policy_name, venv, policy_kwargs=policy_kwargs, **options)


def make_adversarial_trainer(
    cls,
    observations=VECTOR_SPACE,
    actions=DISCRETE_SPACE,
    net=None,
    generator=make_small_ppo,
    **options,
):
    set_random_seed(0)
    venv = options.pop("venv", None) or make_noise_env(observations, actions)
    options.setdefault("demonstrations", make_random_trajectories(observations, actions))
    if net:
        options["reward_net"] = net(observations, actions)
    return cls(
        venv=venv,
        gen_algo=None if generator is None else generator(venv),
        custom_logger=logger.configure(format_strs=[]),
        **{"demo_batch_size": 16, **options},
    )


def add_input_normalization(cls):
    return lambda *space_pair: cls(*space_pair, normalize_input_layer=RunningNorm)


def make_normalizing_ppo(venv):
    return make_small_ppo(venv, features_extractor_class=NormalizeFeaturesExtractor)


def make_small_sac(venv):
    return SAC("MlpPolicy", venv, learning_starts=4, batch_size=4, policy_kwargs={"net_arch": [8]})


def make_cnn_reward_net(*space_pair):
    return reward_nets.CnnRewardNet(*space_pair, hwc_format=False, hid_channels=(4,))


def make_fitted_net_factory(cls, **options):
    def make_net(*space_pair):
        net = cls(*space_pair, precision="fp32", **options)
        net.fit(make_random_trajectories(*space_pair))
        return net

    return make_net


TRAINER_CASES = {
    "gail": (
        GAIL,
        {"net": add_input_normalization(BasicRewardNet), "generator": make_normalizing_ppo},
    ),
    "airl": (
        AIRL,
        {"net": add_input_normalization(BasicShapedRewardNet), "actions": CONTINUOUS_SPACE},
    ),
    "minibatches": (
        GAIL,
        {"net": add_input_normalization(BasicRewardNet), "demo_minibatch_size": 4},
    ),
    "sac": (
        AIRL,
        {"net": BasicShapedRewardNet, "actions": CONTINUOUS_SPACE, "generator": make_small_sac},
    ),
    "images": (GAIL, {"net": make_cnn_reward_net, "observations": IMAGE_SPACE}),
    "wrapped": (
        AIRL,
        {
            "net": lambda *space_pair: reward_nets.NormalizedRewardNet(
                BasicShapedRewardNet(*space_pair), RunningNorm
            )
        },
    ),
}
SCIL_CLASSES = {GAIL: SCILGAIL, AIRL: SCILAIRL}


@pytest.mark.parametrize("case", TRAINER_CASES)
def test_weights_match_imitation_only_with_zero_supcon_weight(case):
    parent, options = TRAINER_CASES[case]
    final_weights = []
    for cls, supcon_kwargs in [
        (parent, {}),
        (SCIL_CLASSES[parent], {"supcon_weight": 0}),
        (SCIL_CLASSES[parent], {}),
    ]:
        trainer = make_adversarial_trainer(cls, **options, **supcon_kwargs)
        trainer.train(3 * trainer.gen_train_timesteps)
        final_weights.append((trainer.reward_train.state_dict(), trainer.policy.state_dict()))
    th.testing.assert_close(final_weights[1], final_weights[0], rtol=0, atol=0)
    with pytest.raises(AssertionError):
        th.testing.assert_close(final_weights[2][0], final_weights[0][0])


def compute_disc_gradient(trainer, expert, generator):
    """Return an update's gradient and statistics. The optimiser must be SGD with lr=1."""
    before = flatten_weights(trainer.reward_train)
    stats = trainer.train_disc(expert_samples=expert, gen_samples=generator)
    return before - flatten_weights(trainer.reward_train), stats


DISC_SGD_KWARGS = {"disc_opt_cls": th.optim.SGD, "disc_opt_kwargs": {"lr": 1}}


def make_disc_batches(observations=VECTOR_SPACE, actions=DISCRETE_SPACE):
    demonstrations = Demonstrations(make_random_trajectories(observations, actions))
    return demonstrations.get_transitions(np.arange(30, 46)), demonstrations.get_transitions(
        np.arange(16)
    )


@pytest.mark.parametrize(("parent", "net"), [(GAIL, SCILRewardNet), (AIRL, SCILShapedRewardNet)])
@pytest.mark.parametrize("extractor", [None, NatureCNN])
def test_raw_input_path_matches_imitation_gradient(parent, net, extractor):
    options = {
        "observations": IMAGE_SPACE,
        "net": make_fitted_net_factory(net, features_extractor=extractor),
        **DISC_SGD_KWARGS,
    }
    batches = make_disc_batches(IMAGE_SPACE)
    expected, _ = compute_disc_gradient(make_adversarial_trainer(parent, **options), *batches)
    actual, _ = compute_disc_gradient(
        make_adversarial_trainer(SCIL_CLASSES[parent], supcon_weight=0, **options), *batches
    )
    assert expected.norm() > 0.01
    assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("labels", ["actions", "source"])
@pytest.mark.parametrize("minibatch_size", [16, 4])
@pytest.mark.parametrize(
    ("cls", "net"), [(SCILGAIL, SCILRewardNet), (SCILAIRL, SCILShapedRewardNet)]
)
def test_supcon_adds_full_batch_gradient(cls, net, minibatch_size, labels):
    options = {
        "net": net,
        "demo_minibatch_size": minibatch_size,
        "labels": labels,
        **DISC_SGD_KWARGS,
    }
    expert, generator = make_disc_batches()
    baseline, _ = compute_disc_gradient(
        make_adversarial_trainer(cls, supcon_weight=0, **options), expert, generator
    )
    trainer = make_adversarial_trainer(cls, supcon_weight=0.3, **options)
    reference_net = copy.deepcopy(trainer._reward_net)
    obs = expert["obs"]
    classes = expert["acts"]
    if labels == "source":
        obs = np.r_[obs, generator["obs"]]
        classes = [0] * 16 + list(range(1, 17))
    encoder = getattr(reference_net, "base", reference_net).features_extractor
    loss = compute_supcon_reference(encoder(th.tensor(obs)), classes)
    gradients = th.autograd.grad(loss, list(reference_net.parameters()), materialize_grads=True)
    actual, stats = compute_disc_gradient(trainer, expert, generator)
    expected = 0.3 * th.cat([gradient.flatten() for gradient in gradients])
    th.testing.assert_close(actual - baseline, expected, rtol=1e-3, atol=1e-5)
    assert stats["supcon_loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_imitation_reward_net_gradient_is_independent_of_minibatch_size():
    gradients = [
        compute_disc_gradient(
            make_adversarial_trainer(
                SCILGAIL, net=BasicRewardNet, demo_minibatch_size=size, **DISC_SGD_KWARGS
            ),
            *make_disc_batches(),
        )[0]
        for size in (16, 4)
    ]
    th.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("observations", "make_net"),
    [
        (
            VECTOR_SPACE,
            lambda *space_pair: BasicRewardNet(*space_pair, use_next_state=True, use_done=True),
        ),
        (VECTOR_SPACE, add_input_normalization(BasicShapedRewardNet)),
        (VECTOR_SPACE, lambda *space_pair: BasicShapedRewardNet(*space_pair, reward_hid_sizes=())),
        (VECTOR_SPACE, lambda *space_pair: SCILShapedRewardNet(*space_pair, FlattenExtractor)),
        (IMAGE_SPACE, make_cnn_reward_net),
        (
            IMAGE_SPACE,
            lambda *space_pair: reward_nets.CnnRewardNet(
                *space_pair, hwc_format=False, use_next_state=True
            ),
        ),
    ],
)
def test_embedding_depends_only_on_observation(observations, make_net):
    net = make_net(observations, DISCRETE_SPACE).eval()

    def embed(order):
        obs = sample_space(observations, 6)
        next_obs = sample_space(observations, 6, seed=1)
        acts = np.arange(6) % 3
        dones = np.arange(6) < 2
        inputs = net.preprocess(obs, acts[order], next_obs[order], dones[order])
        return run_and_embed(net, lambda: net(*inputs), inputs, 6)[1]

    unpermuted = embed(np.arange(6))
    assert unpermuted.requires_grad
    assert len(unpermuted.unique(dim=0)) == 6
    th.testing.assert_close(embed(np.roll(np.arange(6), 1)), unpermuted)


def test_reward_net_without_hidden_layer_warns():
    trainer = make_adversarial_trainer(
        SCILGAIL, net=lambda *space_pair: BasicRewardNet(*space_pair, hid_sizes=())
    )
    with pytest.warns(UserWarning, match="no trainable hidden layer"):
        trainer.train(16)


@pytest.mark.parametrize("cls", [SCILGAIL, SCILAIRL])
@pytest.mark.parametrize(
    ("observations", "demonstration_space", "extractor"),
    [
        (CHANNELS_LAST_SPACE, CHANNELS_LAST_SPACE, NatureCNN),
        (CHANNELS_LAST_SPACE, IMAGE_SPACE, None),
        (IMAGE_SPACE, CHANNELS_LAST_SPACE, None),
        (DICT_SPACE, DICT_SPACE, None),
        (DICT_SPACE, DICT_SPACE, CombinedExtractor),
    ],
)
def test_images_train_in_any_layout_and_stay_uint8(
    cls, observations, demonstration_space, extractor
):
    recorded_calls = []

    def record_call(planes):
        recorded_calls.append((planes.dtype, planes.shape))
        return planes

    net = SCILRewardNet if cls is SCILGAIL else SCILShapedRewardNet
    trainer = make_adversarial_trainer(
        cls,
        observations,
        net=lambda *space_pair: net(*space_pair, extractor),
        demonstrations=make_random_trajectories(demonstration_space),
        augmentation=["shift", record_call],
    )
    before = flatten_weights(trainer.reward_train)
    trainer.train(32)
    assert (flatten_weights(trainer.reward_train) != before).float().mean() > 0.1
    # Two rounds of two updates, on states and next states. Reward inputs are not augmented.
    assert recorded_calls == [(th.uint8, (32, 3, 36, 44))] * 8
    buffered_obs = types.maybe_unwrap_dictobs(trainer._gen_replay_buffer.sample(1).obs)
    assert (
        buffered_obs["screen"] if observations is DICT_SPACE else buffered_obs
    ).dtype == np.uint8


def test_generator_reward_matches_imitation():
    batch = make_disc_batches(IMAGE_SPACE)[0]
    transitions = batch["obs"], batch["acts"], batch["next_obs"], batch["dones"]
    trainers = [
        make_adversarial_trainer(cls, IMAGE_SPACE, net=make_fitted_net_factory(SCILRewardNet))
        for cls in (GAIL, SCILGAIL)
    ]
    np.testing.assert_allclose(
        *(t.venv_wrapped.reward_fn(*transitions) for t in trainers), rtol=1e-4
    )


def test_scil_reward_net_learns_position_but_cnn_reward_net_does_not():
    def make_dot_batch(columns):
        frames = np.zeros((16, *IMAGE_SPACE.shape), np.uint8)
        frames[np.arange(16), :, 10 + np.arange(16), columns] = 255
        return {"obs": frames, "next_obs": frames, "acts": np.zeros(16), "dones": np.zeros(16)}

    accuracy = {}
    for net in (None, make_cnn_reward_net):
        batches = [make_dot_batch(12)]
        trainer = make_adversarial_trainer(
            SCILGAIL, IMAGE_SPACE, net=net, demonstrations=batches, supcon_weight=0
        )
        for _ in range(25):
            stats = trainer.train_disc(gen_samples=make_dot_batch(28))
        accuracy[net] = stats["disc_acc"]
    assert accuracy == {None: 1, make_cnn_reward_net: pytest.approx(0.5, abs=0.15)}


@pytest.mark.parametrize("convert", [iter, rollout.flatten_trajectories, Demonstrations])
def test_expert_batches_match_imitation(convert):
    trajectories = make_random_trajectories()
    trajectories[1] = types.Trajectory(
        trajectories[1].obs, trajectories[1].acts, None, terminal=False
    )
    options = {"net": BasicRewardNet, "demo_batch_size": 64}
    expected_loader = make_adversarial_trainer(
        GAIL, demonstrations=trajectories, **options
    )._demo_data_loader
    actual_loader = make_adversarial_trainer(
        SCILGAIL, demonstrations=convert(trajectories), **options
    )._demo_data_loader
    th.manual_seed(0)
    (expected,) = expected_loader
    th.manual_seed(0)
    (actual,) = actual_loader
    for name, values in actual.items():
        np.testing.assert_array_equal(values, np.asarray(expected[name]))


@pytest.mark.parametrize("cls", [SCILGAIL, SCILAIRL])
@pytest.mark.parametrize("observations", [VECTOR_SPACE, CHANNELS_LAST_SPACE])
def test_warm_start_copies_policy_and_freezes_actor_during_warmup(cls, observations):
    bc_policy = make_trained_trainer(observations).policy
    original = flatten_weights(bc_policy)
    trainer = make_adversarial_trainer(
        cls,
        observations,
        generator=lambda venv: to_ppo(
            make_trained_trainer(observations, seed=1).policy, venv, **SHORT_PPO_KWARGS
        ),
        warm_start=bc_policy,
    )
    net = trainer._reward_net
    encoder = getattr(net, "base", net).features_extractor
    th.testing.assert_close(encoder.state_dict(), bc_policy.features_extractor.state_dict())

    def has_bc_actor_weights():
        parts = [(p.pi_features_extractor, p.action_net) for p in (bc_policy, trainer.policy)]
        return th.equal(*(flatten_weights(th.nn.ModuleList(layers)) for layers in parts))

    trainer.train(3 * 16)
    assert has_bc_actor_weights()
    assert not th.equal(trainer.policy.value_net.weight, bc_policy.value_net.weight)
    trainer.train(16)
    assert not has_bc_actor_weights()
    assert th.equal(flatten_weights(bc_policy), original)


def test_warm_start_is_independent_of_environment_reward():
    bc_policy = make_trained_trainer().policy
    final_weights = []
    for reward in (0.0, 100.0):
        venv = make_noise_env(reward=reward)
        options = {"generator": None, "warm_start": bc_policy, "gen_train_timesteps": 16}
        trainer = make_adversarial_trainer(SCILGAIL, venv=venv, **options)
        assert trainer.gen_algo.num_timesteps == 0
        final_weights.append(flatten_weights(trainer.policy))
    assert th.equal(*final_weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": "expert"}, "labels='expert'"),
        ({"supcon_weight": -1}, "supcon_weight"),
        ({"augmentation": "shift"}, "needs images"),
        ({"augmentation": ["crop"], "observations": IMAGE_SPACE}, "augmentation='crop'"),
        ({"generator": None}, "no generator"),
        ({"warm_start": "policy.safetensors"}, "warm_start is a str"),
        ({"demo_batch_size": 65}, "more than the 64 demonstrated"),
        ({"demonstrations": []}, "no demonstrations"),
        (
            {"demonstrations": make_random_trajectories(actions=spaces.Discrete(9))},
            "action at step",
        ),
        ({"observations": DICT_SPACE, "net": BasicRewardNet}, "cannot take Dict"),
        (
            {"actions": CONTINUOUS_SPACE, "generator": make_small_sac, "warmup_rounds": 1},
            "actor-critic",
        ),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        make_adversarial_trainer(SCILGAIL, **options)


def test_warm_start_rejects_generator_with_different_layers():
    with pytest.raises(ValueError, match="to_ppo"):
        make_adversarial_trainer(SCILGAIL, warm_start=make_trained_trainer().policy)
