"""Encoding of RGB frames as H.264 video."""

import contextlib
from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from scil_imitation.type_aliases import PathLike

# FFmpeg's AVCOL_SPC_BT470BG.
_COLORSPACE_BT601 = 5


@contextlib.contextmanager
def open_video_writer(path: PathLike, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Provide a function that appends a uint8 RGB frame of shape (H, W, 3) to an H.264 video.

    Args:
        path: The video file. Its suffix selects the container format.
        fps: The frame rate.
    """
    import av  # Deferred, because the import is slow and only videos need it.

    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", Fraction(fps).limit_denominator(1001))
        codec = stream.codec_context
        # Frames are converted with BT.601, and video players assume BT.709 for untagged HD video.
        codec.colorspace = _COLORSPACE_BT601

        def write_frame(pixels: np.ndarray) -> None:
            if not codec.is_open:
                # H.264 requires an even height and width.
                height, width = pixels.shape[:2]
                codec.height = height + height % 2
                codec.width = width + width % 2
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            container.mux(stream.encode(frame))

        yield write_frame
        container.mux(stream.encode())
