"""Memory-mapped storage for arrays that are too large for memory."""

import ctypes
import functools
import mmap
import tempfile
import weakref
from collections.abc import Callable
from typing import IO

import numpy as np

MAX_IN_MEMORY_BYTES = 2**30
_COPY_CHUNK_BYTES = 2**24


class SpooledBuffer:
    """An append-only byte buffer that moves to a temporary file beyond `MAX_IN_MEMORY_BYTES`.

    Attributes:
        size: The number of bytes appended.
    """

    def __init__(self) -> None:
        # A bytearray grows in place; joining a list of arrays would double the peak memory.
        self._memory = bytearray()
        self._file: IO[bytes] | None = None
        self.size = 0

    def append(self, data: memoryview) -> None:
        """Append `data`. After an OSError, `to_array` still returns the earlier bytes."""
        if self._file is None and self.size + data.nbytes > MAX_IN_MEMORY_BYTES:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, file.close)
            file.write(self._memory)
            self._file = file
            self._memory = bytearray()
        if self._file is not None:
            self._file.write(data)
        else:
            try:
                self._memory += data
            except BufferError:  # An array from `to_array` still references it.
                self._memory = self._memory + data
        self.size += data.nbytes

    def to_array(self, dtype: np.dtype) -> np.ndarray:
        """Return the bytes as a flat array. A temporary file exists as long as its array does."""
        if self._file is None:
            return np.frombuffer(self._memory, dtype)
        return np.memmap(self._file, dtype, "r+", shape=self.size // dtype.itemsize)


def make_writable_and_contiguous(array: np.ndarray) -> np.ndarray:
    """Return `array` as torch and safetensors need it. A large copy goes to a temporary file."""
    # NumPy considers a single row contiguous whatever its stride, and torch does not.
    if array.flags.c_contiguous and array.flags.writeable and len(array) > 1:
        return array
    buffer = SpooledBuffer()
    for chunk in np.array_split(array, 1 + array.nbytes // _COPY_CHUNK_BYTES):
        buffer.append(np.ascontiguousarray(chunk).ravel().view(np.uint8).data)
    return buffer.to_array(array.dtype).reshape(array.shape)


def prefetch_rows(array: np.ndarray, rows: np.ndarray) -> None:
    """Ask the kernel to read `rows` of a large memory-mapped array in parallel.

    Page faults read the rows serially and with a large readahead, which is 20 times slower.
    """
    if array.nbytes <= MAX_IN_MEMORY_BYTES or not hasattr(mmap, "MADV_WILLNEED"):
        return
    madvise = _load_madvise()
    row_bytes = array[0].nbytes
    addresses = array.ctypes.data + np.unique(rows).astype(np.int64) * array.strides[0]
    for address in addresses.tolist():
        page_offset = address % mmap.PAGESIZE
        madvise(address - page_offset, row_bytes + page_offset, mmap.MADV_WILLNEED)


@functools.cache
def _load_madvise() -> Callable[[int, int, int], int]:
    """Return libc's `madvise`. Python's needs an `mmap` object, which safetensors hides."""
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function
