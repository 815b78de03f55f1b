"""The named augmentations against SciPy and their documented ranges, and their use in training."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import ndimage
from scipy.spatial.transform import Rotation

from scil_imitation import Demonstrations
from scil_imitation.augmentation.pipeline import AUGMENTATION_NAMES, AugmentationPipeline
from scil_imitation.space_utils import images
from tests.helpers import (
    IMAGE_SPACE,
    VECTOR_SPACE,
    flatten_weights,
    make_trained_trainer,
    sample_space,
)


def apply_augmentation(augmentation, pixels, demonstrations=None):
    th.manual_seed(0)
    augment = AugmentationPipeline(augmentation, spaces.Box(0, 255, pixels.shape[1:], pixels.dtype))
    if demonstrations is not None:
        augment.fit_stack_depths(demonstrations)
    original = pixels.copy()
    result = augment(th.from_numpy(pixels)).numpy()
    np.testing.assert_array_equal(pixels, original)
    assert (result.shape, result.dtype) == (pixels.shape, pixels.dtype)
    return result


@pytest.mark.parametrize("name", AUGMENTATION_NAMES)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("shape", [(6, 36, 44), (36, 44, 6), (2, 36, 44, 3)])
def test_parameters_are_shared_within_a_stack_and_differ_between_stacks(name, dtype, shape):
    planes = np.tile(sample_space(IMAGE_SPACE, 1), (12, 2, 1, 1)).astype(dtype)
    result = images.to_planes(apply_augmentation(name, images.from_planes(planes, shape).copy()))
    np.testing.assert_array_equal(result[:, :3], result[:, 3:])
    assert len(np.unique(result, axis=0)) > 1
    assert 0 <= result.min() <= result.max() <= 255


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("blur", lambda x: ndimage.gaussian_filter(x, (0, 0, 1, 1), mode="nearest", radius=2)),
        ("flip", lambda x: x[..., ::-1]),
    ],
)
def test_half_of_the_images_match_reference_transform(name, reference):
    pixels = sample_space(IMAGE_SPACE, 100).astype(np.float32)
    result = apply_augmentation(name, pixels)
    is_modified = (result != pixels).any(axis=(1, 2, 3))
    assert is_modified.mean() == pytest.approx(0.5, abs=0.15)
    np.testing.assert_allclose(result[is_modified], reference(pixels)[is_modified], atol=1e-3)


def test_rotation_preserves_distances_in_non_square_image():
    pixels = np.zeros((50, 1, 41, 101), np.float32)
    pixels[:, 0, 20, 90] = 255
    centroids = np.array(
        [ndimage.center_of_mass(image[0]) for image in apply_augmentation("rotate", pixels)]
    )
    dy, dx = (centroids - [20, 50]).T
    np.testing.assert_allclose(np.hypot(dy, dx), 40, atol=0.1)
    assert 4 < np.abs(np.degrees(np.arctan2(dy, dx))).max() < 5.1


def test_color_rotates_hue_about_the_grey_axis():
    color = np.array([200, 50, 20], np.float32)
    result = apply_augmentation("color", np.tile(color[:, None, None], (50, 1, 16, 16)))[:, :, 0, 0]
    gains = result.sum(axis=1) / color.sum()
    assert 0.05 < np.abs(gains - 1).max() <= 0.1
    rotations = Rotation.from_rotvec(np.linspace(-0.15, 0.15, 999)[:, None] * np.ones(3) / 3**0.5)
    errors = np.abs(result[:, None] / gains[:, None, None] - rotations.apply(color)).max(axis=2)
    assert errors.min(axis=1).max() < 0.05
    assert np.ptp(errors.argmin(axis=1)) > 800


def test_color_does_not_treat_three_greyscale_frames_as_rgb():
    frames = sample_space(spaces.Box(1, 200, (1, 16, 16), np.uint8), 40)
    demonstrations = Demonstrations.from_arrays(frames, np.zeros(40)).stack_frames(3)
    pixels = demonstrations.observations(range(5, 9)).astype(np.float32)
    assert (
        np.ptp(apply_augmentation("color", pixels, demonstrations) / pixels, axis=(1, 2, 3)).max()
        < 1e-5
    )


def test_noise_and_erase_have_documented_magnitudes():
    pixels = np.full((200, 1, 40, 40), 50, np.float32)
    assert apply_augmentation("noise", pixels).std() == pytest.approx(2.55, rel=0.02)
    erased = apply_augmentation("erase", pixels)[:, 0] == 127.5
    heights = erased.any(axis=2).sum(axis=1)
    assert (heights > 0).mean() == pytest.approx(0.5, abs=0.1)
    assert (heights[heights > 0].min(), heights.max()) == (4, 16)


def test_augmentation_skips_validation_and_inference():
    batch_sizes = []

    def zero_images(planes):
        batch_sizes.append(len(planes))
        return th.zeros_like(planes)

    space = spaces.Dict({"screen": IMAGE_SPACE, "speed": VECTOR_SPACE})
    trainer = make_trained_trainer(space, augmentation=zero_images, validation=0.4, n_batches=2)
    trainer.policy.predict(space.sample())
    assert batch_sizes == [16, 16]
    baseline = make_trained_trainer(space, validation=0.4, n_batches=2)
    assert not th.equal(flatten_weights(trainer.policy), flatten_weights(baseline.policy))


def test_transform_that_changes_shape_raises():
    with pytest.raises(ValueError, match="must keep their shape"):
        apply_augmentation(lambda planes: planes[..., :20], sample_space(IMAGE_SPACE, 2))
