"""Decoding of video files to upright RGB frames, in presentation order."""

import collections
import contextlib
import heapq
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import av

# FFmpeg would also follow playlists to other files and hosts, regardless of the file's suffix.
_OPEN_OPTIONS = {"format_whitelist": "mov,matroska,avi,flv"}
_MAX_PIXEL_COUNT = 7680 * 4320
# H.264 and HEVC delay the output of a frame by at most this many others.
_MAX_REORDER_DEPTH = 16
_COLORSPACE_UNSPECIFIED = 2
_MIN_HD_WIDTH = 1280
_MAX_SD_HEIGHT = 576


class Orientation(NamedTuple):
    """The transposition, and the flips after it, that turn a stored frame upright."""

    is_transposed: bool = False
    flipped_axes: tuple[int, ...] = ()


class VideoIndex(NamedTuple):
    """The metadata of a video that is available without decoding all frames.

    Attributes:
        path: The video file.
        timestamps: The timestamp of each frame in units of `time_base`, ascending, shape (F,).
        time_base: Seconds per timestamp unit.
        reorder_depth: The number of frames to look ahead for a frame's timestamp. It is 0 if the
            container stores presentation timestamps.
        orientation: The stream's display rotation and mirroring.
        frame_size: The (height, width) of the first frame, upright.
        creation_time: The container's tag of that name, in ISO 8601, or "".
    """

    path: Path
    timestamps: np.ndarray
    time_base: float
    reorder_depth: int
    orientation: Orientation
    frame_size: tuple[int, int]
    creation_time: str

    @property
    def frame_times(self) -> np.ndarray:
        """Each frame's time in seconds after the first frame, shape (F,)."""
        return (self.timestamps - self.timestamps[0]) * self.time_base


def index_video(path: Path) -> VideoIndex:
    """Read the timestamps of all frames from the container, decoding only the first frame.

    Raises:
        ValueError: If the file is damaged, exceeds 8K resolution, or has no decodable frame.
    """
    with _open_video(path) as (_, packets):
        timestamps = np.array(
            [packet.pts for packet in packets if packet.size and not packet.is_discard], np.int64
        )
    with _open_video(path) as (stream, packets):
        # AVI stores only decoding timestamps, and so does a stream that was copied out of an AVI.
        is_decoding_order = stream.codec_context.has_b_frames and (np.diff(timestamps) >= 0).all()
        reorder_depth = _MAX_REORDER_DEPTH if is_decoding_order else 0
        for first_timestamp, frame in _decode_packets(packets, reorder_depth):
            # Packets before the first keyframe produce no frame.
            timestamps = np.sort(timestamps[timestamps >= first_timestamp])
            time_base = float(stream.time_base or 0)
            orientation = _get_orientation(frame)
            size = (frame.height, frame.width)
            upright_size = size[::-1] if orientation.is_transposed else size
            creation_time = stream.container.metadata.get("creation_time", "")
            return VideoIndex(
                path, timestamps, time_base, reorder_depth, orientation, upright_size, creation_time
            )
    raise ValueError(f"{path} has no frame that can be decoded: record it again.")


def decode_frames(video: VideoIndex, frame_indices: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Decode the requested frames. A frame that the decoder drops is skipped.

    Args:
        video: The result of `index_video`.
        frame_indices: Ascending indices into `video.timestamps`, which may repeat.

    Yields:
        An index into `frame_indices`, and that frame as uint8 RGB of shape (*frame_size, 3).

    Raises:
        ValueError: If the file is damaged, or a frame is decoded out of timestamp order.
    """
    frame_index = -1
    with _open_video(video.path) as (stream, packets):
        stream.codec_context.thread_type = "AUTO"
        for timestamp, frame in _decode_packets(packets, video.reorder_depth):
            # Frames with equal timestamps get consecutive indices.
            frame_index = max(frame_index + 1, int(video.timestamps.searchsorted(timestamp)))
            if frame_index >= video.timestamps.searchsorted(timestamp, "right"):
                raise ValueError(
                    f"{video.path} has a frame out of order, with the timestamp "
                    f"{timestamp * video.time_base:.3f} s: re-encode the video."
                )
            start, stop = frame_indices.searchsorted([frame_index, frame_index + 1])
            if start < stop:
                pixels = _convert_frame(frame, video.frame_size, video.orientation)
                yield from ((index, pixels) for index in range(start, stop))
            if stop == len(frame_indices):
                return


@contextlib.contextmanager
def _open_video(path: Path) -> Iterator[tuple["av.VideoStream", Iterator["av.Packet"]]]:
    """Provide the video stream and its packets, and convert FFmpeg's errors to ValueError."""
    import av  # Deferred, because the import is slow and only videos need it.

    try:
        # With `options` in place of `container_options`, av 17.0 crashes on FLV files.
        with av.open(str(path.resolve()), "r", container_options=_OPEN_OPTIONS) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream):
                raise ValueError(f"{path} has no video stream.")
            if stream.codec_context.width * stream.codec_context.height > _MAX_PIXEL_COUNT:
                raise ValueError(f"{path} is larger than 8K: downscale it first.")
            is_avi = container.format.name == "avi"
            yield stream, _fill_timestamps(container.demux(stream), is_avi, path)
    except av.FFmpegError as error:
        raise ValueError(f"{path} is damaged, or is not a video: {error}") from error


def _fill_timestamps(
    packets: Iterable["av.Packet"], is_avi: bool, path: Path
) -> Iterator["av.Packet"]:
    """Set `pts` to `dts` where the container has no `pts`, so that every frame has a timestamp."""
    for packet in packets:
        if is_avi or packet.pts is None:
            packet.pts = packet.dts
        if packet.size and packet.pts is None:
            raise ValueError(f"{path} has frames without a timestamp: re-encode it.")
        yield packet


def _decode_packets(
    packets: Iterable["av.Packet"], reorder_depth: int
) -> Iterator[tuple[int, "av.VideoFrame"]]:
    """Yield each frame with the smallest unused timestamp in a window of `reorder_depth` more."""
    frames: collections.deque[av.VideoFrame] = collections.deque()
    timestamps: list[int] = []
    for packet in packets:
        for frame in packet.decode():
            frames.append(frame)
            heapq.heappush(timestamps, frame.pts)
            if len(frames) > reorder_depth:
                yield heapq.heappop(timestamps), frames.popleft()
    yield from zip(sorted(timestamps), frames, strict=True)


def _get_orientation(frame: "av.VideoFrame") -> Orientation:
    """Read the frame's display matrix, rounded to a multiple of 90 degrees."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return Orientation()
    # The matrix maps the stored (x, y) to the displayed (x, y) @ matrix.
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]
    is_transposed = bool(abs(matrix[0, 1]) > abs(matrix[0, 0]))
    x_scale, y_scale = (matrix[::-1] if is_transposed else matrix).diagonal()
    flipped_axes = tuple(axis for axis, scale in enumerate([y_scale, x_scale]) if scale < 0)
    return Orientation(is_transposed, flipped_axes)


def _convert_frame(
    frame: "av.VideoFrame", size: tuple[int, int], orientation: Orientation
) -> np.ndarray:
    """Return upright RGB pixels of shape (*size, 3), also if the stream changes resolution."""
    height, width = size[::-1] if orientation.is_transposed else size
    # Video players assume BT.709 for untagged HD video, whereas FFmpeg assumes BT.601 at any size.
    is_hd = frame.width >= _MIN_HD_WIDTH or frame.height > _MAX_SD_HEIGHT
    is_untagged_hd = is_hd and frame.colorspace == _COLORSPACE_UNSPECIFIED
    pixels = frame.to_ndarray(
        format="rgb24",
        height=height,
        width=width,
        src_colorspace="ITU709" if is_untagged_hd else None,
    )
    if orientation.is_transposed:
        pixels = pixels.swapaxes(0, 1)
    return np.flip(pixels, orientation.flipped_axes)
