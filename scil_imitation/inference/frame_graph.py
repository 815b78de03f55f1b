"""`Preprocessing.process_frame` as tensor operations that ONNX supports."""

import numpy as np
import torch as th
from torch import nn

from scil_imitation.data.preprocessing import GRAYSCALE_WEIGHTS, Preprocessing, Size


class _BandedProduct(nn.Module):
    """Multiplies by a matrix whose rows have few, adjacent non-zero entries.

    Args:
        matrix: The float32 weights, of shape (M, N). Inputs have shape (N, K), and outputs (M, K).
    """

    indices: th.Tensor
    weights: th.Tensor

    def __init__(self, matrix: np.ndarray) -> None:
        super().__init__()
        is_used = matrix != 0
        length = matrix.shape[1]
        starts = is_used.argmax(axis=1)
        stops = length - is_used[:, ::-1].argmax(axis=1)
        band_width = (stops - starts).max()
        indices = np.minimum(starts, length - band_width)[:, None] + np.arange(band_width)
        self.register_buffer("indices", th.tensor(indices.ravel()))
        self.register_buffer("weights", th.tensor(np.take_along_axis(matrix, indices, 1)[:, None]))

    def forward(self, values: th.Tensor) -> th.Tensor:
        bands = values.index_select(0, self.indices).reshape(len(self.weights), -1, values.shape[1])
        return (self.weights @ bands.float())[:, 0]


class FrameGraph(nn.Module):
    """Maps a uint8 frame of shape (H, W, C) to float32 pixels of shape (*size, 3 or 1).

    The pixels are integers within one level of OpenCV's, whose arithmetic is fixed-point.

    Args:
        preprocessing: A record with a `size`.
        frame_size: The (H, W) of the frames.
        color_order: The C channels of the frames, such as "bgra".
    """

    color_matrix: th.Tensor

    def __init__(self, preprocessing: Preprocessing, frame_size: Size, color_order: str) -> None:
        super().__init__()
        rows, columns = preprocessing.compute_resize_matrices(frame_size)
        self.resize_height = _BandedProduct(rows)
        self.resize_width = _BandedProduct(columns)
        color_matrix = np.array([[name == color for color in "rgb"] for name in color_order], float)
        if preprocessing.grayscale:
            color_matrix = color_matrix @ np.array(GRAYSCALE_WEIGHTS)[:, None]
        self.register_buffer("color_matrix", th.tensor(color_matrix, dtype=th.float32))

    def forward(self, frame: th.Tensor) -> th.Tensor:
        _, width, channel_count = frame.shape
        pixels = self.resize_height(frame.flatten(1)).reshape(-1, width, channel_count)
        height = len(pixels)
        pixels = self.resize_width(pixels.transpose(0, 1).flatten(1))
        pixels = pixels.reshape(-1, height, channel_count).transpose(0, 1)
        return (pixels @ self.color_matrix).round()
