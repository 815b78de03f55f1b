"""Timing cases for `load_demonstrations`, against a plain decoder of each format."""

import io
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from imitation.data import serialize

from benchmarks.timing import synthetic
from benchmarks.timing.runner import TimingCase, Workload, WorkloadPair
from scil_imitation import Demonstrations, load_demonstrations
from scil_imitation.evaluation.video import open_video_writer

_FRAME_SHAPE = (3, 32, 32)


def _generate_frames(count: int, height: int, width: int) -> Iterator[np.ndarray]:
    """Return scrolling blocks, which compress like game frames; noise is incompressible."""
    blocks = np.random.default_rng(0).integers(4, size=(12, 16, 3), dtype=np.uint8) * 80
    scene = cv2.resize(blocks, (width, height), interpolation=cv2.INTER_NEAREST)
    return (np.roll(scene, (step // width, step), axis=(0, 1)) for step in range(count))


def _write_imitation_dataset(directory: Path, n_steps: int) -> Workload:
    serialize.save(directory, synthetic.make_trajectories(_FRAME_SHAPE, n_steps))
    return lambda: [episode.obs for episode in serialize.load(directory)]


def _write_npz(directory: Path, n_steps: int) -> Workload:
    demonstrations = Demonstrations(synthetic.make_trajectories(synthetic.STACK_SHAPE, n_steps))
    np.savez(
        directory / "recording.npz",
        obs=np.asarray(demonstrations.observations(range(n_steps))),
        acts=demonstrations.actions,
        episode_ends=demonstrations.episode_ends,
    )
    return lambda: dict(np.load(directory / "recording.npz"))


def _write_safetensors(directory: Path, n_steps: int) -> Workload:
    demonstrations = Demonstrations(synthetic.make_trajectories(synthetic.STACK_SHAPE, n_steps))
    demonstrations.save(directory / "recording.safetensors")
    np.save(directory / "recording.npy", np.asarray(demonstrations.observations(range(n_steps))))
    return lambda: np.load(directory / "recording.npy", mmap_mode="r")


def _write_minari(directory: Path, n_steps: int) -> Workload:
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    space = synthetic.make_observation_space(synthetic.STACK_SHAPE)
    storage = MinariStorage.new(
        directory / "data", space, synthetic.DISCRETE_ACTIONS, jpeg_encoding=False
    )
    is_last_step = np.arange(1, synthetic.EPISODE_LENGTH + 1) == synthetic.EPISODE_LENGTH
    storage.update_episodes(
        EpisodeBuffer(
            None,
            None,
            None,
            episode.obs,
            episode.acts,
            0 * is_last_step,
            is_last_step,
            is_last_step,
        )
        for episode in synthetic.make_trajectories(synthetic.STACK_SHAPE, n_steps)
    )
    episode_indices = range(storage.total_episodes)
    return lambda: list(MinariStorage.read(directory / "data").get_episodes(episode_indices))


def _write_video(directory: Path, n_steps: int) -> Workload:
    with open_video_writer(directory / "recording.mp4", 30) as write:
        for frame in _generate_frames(n_steps, 360, 640):
            write(frame)
    log = np.column_stack([np.arange(2 * n_steps) / 60, np.ones((2 * n_steps, 6))])
    np.savetxt(directory / "recording.csv", log, "%g", ",", header="time,a,b,c,d,e,f", comments="")

    def read_baseline() -> object:
        video = cv2.VideoCapture(str(directory / "recording.mp4"))
        frames = []
        while True:
            has_frame, frame = video.read()
            if not has_frame:
                break
            frames.append(cv2.resize(frame, (84, 84), interpolation=cv2.INTER_AREA))
        return np.array(frames), np.loadtxt(directory / "recording.csv", delimiter=",", skiprows=1)

    return read_baseline


def _write_atari_head(directory: Path, n_steps: int) -> Workload:
    with tarfile.open(directory / "trial.tar.bz2", "w:bz2") as archive:
        for index, frame in enumerate(_generate_frames(n_steps, 210, 160), start=1):
            png = cv2.imencode(".png", frame)[1].tobytes()
            member = tarfile.TarInfo(f"trial/A_1_{index}.png")
            member.size = len(png)
            archive.addfile(member, io.BytesIO(png))
    header = "frame_id,episode_id,score,duration(ms),unclipped_reward,action,gaze_positions"
    rows = [f"A_1_{index + 1},null,0,50,0,2,8.5,9.1" for index in range(n_steps)]
    (directory / "trial.txt").write_text("\n".join([header, *rows]))

    def read_baseline() -> object:
        frames = []
        with tarfile.open(directory / "trial.tar.bz2") as archive:
            for file in filter(None, map(archive.extractfile, archive)):
                gray = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_GRAYSCALE)
                assert gray is not None
                frames.append(cv2.resize(gray, (84, 84), interpolation=cv2.INTER_AREA))
        return np.array(frames)

    return read_baseline


# Format label, baseline label, and a function that writes the files and returns the baseline.
_FORMATS: list[tuple[str, str, Callable[[Path, int], Workload]]] = [
    ("imitation's dataset directory, 3x32x32", "`serialize.load`", _write_imitation_dataset),
    ("`.npz`, 4x84x84", "`np.load`", _write_npz),
    ("`Demonstrations.save`, 4x84x84", "`np.load`, mapped", _write_safetensors),
    ("Minari, 4x84x84", "Minari", _write_minari),
    ("360p video and CSV", "OpenCV and `np.loadtxt`", _write_video),
    ("Atari-HEAD", "`tarfile` and OpenCV", _write_atari_head),
]


def generate_reader_cases() -> Iterator[TimingCase]:
    """`load_demonstrations`. The baselines only decode: they validate nothing, and store each
    frame of a stack four times."""
    for name, baseline, write in _FORMATS:
        for n_steps in (512, 5120):
            with tempfile.TemporaryDirectory() as directory:
                prepare = partial(_prepare_reader, write, Path(directory), n_steps)
                yield TimingCase(f"{name}, {n_steps:,} steps", baseline, prepare)


def _prepare_reader(
    write: Callable[[Path, int], Workload], directory: Path, n_steps: int
) -> WorkloadPair:
    return write(directory, n_steps), partial(load_demonstrations, directory)
