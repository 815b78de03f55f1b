"""Event logs, blank cells, clocks, step rates and excluded ranges."""

import json
from fractions import Fraction

import av
import numpy as np
import pytest

from scil_imitation import load_demonstrations

EPOCH = 1_750_000_000.25
ISO_MINUTE = "2025-06-15T15:06"
# (time, control, value): w is held, space is tapped between two steps, and the mouse moves.
EVENTS = [
    (0.0, "dx", 1),
    (0.1, "w", 1),
    (0.21, "dx", 3),
    (0.27, "dx", 4),
    (0.4, "w", 0),
    (0.53, "space", 1),
    (0.56, "space", 0),
    (0.95, "dx", -2),
]
EXPECTED = {
    "dx": [1, 0, 7, 0, 0, 0, 0, 0, 0, -2],
    "space": [0, 0, 0, 0, 0, 1, 0, 0, 0, 0],
    "w": [0, 1, 1, 1, 0, 0, 0, 0, 0, 0],
}


def write_video(path, rate=20, seconds=1, creation_time=None):
    """Write a lossless video whose frame i has the gray level i."""
    with av.open(str(path.with_suffix(".mkv")), "w") as container:
        if creation_time:
            container.metadata["creation_time"] = creation_time
        stream = container.add_stream("ffv1", Fraction(rate), width=16, height=16, pix_fmt="bgr0")
        for index in range(round(rate * seconds)):
            pixels = np.full((16, 16, 4), index, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "bgra")))
        container.mux(stream.encode())


def format_events(events=EVENTS, format_time=str):
    rows = "".join(f"{format_time(time)},{name},{value}\n" for time, name, value in events)
    return "time,control,value\n" + rows


def get_controls(demonstrations):
    return dict(zip(demonstrations.control_names, demonstrations.actions.T.tolist(), strict=True))


def get_frame_numbers(demonstrations):
    return demonstrations.observations(range(len(demonstrations)))[:, 0, 0, 0].tolist()


@pytest.fixture
def load_log(tmp_path):
    def load_log(log, video=None, suffix=".csv", **options):
        write_video(tmp_path / "run", **video or {})
        (tmp_path / f"run{suffix}").write_text(log)
        return load_demonstrations(tmp_path, **{"size": (16, 16), "fps": 10} | options)

    return load_log


@pytest.mark.parametrize(
    ("header", "key_row", "mouse_row", "states"),
    [
        ("time,control,value", "{name},{state}", "dx,{value}", ["0", "1"]),
        ("time,control,value", "'{name}',{state}", "dx,{value}", ["UP", "Down"]),
        ("time,event,value", "{name},{state}", "dx,{value}", ["false", "true"]),
        ("time,key,event,dx", "{name},{state},", ",move,{value}", ["release", "press"]),
        ("time,type,key,dx,dy", "{state},{name}", "mouse_move,,{value},0", ["keyup", "keydown"]),
        ("time,device,input,state", "keyboard,{name},{state}", "mouse,dx,{value}", ["up", "down"]),
    ],
)
def test_event_layouts_load_identically(load_log, header, key_row, mouse_row, states):
    lines = [header]
    for time, name, value in EVENTS:
        row = mouse_row if name == "dx" else key_row
        lines.append(f"{time}," + row.format(name=name, value=value, state=states[value == 1]))
    assert get_controls(load_log("\n".join(lines))) == EXPECTED


def test_state_log_with_blank_cells_equals_event_log(load_log):
    rows = [
        ",".join([str(time), *(str(value) if name == column else "" for column in EXPECTED)])
        for time, name, value in EVENTS
    ]
    assert get_controls(load_log("\n".join(["time,dx,space,w", *rows]))) == EXPECTED


@pytest.mark.parametrize(("header", "pressed"), [("w", "1"), ("keys", "w")])
def test_polled_log_may_mark_only_pressed_keys(load_log, header, pressed):
    rows = [f"{index / 20},{pressed if 2 <= index < 8 else ''},{index}" for index in range(20)]
    controls = get_controls(load_log("\n".join([f"time,{header},mouse_dx", *rows])))
    assert controls == {"w": EXPECTED["w"], "mouse_dx": list(range(1, 40, 4))}


def test_random_events_match_slow_loop(load_log):
    rng = np.random.default_rng(0)
    # No event is within the latency and rounding tolerances of a step's start.
    times = np.unique(rng.integers(50, size=120) / 10 + rng.integers(20, 99, size=120) / 1000)
    presses = times[:96:2].reshape(-1, 2)
    movements = [(time, "dx", int(rng.integers(-9, 10))) for time in times[1::2]]
    events = [(down, "w", 1) for down, _ in presses] + [(up, "w", 0) for _, up in presses]
    controls = get_controls(load_log(format_events(sorted(events + movements)), {"seconds": 5}))
    for step in range(50):
        start = step / 10
        stop = start + 0.1
        assert controls["dx"][step] == sum(dx for time, _, dx in movements if start <= time < stop)
        assert controls["w"][step] == any(
            down <= start < up or start < down < up < stop for down, up in presses
        )


def test_evdev_and_key_case_and_unordered_rows(load_log):
    log = "time,type,code,value\n0.1,EV_KEY,KEY_W,1\n0.1,EV_SYN,SYN_REPORT,0\n0.3,EV_KEY,KEY_W,2\n"
    log += "0.4,EV_KEY,key_w,0\n0.25,EV_REL,REL_X,5\n0.5,EV_ABS,ABS_X,255\n0.8,EV_ABS,ABS_X,128\n"
    assert get_controls(load_log(log)) == {
        "ABS_X": [128] * 5 + [255] * 3 + [128] * 2,
        "KEY_W": EXPECTED["w"],
        "REL_X": [0, 0, 5] + [0] * 7,
    }


@pytest.mark.parametrize(
    "format_time",
    [
        lambda time: EPOCH + time,
        lambda time: round((EPOCH + time) * 1e3),
        lambda time: round((EPOCH + time) * 1e6),
        lambda time: round((EPOCH + time) * 1e9),
        lambda time: f"{ISO_MINUTE}:{40.25 + time:.3f}Z",
        lambda time: f"2025-06-15 20:36:{40.25 + time:.3f}",
        lambda time: f"2025-06-15T17:06:{40.25 + time:.3f}+02:00",
    ],
)
def test_epoch_times_start_at_first_row_or_creation_time(load_log, format_time):
    assert get_controls(load_log(format_events(EVENTS, format_time))) == EXPECTED
    video = {"creation_time": f"{ISO_MINUTE}:40.250000Z"}
    controls = get_controls(load_log(format_events(EVENTS[1:-1], format_time), video))
    assert controls == EXPECTED | {"dx": [0, 0, 7] + [0] * 7}


@pytest.mark.parametrize(
    "start_time", [EPOCH, EPOCH * 1e3, f"{ISO_MINUTE}:40.25Z", {"RUN": EPOCH}, {"run.mkv": EPOCH}]
)
def test_start_time_resolves_ambiguous_epoch_log(load_log, start_time):
    log = format_events(EVENTS[1:-1], lambda time: EPOCH + time)
    video = {"creation_time": f"{ISO_MINUTE}:40Z"}
    with pytest.raises(ValueError, match=r"Pass start_time.*'creation_time'"):
        load_log(log, video)
    assert get_controls(load_log(log, video, start_time=start_time))["w"] == EXPECTED["w"]


def test_start_marker_is_first_frame(load_log):
    log = format_events([(0, "recording_start", ""), *EVENTS[1:-1]], lambda time: EPOCH + time)
    assert get_controls(load_log(log))["w"] == EXPECTED["w"]


def test_polled_clock_restarts_each_episode(load_log):
    rows = [f"{index % 8 / 20},{index}" for index in range(20)]
    log = "\n".join(["time,index", *rows])
    demonstrations = load_log(log)
    assert demonstrations.episode_ends.tolist() == [4, 8, 10]
    assert get_controls(demonstrations)["index"] == get_frame_numbers(demonstrations)
    with pytest.raises(ValueError, match="episode_starts"):
        load_log(log, {"seconds": 2})
    demonstrations = load_log(log, {"seconds": 2}, episode_starts=[0, 1, 1.8])
    assert get_frame_numbers(demonstrations) == [0, 2, 4, 6, 20, 22, 24, 26, 36, 38]
    assert get_controls(demonstrations)["index"] == list(range(0, 20, 2))


def test_event_clock_restart_releases_keys(load_log):
    log = "time,episode,key,event\n0.3,a,w,down\n0.2,b,w,down\n0.3,b,w,up\n"
    demonstrations = load_log(log, episode_starts=[0, 0.5])
    assert demonstrations.episode_ends.tolist() == [5, 10]
    assert get_controls(demonstrations)["w"] == [0, 0, 0, 1, 1, 0, 0, 1, 0, 0]


def test_fps_unifies_frame_rates_and_controls(tmp_path):
    for name, rate, events in [("a", 60, EVENTS), ("b", 24, [(0.5, "q", 1)])]:
        write_video(tmp_path / name, rate)
        (tmp_path / f"{name}.csv").write_text(format_events(events))
    demonstrations = load_demonstrations(tmp_path, size=(16, 16), fps=10)
    expected_frames = [round(step * rate / 10) for rate in (60, 24) for step in range(10)]
    assert get_frame_numbers(demonstrations) == expected_frames
    expected = {name: values + [0] * 10 for name, values in EXPECTED.items()}
    assert get_controls(demonstrations) == expected | {"q": [0] * 15 + [1] * 5}
    assert demonstrations.preprocessing.step_rate == 10


def test_exclude_splits_episodes_and_drops_unused_controls(load_log):
    demonstrations = load_log(format_events(), exclude=[(0, 0.1), (0.5, 0.7), (0.9, None)])
    assert get_frame_numbers(demonstrations) == [2, 4, 6, 8, 14, 16]
    assert demonstrations.episode_ends.tolist() == [4, 6]
    assert get_controls(demonstrations) == {"dx": [0, 7, 0, 0, 0, 0], "w": [1, 1, 1, 0, 0, 0]}


def test_unused_columns_are_zero_if_allowed(load_log):
    demonstrations = load_log(format_events(), columns=["jump", "w"], allow_unused_columns=True)
    assert get_controls(demonstrations) == {"jump": [0] * 10, "w": EXPECTED["w"]}


@pytest.mark.parametrize("progress_bar", [False, True])
def test_progress_bar_counts_steps(load_log, capsys, progress_bar):
    load_log(format_events(), progress_bar=progress_bar)
    assert ("10/10" in capsys.readouterr().err) == progress_bar


def test_relative_option_resolves_signed_mouse_coordinate(load_log):
    log = format_events().replace("dx", "mouse_x")
    with pytest.raises(ValueError, match="relative="):
        load_log(log)
    assert get_controls(load_log(log, relative="mouse_x"))["mouse_x"] == EXPECTED["dx"]
    assert get_controls(load_log(log, relative=[]))["mouse_x"][2:4] == [3, 4]


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        ("time,key,event\n0,w,down\n0.5,w,dwon\n", {}, "line 3: the event 'w dwon'"),
        ("time,key,event,dx\n0,w,down,\n0.5,,move,(3)\n", {}, r"line 3: the dx '\(3\)'"),
        ("time,note,up,down\n0,menu,0,1\n", {}, r"the note 'menu'.*columns="),
        ("time,a,b,value\n0,x,y,1\n", {}, "control_column"),
        ("time,fire,x\n0,,0\n0.5,1,1\n0.9,,2\n", {}, "blank="),
        ("time,x\n01/02/2025 10:00:00,1\n", {}, "ISO 8601"),
        (format_events(format_time=lambda time: 1000 * time), {}, "time_unit"),
        (format_events(), {"columns": ["w", "jump"]}, r"\['jump'\], which no log"),
        (format_events(), {"fps": 30}, "exceeds the video's 20 fps"),
        (format_events(), {"frame_skip": 2}, "pass only one"),
        (format_events(), {"crop": (0, 8, 16, 16)}, "does not fit"),
        (format_events(), {"exclude": [(0, 5)]}, "leaves no steps"),
        (format_events(), {"exclude": [(0.5, 0.2)]}, "start < end"),
        (format_events(), {"exclude": [(EPOCH, EPOCH + 1)]}, "since the first frame"),
        (format_events(), {"start_time": {"other": 0}}, "'other'"),
        (format_events(), {"start_time": "noon"}, "start_time='noon'"),
    ],
)
def test_ambiguous_log_or_invalid_option_is_rejected(load_log, log, options, message):
    with pytest.raises(ValueError, match=message):
        load_log(log, **options)


def test_vpt_lines_pair_with_frames(load_log):
    steps = [
        {
            "mouse": {
                "dx": float(index),
                "dy": -1.0,
                "buttons": [0] if index < 8 else [],
                "newButtons": [0] if index in (0, 6) else [],
            },
            "keyboard": {"keys": ["key.keyboard.w"] if 2 <= index < 8 else []},
            "hotbar": 4 if index < 11 else 2,
        }
        for index in range(20)
    ]
    log = "\n".join(map(json.dumps, steps))
    assert get_controls(load_log(log, suffix=".jsonl")) == {
        "key.keyboard.3": EXPECTED["space"],
        "key.keyboard.w": EXPECTED["w"],
        "mouse_button_0": [0, 0, 0, 1] + [0] * 6,
        "mouse_dx": list(range(1, 40, 4)),
        "mouse_dy": [-2] * 10,
    }
    with pytest.raises(ValueError, match=r"20 lines.*40 frames"):
        load_log(log, {"seconds": 2}, suffix=".jsonl")
    with pytest.raises(ValueError, match="line 21"):
        load_log(log + "\n{}", suffix=".jsonl")
