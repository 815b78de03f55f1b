"""Frame order, orientation and color of decoded videos."""

import struct

import av
import cv2
import numpy as np
import pytest

from scil_imitation import load_demonstrations

FRAME_COUNT = 60
B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:scenecut=0:keyint=20", "crf": "10"}


def write_video(path, frames, codec="h264", options=None, **codec_attributes):
    """Write a 30 fps video, and a log whose row i contains i."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 30, options=options or {"preset": "ultrafast"})
        attributes = {"width": frames[0].width, "height": frames[0].height} | codec_attributes
        for name, value in attributes.items():
            setattr(stream.codec_context, name, value)
        for frame in frames:
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    rows = "".join(f"{index / 30},{index}\n" for index in range(len(frames)))
    path.with_suffix(".csv").write_text("time,index\n" + rows)


def make_numbered_frames():
    """Frame i has the gray level 4 * i."""
    arrays = [np.full((32, 48, 3), 4 * index, np.uint8) for index in range(FRAME_COUNT)]
    return [av.VideoFrame.from_ndarray(array, "rgb24") for array in arrays]


def get_frame_numbers(demonstrations):
    frames = demonstrations.observations(range(len(demonstrations)))
    return (frames.mean(axis=(1, 2, 3)) / 4).round().tolist()


def remux_video(source, destination, first_packet=0, shift=0):
    with av.open(str(source)) as reader, av.open(str(destination), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for packet in [packet for packet in reader.demux() if packet.size][first_packet:]:
            packet.pts += int(shift / packet.time_base)
            if packet.dts is not None:
                packet.dts += int(shift / packet.time_base)
            packet.stream = stream
            writer.mux(packet)
    source.unlink()


@pytest.mark.parametrize("frame_skip", [1, 4])
@pytest.mark.parametrize(
    ("suffix", "codec", "options"),
    [
        (".avi", "h264", B_FRAMES),
        (".avi", "h264", {"x264-params": "bframes=16:b-adapt=0:scenecut=0", "crf": "5"}),
        (".avi", "mpeg4", {"bf": "2", "qmax": "2"}),
        (".mp4", "h264", B_FRAMES),
        (".mkv", "h264", B_FRAMES),
        (".flv", "h264", B_FRAMES),
        (".webm", "libvpx-vp9", {"lossless": "1"}),
    ],
)
def test_frames_are_in_presentation_order(tmp_path, suffix, codec, options, frame_skip):
    write_video(tmp_path / f"run{suffix}", make_numbered_frames(), codec, options)
    demonstrations = load_demonstrations(tmp_path, size=(16, 16), frame_skip=frame_skip)
    expected = list(range(0, FRAME_COUNT, frame_skip))
    assert get_frame_numbers(demonstrations) == expected
    assert demonstrations.actions[:, 0].tolist() == expected


def test_b_frames_copied_from_avi_are_in_presentation_order(tmp_path):
    write_video(tmp_path / "run.avi", make_numbered_frames(), options=B_FRAMES)
    remux_video(tmp_path / "run.avi", tmp_path / "run.mp4")
    demonstrations = load_demonstrations(tmp_path, size=(16, 16))
    assert get_frame_numbers(demonstrations) == list(range(FRAME_COUNT))
    assert demonstrations.actions[:, 0].tolist() == list(range(FRAME_COUNT))


@pytest.mark.parametrize(
    ("name", "remux_options", "first_frame"),
    [("run.mkv", {"first_packet": 5}, 20), ("run.mov", {"shift": -0.5}, 15)],
    ids=["missing keyframe", "edit list"],
)
def test_cut_video_starts_at_first_displayed_frame(tmp_path, name, remux_options, first_frame):
    write_video(tmp_path / "run.mp4", make_numbered_frames(), options=B_FRAMES)
    remux_video(tmp_path / "run.mp4", tmp_path / name, **remux_options)
    demonstrations = load_demonstrations(tmp_path, size=(16, 16), start_time=first_frame / 30)
    assert get_frame_numbers(demonstrations) == list(range(first_frame, FRAME_COUNT))
    assert demonstrations.actions[:, 0].tolist() == list(range(first_frame, FRAME_COUNT))


def write_oriented_video(path, a, b, c, d):
    """Write colored blocks with the display matrix [[a, b], [c, d]], and return the pixels."""
    blocks = np.random.default_rng(0).integers(256, size=(2, 3, 3), dtype=np.uint8)
    pixels = blocks.repeat(16, axis=0).repeat(16, axis=1)
    write_video(path, [av.VideoFrame.from_ndarray(pixels, "rgb24") for _ in range(3)])
    content = bytearray(path.read_bytes())
    matrix_offset = content.rindex(b"tkhd") + 44
    struct.pack_into(">5i", content, matrix_offset, a << 16, b << 16, 0, c << 16, d << 16)
    path.write_bytes(content)
    return pixels


@pytest.mark.parametrize("matrix", [(0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0), (1, 0, 0, 1)])
def test_rotation_matches_opencv(tmp_path, matrix):
    write_oriented_video(tmp_path / "run.mp4", *matrix)
    capture = cv2.VideoCapture(str(tmp_path / "run.mp4"))
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    upright = cv2.cvtColor(capture.read()[1], cv2.COLOR_BGR2RGB)
    capture.release()
    expected = cv2.resize(upright, (16, 24), interpolation=cv2.INTER_AREA)
    actual = load_demonstrations(tmp_path, size=(24, 16)).observations([2])[0]
    assert np.abs(actual - expected.astype(int)).mean() < 4


@pytest.mark.parametrize(
    ("matrix", "transform"),
    [
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, 1, 0), lambda pixels: pixels.swapaxes(0, 1)),
    ],
)
def test_display_mirroring_is_applied(tmp_path, matrix, transform):
    expected = transform(write_oriented_video(tmp_path / "run.mp4", *matrix))
    actual = load_demonstrations(tmp_path, size=expected.shape[:2]).observations([0])[0]
    assert np.abs(actual - expected.astype(int)).mean() < 8


BT601 = (0.299, 0.114)
BT709 = (0.2126, 0.0722)
BT2020 = (0.2627, 0.0593)


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize(
    ("width", "height", "colorspace", "luma_weights"),
    [
        (64, 48, 1, BT709),
        (1280, 720, 1, BT709),
        (1280, 720, 6, BT601),
        (1280, 720, 9, BT2020),
        (1280, 720, 2, BT709),
        (720, 1280, 2, BT709),
        (720, 576, 2, BT601),
    ],
)
def test_colors_follow_tag_or_resolution(
    tmp_path, width, height, colorspace, luma_weights, is_full_range
):
    expected = np.array([30, 200, 60])
    red, green, blue = expected / 255
    red_weight, blue_weight = luma_weights
    luma = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    chroma = np.array([(blue - luma) / (1 - blue_weight), (red - luma) / (1 - red_weight)]) / 2
    if is_full_range:
        yuv = np.r_[255 * luma, 128 + 255 * chroma]
    else:
        yuv = np.r_[16 + 219 * luma, 128 + 224 * chroma]
    planes = yuv.round().astype(np.uint8).repeat(np.array([4, 1, 1]) * width * height // 4)
    frame = av.VideoFrame.from_ndarray(planes.reshape(-1, width), "yuv420p")
    color_range = 2 if is_full_range else 0
    write_video(tmp_path / "run.mp4", [frame], colorspace=colorspace, color_range=color_range)
    actual = load_demonstrations(tmp_path).observations([0])[0, 42, 42]
    np.testing.assert_allclose(actual, expected, atol=3)
