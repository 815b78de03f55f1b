"""Image observations with each frame stored once."""

import dataclasses
import functools

import numpy as np
import xxhash

from scil_imitation.data.hashing import hash_plane
from scil_imitation.data.memory_map import SpooledBuffer, prefetch_rows
from scil_imitation.space_utils import images
from scil_imitation.utils.argument_checks import require_between, require_count

# The entry of `FrameStore.index` that denotes a frame of zeros.
ZERO_FRAME_INDEX = -1
# Arrays are converted and checked in chunks of about this many values, to bound the temporaries.
VALUES_CHUNK_SIZE = 2**22
MAX_STACK_DEPTH = 1024
# Building an index takes about 20 bytes for each entry.
_MAX_INDEX_SIZE = 2**29


@dataclasses.dataclass(frozen=True, eq=False)
class FrameStore:
    """A read-only (N, *image_shape) array whose rows are assembled from shared frames.

    Attributes:
        pool: The (frames, channels, height, width) frames, in memory or memory-mapped.
        index: (N, frames per observation) indices into `pool`, or `ZERO_FRAME_INDEX`.
        image_shape: The shape of one row, in any layout.
    """

    pool: np.ndarray
    index: np.ndarray
    image_shape: images.Shape

    @property
    def shape(self) -> images.Shape:
        return (len(self.index), *self.image_shape)

    @property
    def dtype(self) -> np.dtype:
        return self.pool.dtype

    @property
    def nbytes(self) -> int:
        return self.pool.nbytes + self.index.nbytes

    @functools.cached_property
    def plane_hashes(self) -> np.ndarray:
        """(N, channels) uint64 content hashes. Each indexed frame is read once."""
        pool = np.asarray(self.pool)  # Indexing an np.memmap is several times slower.
        is_used = np.zeros(len(pool) + 1, bool)
        is_used[self.index] = True
        hashes = np.empty((len(pool) + 1, pool.shape[1]), np.uint64)
        hashes[ZERO_FRAME_INDEX] = hash_plane(np.zeros(pool.shape[2:], np.uint8))
        for pool_index in np.flatnonzero(is_used[:ZERO_FRAME_INDEX]):
            hashes[pool_index] = [hash_plane(plane) for plane in pool[pool_index]]
        return hashes[self.index].reshape(len(self.index), -1)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        index = self.index[rows]
        prefetch_rows(self.pool, index[index != ZERO_FRAME_INDEX])
        frames = self.pool[index]
        frames[index == ZERO_FRAME_INDEX] = 0
        planes = frames.reshape(len(index), *images.get_plane_shape(self.image_shape))
        return images.from_planes(planes, self.image_shape)

    def stack_frames(self, rows: np.ndarray) -> "FrameStore":
        """Return a store whose image i concatenates the images `rows[i]` along the channels."""
        index = np.where(
            rows[..., None] == ZERO_FRAME_INDEX, ZERO_FRAME_INDEX, self.index[rows]
        ).reshape(len(rows), -1)
        return FrameStore(self.pool, index, self._compute_stacked_shape(rows.shape[1]))

    def _compute_stacked_shape(self, depth: int) -> images.Shape:
        """Return the shape of `depth` images stacked along the channels, or raise ValueError."""
        shape = list(self.image_shape if len(self.image_shape) > 2 else (1, *self.image_shape))
        height_axis = images.find_height_axis(tuple(shape))
        shape[0 if height_axis else -1] *= depth
        if images.find_height_axis(tuple(shape)) != height_axis:
            raise ValueError(
                f"depth={depth} gives images of shape {tuple(shape)}, whose channel axis would be "
                "mistaken for the height or width: pass a smaller depth."
            )
        return tuple(shape)


def require_stack_depth(name: str, depth: int, frame_count: int = 1) -> None:
    """Raise ValueError unless `frame_count` frames can be indexed in stacks of `depth`."""
    require_count(name, depth)
    require_between(name, depth, 1, max(1, min(MAX_STACK_DEPTH, _MAX_INDEX_SIZE // frame_count)))


def compute_stack_rows(
    rows: np.ndarray, first_rows: np.ndarray | int, depth: int, stride: int, *, pad_with_zeros: bool
) -> np.ndarray:
    """Return, for each row, the `depth` rows that end with it, `stride` apart, oldest first.

    Args:
        rows: (N,) row indices.
        first_rows: The first row of each row's episode.
        depth: The number of rows in a stack.
        stride: The distance between consecutive rows of a stack.
        pad_with_zeros: Whether rows before `first_rows` become `ZERO_FRAME_INDEX`.
    """
    stack_rows = rows[:, None] - stride * np.arange(depth)[::-1]
    first = np.reshape(first_rows, (-1, 1))
    return np.where(stack_rows >= first, stack_rows, ZERO_FRAME_INDEX if pad_with_zeros else first)


class FrameStoreBuilder:
    """Accumulates images, keeping one copy of each distinct channel.

    Comparing content finds the overlap of frame stacks whatever their depth, layout, padding or
    order, so the stacking parameters need not be known.
    """

    def __init__(self, image_shape: images.Shape) -> None:
        self._image_shape = image_shape
        self._dtype: np.dtype = np.dtype(np.uint8)
        self._pool = SpooledBuffer()
        self._pool_indices: dict[bytes, int] = {}
        self._index: list[np.ndarray] = []

    def append(self, batch: np.ndarray) -> None:
        """Add (N, *image_shape) images."""
        chunk_size = max(1, VALUES_CHUNK_SIZE // batch[0].size)
        for start in range(0, len(batch), chunk_size):
            planes = images.to_planes(self._to_pool_dtype(batch[start : start + chunk_size]))
            rows = np.ascontiguousarray(planes).reshape(len(planes) * planes.shape[1], -1)
            pool_indices = np.array([self._add_plane(row) for row in rows], np.int32)
            self._index.append(pool_indices.reshape(len(planes), -1))

    def build(self) -> FrameStore:
        """Return a store of the images so far. The builder stays usable."""
        _, height, width = images.get_plane_shape(self._image_shape)
        pool = self._pool.to_array(self._dtype).reshape(-1, 1, height, width)
        return FrameStore(pool, np.concatenate(self._index), self._image_shape)

    def _add_plane(self, plane: np.ndarray) -> int:
        """Return the pool index of `plane`, which is appended unless the pool has it."""
        plane_count = self._pool.size // plane.nbytes
        pool_index = self._pool_indices.setdefault(xxhash.xxh3_128_digest(plane.data), plane_count)
        if pool_index == plane_count:
            self._pool.append(plane.data)
        return pool_index

    def _to_pool_dtype(self, batch: np.ndarray) -> np.ndarray:
        """Return `batch` as uint8 while that is lossless, or else convert the pool to float32.

        The input's dtype is not a guide, because imitation returns uint8 frames as int64.
        """
        with np.errstate(invalid="ignore"):
            stored = batch.astype(self._dtype, copy=False)
        if self._dtype == np.uint8 and stored is not batch and not np.array_equal(stored, batch):
            frames = self._pool.to_array(self._dtype)
            self._pool = SpooledBuffer()
            self._pool.append(frames.astype(np.float32).data)
            self._dtype = np.dtype(np.float32)
            self._pool_indices.clear()
            return self._to_pool_dtype(batch)
        return stored
