"""Pairing of video frames with log rows."""

import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest

from scil_imitation import load_demonstrations


def write_recording(path, frame_times, row_times, values=None):
    """Write a lossless video whose frame i encodes i, and a log whose row i defaults to i."""
    with av.open(str(path.with_suffix(".mkv")), "w") as container:
        stream = container.add_stream("ffv1", width=16, height=16, pix_fmt="bgr0")
        stream.codec_context.time_base = Fraction(1, 1000)
        for index, time in enumerate(frame_times):
            pixels = np.full((16, 16, 4), [0, index // 256, index % 256, 0], np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, "bgra")
            frame.pts = round(1000 * time)
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    values = range(len(row_times)) if values is None else values
    rows = "".join(f"{time},{value}\n" for time, value in zip(row_times, values, strict=True))
    path.with_suffix(".csv").write_text("time,value\n" + rows)


@pytest.fixture
def load_steps(tmp_path):
    def load_steps(frame_times, row_times, values=None, **options):
        """Return the frame index and the logged value of each step."""
        write_recording(tmp_path / "run", frame_times, row_times, values)
        demonstrations = load_demonstrations(tmp_path, size=(16, 16), **options)
        pixels = demonstrations.observations(range(len(demonstrations)))[:, 0, 0]
        return (pixels @ [1, 256, 0]).tolist(), demonstrations.actions[:, 0].tolist()

    return load_steps


def make_times(count, rate, max_latency=0.0):
    return np.arange(count) / rate + np.random.default_rng(0).uniform(0, max_latency, count)


@pytest.mark.parametrize(
    ("row_times", "options"),
    [
        (make_times(90, 20), {}),
        (make_times(90, 20, 0.01), {}),
        (make_times(90, 29), {}),
        (np.random.default_rng(0).exponential(0.04, 90).cumsum(), {}),
        (make_times(90, 60), {}),
        (np.arange(90), {}),
        (np.arange(1, 91), {}),
        (make_times(90, 30), {"time_unit": "ms"}),
        (1000 * make_times(90, 30), {}),
        (1.7e9 + make_times(90, 20), {"start_time": 1.7e9}),
    ],
)
def test_one_row_per_frame_overrides_clock(load_steps, row_times, options):
    frames, rows = load_steps(make_times(90, 30), row_times, **options)
    assert frames == rows == list(range(90))


def test_action_delay_uses_log_clock_if_frame_rate_is_mislabeled(load_steps):
    frames, rows = load_steps(make_times(90, 30), make_times(90, 20), action_delay=0.2)
    assert frames == list(range(86))
    assert rows == list(range(4, 90))


@pytest.mark.parametrize("row_count", [70, 89, 90, 91, 100])
@pytest.mark.parametrize(("rate", "latency"), [(30, 0.006), (30, 0.025), (60, 0.006), (120, 0.006)])
def test_late_rows_keep_their_frames(load_steps, rate, latency, row_count):
    frames, rows = load_steps(make_times(90, rate), make_times(row_count, rate, latency))
    assert frames == rows == list(range(min(row_count, 90)))


@pytest.mark.parametrize("missing_index", [3, 40, 85])
def test_late_rows_keep_their_frames_if_a_frame_is_missing(load_steps, missing_index):
    frame_times = np.delete(make_times(90, 30), missing_index)
    _, rows = load_steps(frame_times, make_times(90, 30, 0.006))
    assert rows == np.delete(np.arange(90), missing_index).tolist()


@pytest.mark.parametrize("missing_index", [3, 40, 85])
def test_late_rows_keep_their_frames_if_a_row_is_missing(load_steps, missing_index):
    row_times = np.delete(make_times(90, 30, 0.006), missing_index)
    _, rows = load_steps(make_times(90, 30), row_times, np.delete(np.arange(90), missing_index))
    assert rows == [index - (index == missing_index) for index in range(90)]


def test_late_rows_with_frame_skip_and_action_delay(load_steps):
    row_times = make_times(90, 30, 0.006)
    frames, rows = load_steps(make_times(90, 30), row_times, frame_skip=4, action_delay=0.1)
    assert frames == list(range(0, 87, 4))
    assert rows == list(range(3, 90, 4))


@pytest.mark.parametrize("rate", [7, 20, 32, 60, 250])
@pytest.mark.parametrize(("start", "end"), [(0, 5), (-2, 8), (1, 4), (0, 9), (-30, 60)])
def test_independent_log_matches_linear_search(load_steps, rate, start, end):
    frame_times = make_times(125, 25)
    row_times = (start + make_times(rate * (end - start) + 3, rate, 0.5 / rate)).round(2)
    frames, rows = load_steps(frame_times, row_times)
    is_covered = (row_times[0] - 1e-6 <= frame_times) & (frame_times <= row_times[-1] + 1e-6)
    assert frames == np.flatnonzero(is_covered).tolist()
    assert rows == [(row_times <= time + 1e-6).sum() - 1 for time in frame_times[is_covered]]


@pytest.mark.parametrize(
    ("frame_count", "row_times", "options", "message"),
    [
        (90, make_times(91, 20), {}, r"4\.500 s .* 2\.967 s"),
        (90, np.arange(0, 90, 2), {}, r"88\.000 s .* 2\.967 s .*time_unit"),
        (90, make_times(181, 60), {"time_unit": "ms"}, r"0\.003 s .* 2\.967 s .*time_unit"),
        (90, [0, 1, 2], {"time_unit": "ms"}, r"0\.002 s .* 2\.967 s .*time_unit"),
        (30, make_times(90, 30), {}, r"2\.967 s .* 0\.967 s .*truncated"),
        (300, [4, 5], {}, r"1\.000 s .* 9\.967 s .*add a row"),
        (300, [0, 0.1, 0.2], {}, r"0\.200 s .* 9\.967 s .*add a row"),
        (90, make_times(90, 30), {"action_delay": 5}, "action_delay=5"),
    ],
)
def test_mismatch_reports_both_durations(load_steps, frame_count, row_times, options, message):
    with pytest.raises(ValueError, match=message):
        load_steps(make_times(frame_count, 30), row_times, **options)


def test_truncated_file_reports_both_durations(tmp_path):
    write_recording(tmp_path / "run", make_times(300, 30), make_times(300, 30))
    content = (tmp_path / "run.mkv").read_bytes()
    (tmp_path / "run.mkv").write_bytes(content[: len(content) // 3])
    with pytest.raises(ValueError, match=r"log lasts 9\.967 s .* video lasts [23]\.\d+ s"):
        load_demonstrations(tmp_path)


@pytest.mark.parametrize("press_time", [1, 4, 8])
def test_last_change_lasts_until_video_ends(load_steps, press_time):
    _, pressed = load_steps(make_times(300, 30), [0, press_time, press_time + 1], [0, 1, 0])
    assert pressed == [30 * press_time <= index < 30 * (press_time + 1) for index in range(300)]


def test_repeated_last_row_ends_change_only_log(load_steps):
    frames, _ = load_steps(make_times(300, 30), [0, 4, 5, 8], [0, 1, 0, 0])
    assert frames == list(range(241))


@pytest.mark.parametrize("frame_skip", [1, 6])
def test_mixed_frame_rates_are_rejected(tmp_path, frame_skip):
    for rate in (60, 30):
        write_recording(tmp_path / f"at{rate}", make_times(rate, rate), make_times(100, 100))
    with pytest.raises(ValueError, match=rf"frame_skip={frame_skip}.*at60\.mkv.*at30\.mkv"):
        load_demonstrations(tmp_path, frame_skip=frame_skip)


def test_similar_frame_rates_are_accepted(tmp_path):
    write_recording(tmp_path / "a", make_times(60, 30), make_times(200, 100))
    write_recording(tmp_path / "b", make_times(60, 29.97), make_times(200, 100))
    assert load_demonstrations(tmp_path, frame_skip=6).episode_ends.tolist() == [10, 20]


@pytest.mark.parametrize("slow_rate", [30, 20, 5])
def test_variable_frame_rate_gives_one_step_duration(load_steps, slow_rate):
    frame_times = np.r_[make_times(120, 60), 2 + make_times(2 * slow_rate + 1, slow_rate)]
    frames, rows = load_steps(frame_times, make_times(401, 100), frame_skip=6)
    assert rows == list(range(0, 401, 10))
    assert frames == [(frame_times <= row / 100 + 1e-6).sum() - 1 for row in rows]


@pytest.mark.parametrize("line_count", [0, 1, 200])
def test_log_without_line_ends_is_rejected_before_it_is_read(tmp_path, line_count):
    write_recording(tmp_path / "run", [0], [0])
    with (tmp_path / "run.csv").open("w") as file:
        file.writelines(["time,value\n", *["0,0\n"] * 200][:line_count])
        file.truncate(200 * 2**20)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"run\.csv.*no line end"):
            load_demonstrations(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()
