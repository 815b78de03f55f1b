"""The columns of an input log are matched by name to the parts of the action space."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Tuple

from scil_imitation import SCILBC, load_demonstrations, objectives
from scil_imitation.evaluation.video import open_video_writer

SCALAR_SPACE = Box(0, 9, (1,))
PAIR_SPACE = Box(0, 9, (2,))


def load_recording(directory, header, **options):
    """Load a recording whose action column i holds i."""
    directory.mkdir(exist_ok=True)
    with open_video_writer(directory / "run.mp4", 10) as write_frame:
        for index in range(4):
            write_frame(np.full((16, 16, 3), 50 * index, np.uint8))
    values = ",".join(map(str, range(header.count(",") + 1)))
    rows = "".join(f"{index / 10},{index // 2},{values}\n" for index in range(4))
    (directory / "run.csv").write_text(f"time,episode,{header}\n{rows}")
    return load_demonstrations(directory, size=(16, 16), **options)


def get_training_action(demonstrations, action_space):
    """Return the flat action that the trainer's batches hold."""
    actions = []

    class ActionProbe(objectives.Objective):
        def terms(self, sample):
            actions.extend(sample.acts.tolist())
            return {"loss": sample.embeddings.mean()}

    trainer = SCILBC(
        observation_space=Box(0, 255, (16, 16, 3), np.uint8),
        action_space=action_space,
        demonstrations=demonstrations,
        objectives=[ActionProbe()],
        rng=np.random.default_rng(0),
    )
    trainer.train(n_batches=1, progress_bar=False)
    return actions[0]


@pytest.mark.parametrize(
    ("header", "action_space", "expected"),
    [
        ("steer,gas", Dict(gas=SCALAR_SPACE, steer=SCALAR_SPACE), [1, 0]),
        ("STEER,gas", Dict(Gas=SCALAR_SPACE, Steer=SCALAR_SPACE), [1, 0]),
        ("steer,gas", PAIR_SPACE, [0, 1]),
        ("steer,gas", Tuple([SCALAR_SPACE, SCALAR_SPACE]), [0, 1]),
        ("stick_x,fire,StickY", Dict(fire=SCALAR_SPACE, stick=PAIR_SPACE), [1, 0, 2]),
        ("stick[1],stick[0],fire", Dict(fire=SCALAR_SPACE, stick=PAIR_SPACE), [2, 1, 0]),
        ("turn,walk,fire", Dict(fire=SCALAR_SPACE, stick=PAIR_SPACE), [2, 0, 1]),
        ("Left Trigger,left", Dict(left=SCALAR_SPACE, leftTrigger=SCALAR_SPACE), [1, 0]),
        ("b10,b1", Dict(b1=SCALAR_SPACE, b10=SCALAR_SPACE), [1, 0]),
        ("y,x,fire", Dict(fire=SCALAR_SPACE, move=Dict(x=SCALAR_SPACE, y=SCALAR_SPACE)), [2, 1, 0]),
        (
            "b.x,a/y,a_x",
            Dict(a=Dict(x=SCALAR_SPACE, y=SCALAR_SPACE), b=Dict(x=SCALAR_SPACE)),
            [2, 1, 0],
        ),
        (
            "gear,steer,gas",
            Tuple([Dict(gas=SCALAR_SPACE, steer=SCALAR_SPACE), SCALAR_SPACE]),
            [2, 1, 0],
        ),
    ],
)
def test_columns_match_keys_by_name(tmp_path, header, action_space, expected):
    demonstrations = load_recording(tmp_path, header)
    assert get_training_action(demonstrations, action_space) == expected
    assert demonstrations.actions[0].tolist() == sorted(expected)


@pytest.mark.parametrize("header", ["turn,walk,fire", "stick_x,stick_y,stick_z", "button,stick"])
def test_unmatched_columns_are_rejected(tmp_path, header):
    with pytest.raises(ValueError, match=r"columns=\{"):
        get_training_action(
            load_recording(tmp_path, header), Dict(button=SCALAR_SPACE, stick=PAIR_SPACE)
        )


def test_listed_columns_keep_their_order_unless_they_name_keys(tmp_path):
    demonstrations = load_recording(tmp_path, "steer,gas", columns=["steer", "gas"])
    assert get_training_action(demonstrations, Dict(a=SCALAR_SPACE, b=SCALAR_SPACE)) == [0, 1]
    assert get_training_action(demonstrations, Dict(gas=SCALAR_SPACE, steer=SCALAR_SPACE)) == [1, 0]


def test_column_names_persist_through_select_save_and_join(tmp_path):
    demonstrations = load_recording(tmp_path / "videos", "steer,gas")
    paths = [tmp_path / "first.safetensors", tmp_path / "second.safetensors"]
    for index, path in enumerate(paths):
        demonstrations.select([index]).stack_frames(1).save(path)
    for source in (paths[0], paths):
        action = get_training_action(
            load_demonstrations(source), Dict(gas=SCALAR_SPACE, steer=SCALAR_SPACE)
        )
        assert action == [1, 0]


def test_join_rejects_different_column_names(tmp_path):
    paths = [tmp_path / "first.safetensors", tmp_path / "second.safetensors"]
    for index, header in enumerate(["steer,gas", "gas,steer"]):
        load_recording(tmp_path / "videos", header).select([index]).save(paths[index])
    with pytest.raises(ValueError, match=r"\['gas', 'steer'\].*\['steer', 'gas'\]"):
        load_demonstrations(paths)
