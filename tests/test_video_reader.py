"""The reader for videos with CSV input logs."""

from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scil_imitation import load_demonstrations
from scil_imitation.data.readers import input_log, tables
from scil_imitation.evaluation.video import open_video_writer

LOG = "time,x,fire\n0,0.5,0\n0.25,-0.5,1\n0.4,0.25,0\n0.9,1,1\n"
EXPECTED_ACTIONS = [[0.5, 0]] * 3 + [[-0.5, 1]] + [[0.25, 0]] * 5 + [[1, 1]]


def write_video(path, times_ms=range(0, 1000, 100)):
    """Write a video whose frame i has the red value 20 * i."""
    with av.open(str(path), "w") as video:
        stream = video.add_stream("h264", width=48, height=32, options={"qp": "0"})
        stream.codec_context.time_base = Fraction(1, 1000)
        for index, time in enumerate(times_ms):
            pixels = np.full((32, 48, 3), [20 * index, 0, 0], np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = time
            frame.time_base = Fraction(1, 1000)
            video.mux(stream.encode(frame))
        video.mux(stream.encode())


@pytest.fixture
def load_with_log(tmp_path):
    write_video(tmp_path / "run.mp4")

    def load_with_log(log=LOG, **options):
        (tmp_path / "run.csv").write_bytes(log if isinstance(log, bytes) else log.encode())
        return load_demonstrations(tmp_path / "run.mp4", **options)

    return load_with_log


def get_frame_numbers(demonstrations):
    return (
        (demonstrations.observations(range(len(demonstrations)))[:, 0, 0, 0] / 20).round().tolist()
    )


def test_each_frame_gets_most_recent_input(load_with_log):
    demonstrations = load_with_log(size=(16, 24))
    assert demonstrations.actions.tolist() == EXPECTED_ACTIONS
    assert get_frame_numbers(demonstrations) == list(range(10))
    assert demonstrations.observations([9]).shape == (1, 16, 24, 3)


@pytest.mark.parametrize(
    ("options", "frames", "rows"),
    [
        ({"action_delay": 0.2}, range(8), range(2, 10)),
        ({"action_delay": -0.1}, range(1, 10), range(9)),
        ({"start_time": 0.3}, range(7), range(3, 10)),
        ({"frame_skip": 3}, range(0, 10, 3), range(0, 10, 3)),
    ],
)
def test_alignment_options_select_frames_and_rows(load_with_log, options, frames, rows):
    demonstrations = load_with_log(**options)
    assert get_frame_numbers(demonstrations) == list(frames)
    assert demonstrations.actions.tolist() == [EXPECTED_ACTIONS[row] for row in rows]


def test_downscaling_matches_opencv_area_interpolation(tmp_path):
    blocks = np.random.default_rng(0).integers(256, size=(18, 32, 3), dtype=np.uint8)
    screen = blocks.repeat(20, axis=0).repeat(20, axis=1)
    with open_video_writer(tmp_path / "run.mp4", 10) as write:
        write(screen)
    (tmp_path / "run.csv").write_text(LOG)
    actual = load_demonstrations(tmp_path, size=(42, 50)).observations([0])[0]
    expected = cv2.resize(screen, (50, 42), interpolation=cv2.INTER_AREA)
    assert np.abs(actual - expected.astype(int)).mean() < 3


def test_dropped_frames_and_timestamp_offset_preserve_alignment(tmp_path):
    write_video(tmp_path / "RUN.MKV", [5000, 5030, 5400, 5900])
    (tmp_path / "run.csv").write_text(LOG)
    assert load_demonstrations(tmp_path).actions[:, 0].tolist() == [0.5, 0.5, 0.25, 1]


@pytest.mark.parametrize(
    "log",
    [
        LOG.replace(",", ";").replace(".", ","),
        LOG.replace(",", "\t"),
        LOG.replace(",", ", ").replace("\n", ",,\r\n"),
        LOG.upper().replace("\n", "\r"),
        LOG.replace(",1\n", ",TRUE\n").replace("0.25,0", '"0,25",false'),
        "\ufeffsep=,\nRun 3, time\n\n" + LOG.replace("\n", "\n,,\n"),
        "Prüfung\n".encode("cp1252") + LOG.encode(),
        "x,Time (ms),fire\n0.5,0,0\n-0.5,250,1\n0.25,400,0\n1,900,1",
        LOG.replace("\n0", "\n00:00:00"),
    ],
)
def test_log_dialects_load_identically(load_with_log, log):
    assert load_with_log(log).actions.tolist() == EXPECTED_ACTIONS


def test_column_mapping_and_episode_column_are_applied(load_with_log):
    log = "clock,episode,x,fire\n0,a,0.5,0\n250,,-0.5,1\n400,b,0.25,0\n900,b,1,1\n"
    demonstrations = load_with_log(
        log, time_column="Clock", time_unit="ms", columns={"b": "FIRE", "a": ["x", "x"]}
    )
    assert demonstrations.episode_ends.tolist() == [4, 10]
    assert (demonstrations.actions["a"][3].tolist(), demonstrations.actions["b"][3].tolist()) == (
        [-0.5, -0.5],
        [1],
    )
    assert get_frame_numbers(demonstrations) == list(range(10))


def test_columns_accepts_nested_mapping(load_with_log):
    actions = load_with_log(columns={"pad": {"axis": "x", 0: ["fire"]}}).actions
    assert np.hstack([actions["pad/axis"], actions["pad/0"]]).tolist() == EXPECTED_ACTIONS


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (LOG.replace("time", "when"), {}, "time_column"),
        (LOG.replace("x", "t"), {}, "could all be the time"),
        (LOG.replace("-0.5", "left"), {}, "line 3: the x 'left' is not a number"),
        (LOG.replace("-0.5,", ""), {}, "line 3: the row has 2 fields"),
        (LOG.replace("-0.5", "nan"), {}, "line 3: .* finite"),
        (LOG.replace("-0.5", "-0,5"), {}, "line 3: the row has 4 fields"),
        (LOG.replace("0.4,", "0.1,"), {}, "line 4: .* before the previous row"),
        (LOG.replace("0.9,", "900,"), {}, "time_unit"),
        (LOG.replace("0.9,", "0.5,").replace("\n0", "\n1700000000"), {}, "start_time"),
        (LOG.replace("-0.5", '"1,250"'), {}, "'1,250' may have a thousands separator"),
        ("time;x\n0;1.250\n0,5;3", {}, "'1.250' may have a thousands separator"),
        (LOG.encode("utf-16"), {}, "UTF-8"),
        ("time,x\n", {}, "no rows"),
        (LOG, {"columns": ["x", "y"]}, "the column 'y'"),
        (LOG, {"size": 84}, "height, width"),
        (LOG, {"size": (10**6, 84)}, "4096"),
        (LOG, {"rate": 10}, "frame_skip"),
    ],
)
def test_invalid_log_or_option_is_rejected(load_with_log, log, options, message):
    with pytest.raises(ValueError, match=message):
        load_with_log(log, **options)


def test_invalid_files_are_rejected(load_with_log, tmp_path, monkeypatch):
    load_with_log()
    write_video(tmp_path / "second.mp4")
    with pytest.raises(ValueError, match=r"second\.mp4 has no log"):
        load_demonstrations(tmp_path)
    (tmp_path / "second.csv").write_text(LOG.replace("x,fire", "fire,x"))
    with pytest.raises(ValueError, match=r"second\.csv has the columns"):
        load_demonstrations(tmp_path)
    write_video(tmp_path / "second.mkv")
    with pytest.raises(ValueError, match="share one log"):
        load_demonstrations(tmp_path)
    for content in (b"", b"ffconcat version 1.0\nfile second.mp4\n"):
        (tmp_path / "run.mp4").write_bytes(content)
        with pytest.raises(ValueError, match="not a video"):
            load_with_log()
    monkeypatch.setattr(tables, "_MAX_FILE_BYTES", 10)
    with pytest.raises(ValueError, match="split the recording"):
        load_with_log()


@given(
    rows=st.lists(st.lists(st.integers(-99, 99), min_size=2, max_size=2), min_size=1, max_size=6),
    dialect=st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", "."), ("\t", ",")]),
    line_end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    preamble=st.sampled_from([[], ["\ufeffSession 3"], ["", "My run", ""]]),
)
def test_read_log_is_invariant_to_dialect(
    tmp_path_factory, rows, dialect, line_end, case, preamble
):
    separator, decimal_mark = dialect
    table = np.column_stack([np.arange(len(rows)), rows]) / 4
    cells = [[f"{value:.2f}".replace(".", decimal_mark) for value in row] for row in table]
    lines = [separator.join(row) for row in [map(case, ["time", "x", "y"]), *cells]]
    path = tmp_path_factory.mktemp("log") / "run.csv"
    path.write_bytes(line_end.join([*preamble, *lines]).encode())
    log = input_log.read_log(path, input_log.LogOptions())
    values = [track.values for track in log.tracks.values()]
    np.testing.assert_array_equal(np.column_stack([log.times, *values]), table)
