"""The preprocessing record, and the spaces and controls that `Demonstrations` infers."""

import json

import av
import numpy as np
import pytest
from gymnasium import spaces

from scil_imitation import SCILBC, Demonstrations, load_demonstrations
from scil_imitation.data.preprocessing import GRAYSCALE_WEIGHTS, Preprocessing
from scil_imitation.evaluation.video import open_video_writer


def make_frames(count, height, width):
    return np.random.default_rng(0).integers(256, size=(count, height, width, 3), dtype=np.uint8)


@pytest.fixture
def capture(tmp_path):
    with open_video_writer(tmp_path / "run.mp4", 10) as write_frame:
        for frame in make_frames(8, 36, 64):
            write_frame(frame)
    rows = [f"{i / 10},{i // 4},{i * 4000 - 9000},{i % 2},{i % 3}\n" for i in range(8)]
    (tmp_path / "run.csv").write_text("time,episode,stick,fire,weapon\n" + "".join(rows))
    return tmp_path / "run.mp4"


@pytest.mark.parametrize("padding", ["zeros", "repeat"])
@pytest.mark.parametrize("options", [{}, {"crop": (2, 5, 30, 41), "grayscale": True}])
def test_record_reproduces_training_pixels_from_raw_frames(capture, options, padding):
    demonstrations = load_demonstrations(capture, size=(16, 20), **options)
    demonstrations = demonstrations.stack_frames(3, padding=padding)
    record = Preprocessing.from_dict(json.loads(json.dumps(demonstrations.preprocessing.to_dict())))
    assert (record.step_rate, record.source_size) == (10, (36, 64))
    with av.open(str(capture)) as video:
        frames = [record.process_frame(raw.to_ndarray(format="rgb24")) for raw in video.decode()]
    actual = [record.stack_frames(frames[step // 4 * 4 : step + 1]) for step in range(8)]
    np.testing.assert_array_equal(actual, demonstrations.observations(range(8)))
    assert demonstrations.observation_space.contains(actual[0])


@pytest.mark.parametrize("grayscale", [False, True])
@pytest.mark.parametrize(
    "size", [(4, 5), (9, 11), (17, 23), (30, 40), (84, 84), (20, 100), (60, 82)]
)
def test_resize_matrices_are_within_one_level(size, grayscale):
    record = Preprocessing(size=size, crop=(3, 7, 60, 82), grayscale=grayscale)
    (frame,) = make_frames(1, 72, 128)
    rows, columns = record.compute_resize_matrices((72, 128))
    pixels = frame @ np.reshape(GRAYSCALE_WEIGHTS, (3, 1)) if grayscale else frame
    actual = (rows @ pixels.transpose(2, 0, 1) @ columns.T).transpose(1, 2, 0).round()
    assert np.abs(actual - record.process_frame(frame)).max() <= 1


def test_crop_scales_with_resolution_and_other_aspect_ratio_is_rejected():
    record = Preprocessing(size=(8, 8), crop=(2, 4, 8, 8), source_size=(18, 32))
    (frame,) = make_frames(1, 18, 32)
    actual = record.process_frame(frame.repeat(2, axis=0).repeat(2, axis=1))
    np.testing.assert_array_equal(actual, frame[2:10, 4:12])
    with pytest.raises(ValueError, match="aspect ratio"):
        record.process_frame(frame[:, :24])


def test_spaces_and_record_survive_select_save_and_join(capture, tmp_path):
    demonstrations = load_demonstrations(capture, size=(16, 16)).stack_frames(2)
    expected_space = spaces.Dict(
        [
            ("stick", spaces.Box(-32768, 32767, (1,))),
            ("fire", spaces.MultiBinary(1)),
            ("weapon", spaces.Discrete(3)),
        ]
    )
    paths = [tmp_path / f"{index}.safetensors" for index in range(2)]
    for index, path in enumerate(paths):
        demonstrations.select([index]).save(path)
    for loaded in (demonstrations, load_demonstrations(paths[0]), load_demonstrations(paths)):
        assert loaded.preprocessing == demonstrations.preprocessing
        assert loaded.action_space == expected_space
        assert loaded.control_names == ["stick", "fire", "weapon"]


def test_actions_are_named_in_inferred_and_custom_spaces(capture):
    demonstrations = load_demonstrations(capture, size=(16, 16))
    trainer = SCILBC(
        observation_space=demonstrations.observation_space,
        action_space=demonstrations.action_space,
        demonstrations=demonstrations,
        rng=np.random.default_rng(0),
    )
    action, _ = trainer.policy.predict(demonstrations.observations([0])[0])
    named = demonstrations.preprocessing.name_action(action, demonstrations.action_space)
    assert named == {key: round(value.item()) for key, value in action.items()}
    space = spaces.Dict(fire=spaces.Box(0, 1), stick=spaces.Box(-4e4, 4e4), weapon=spaces.Box(0, 2))
    record = demonstrations.match_action_space(space).preprocessing
    action = {"fire": np.array([0.8]), "stick": np.array([-99.6]), "weapon": np.array([2.7])}
    assert record.name_action(action, space) == {"fire": 1, "stick": -100, "weapon": 2}


@pytest.mark.parametrize(
    ("actions", "expected_space", "expected_names"),
    [
        ([0, 1, 4, 1], spaces.Discrete(5), ["action"]),
        ([[0, 1]] * 4, spaces.MultiBinary(2), ["action/0", "action/1"]),
        ([[2, 1]] * 4, spaces.MultiDiscrete([3, 2]), ["action/0", "action/1"]),
        ([[0.5], [0], [-3], [1]], spaces.Box(-3, 3), ["action"]),
        (
            {"b": np.ones(4), "a": (np.arange(4), np.ones((4, 1), bool))},
            spaces.Dict(
                a=spaces.Tuple([spaces.Discrete(4), spaces.MultiBinary(1)]), b=spaces.Box(-1, 1)
            ),
            ["a/0", "a/1", "b"],
        ),
    ],
)
def test_spaces_are_inferred_from_arrays(actions, expected_space, expected_names):
    demonstrations = Demonstrations.from_arrays(np.eye(4), actions, [2, 4]).select([0])
    assert demonstrations.preprocessing is None
    assert demonstrations.observation_space == spaces.Box(-np.inf, np.inf, (4,))
    assert demonstrations.action_space == expected_space
    assert demonstrations.control_names == expected_names
