"""Reading of `torch.save` archives as inert records: nothing that they name is imported or run."""

import io
import math
import pickle
import pickletools
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch as th

_STORAGE_DTYPES = {
    "torch.BFloat16Storage": th.bfloat16,
    "torch.BoolStorage": th.bool,
    "torch.ByteStorage": th.uint8,
    "torch.CharStorage": th.int8,
    "torch.DoubleStorage": th.float64,
    "torch.FloatStorage": th.float32,
    "torch.HalfStorage": th.float16,
    "torch.IntStorage": th.int32,
    "torch.LongStorage": th.int64,
    "torch.ShortStorage": th.int16,
}
_PARAMETER_BUILDERS = ("_rebuild_parameter", "_rebuild_parameter_with_state")
# The protocol that `torch.save` writes.
_PICKLE_PROTOCOL = 2
_ZIP_SIGNATURE = b"PK\x03\x04"
_READ_ERRORS = (
    zipfile.BadZipFile,
    pickle.UnpicklingError,
    AttributeError,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
)


class Record:
    """An object that the pickle would have built. Each global becomes a subclass of this class.

    Attributes:
        module: The module of the global: a class or a function.
        name: Its qualified name.
        args: The arguments that it would have been called with.
        state: The argument of `__setstate__`, which by default is the object's attributes.
        entries: The items, if the object is a mapping.
    """

    module: ClassVar[str]
    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any
    entries: dict[object, object]

    def __new__(cls, *args: object) -> "Record":
        self = super().__new__(cls)
        self.args = args
        self.state = None
        self.entries = {}
        return self

    def __call__(self, *args: object) -> "Record":
        """Record a call of this object, such as a bound method."""
        return type(self)(*args)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.entries[key] = value

    def append(self, value: object) -> None:
        """Record an item of a list subclass or a deque under its index."""
        self.entries[len(self.entries)] = value

    @property
    def class_path(self) -> str:
        """The module and qualified name of the global, joined by a dot."""
        return f"{self.module}.{self.name}"

    def has_attributes(self, names: Iterable[str]) -> bool:
        """Return whether the pickled object had all of the named attributes."""
        return isinstance(self.state, dict) and all(name in self.state for name in names)

    def get_mapping(self, attribute: str) -> Any:
        """Return an attribute that was a dict, an OrderedDict or a defaultdict, as a dict."""
        mapping = self.state[attribute]
        return mapping.entries if isinstance(mapping, Record) else mapping


class Archive(NamedTuple):
    """The object in an archive, with a `Record` for each instance, and the modules it names."""

    root: object
    module_names: set[str]


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, root: str) -> None:
        data = archive.read(f"{root}/data.pkl")
        _check_opcodes(data)
        super().__init__(io.BytesIO(data))
        self._archive = archive
        self._root = root
        self._storages: dict[str, th.Tensor] = {}
        self.module_names: set[str] = set()

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        self.module_names.add(module)
        is_getattr = (module, name) == ("__builtin__", "getattr")
        return _record_attribute if is_getattr else _create_record_class(module, name)

    def persistent_load(self, identifier: tuple[str, type[Record], str, str, int]) -> th.Tensor:
        _, storage_type, key, _, _ = identifier
        if key not in self._storages:
            dtype = _STORAGE_DTYPES[f"{storage_type.module}.{storage_type.name}"]
            data = bytearray(self._archive.read(f"{self._root}/data/{key}"))
            is_empty = len(data) == 0
            storage = th.empty(0, dtype=dtype) if is_empty else th.frombuffer(data, dtype=dtype)
            self._storages[key] = storage
        return self._storages[key]


def _create_record_class(module: str, name: str) -> type[Record]:
    return type("Record", (Record,), {"module": module, "name": name})


def _record_attribute(owner: Record | type[Record], name: str) -> type[Record]:
    """Replace `getattr`, with which protocol 2 refers to nested classes and methods."""
    return _create_record_class(owner.module, f"{owner.name}.{name}")


def _check_opcodes(data: bytes) -> None:
    """Reject the opcodes with which a short pickle makes the unpickler allocate gigabytes."""
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        is_sparse_memo = opcode.name.endswith("PUT") and int(argument or 0) > count
        if opcode.proto > _PICKLE_PROTOCOL or is_sparse_memo:
            raise pickle.UnpicklingError(f"torch.save does not write {opcode.name} {argument!r}")


def is_torch_archive(path: Path) -> bool:
    """Return whether `path` is a regular file that starts with the signature of a zip archive."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE


def read_archive(path: Path) -> Archive:
    """Return the content of a `torch.save` archive.

    Raises:
        ValueError: If the file is truncated, or `torch.save` did not write it.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
                raise pickle.UnpicklingError("torch.save does not compress its members")
            root = archive.namelist()[0].partition("/")[0]
            unpickler = _InertUnpickler(archive, root)
            return Archive(unpickler.load(), unpickler.module_names)
    except _READ_ERRORS as error:
        raise ValueError(
            f"{path} is truncated, or was not written by torch.save ({error}): use another copy."
        ) from error


def is_tensor(record: Record) -> bool:
    """Return whether the record is a tensor or a parameter."""
    return record.name in ("_rebuild_tensor_v2", *_PARAMETER_BUILDERS)


def build_tensor(record: Record) -> th.Tensor:
    """Return the tensor or the parameter's data, as a view of its storage."""
    if record.name in _PARAMETER_BUILDERS:
        record = record.args[0]
    storage, offset, shape, strides = record.args[:4]
    try:
        return th.as_strided(storage, shape, strides, offset)
    except RuntimeError as error:
        raise IndexError(f"A tensor of shape {shape} exceeds its storage") from error


def is_array(record: Record) -> bool:
    """Return whether the record is a NumPy array or scalar."""
    return record.module.startswith("numpy.") and record.name in ("_reconstruct", "scalar")


def build_array(record: Record) -> np.ndarray:
    """Return a read-only numeric array, with no dimensions for a scalar."""
    if record.name == "scalar":
        dtype, data = record.args
        shape = ()
        is_fortran = False
    else:
        _, shape, dtype, is_fortran, data = record.state
    # Protocol 2 stores bytes as a call of `codecs.encode` on Latin-1 text, or of `bytes` if empty.
    buffer = data.args[0].encode("latin-1") if data.args else b""
    values = np.frombuffer(buffer, build_dtype(dtype), math.prod(shape))
    return values.reshape(shape, order="F" if is_fortran else "C")


def build_dtype(record: Record) -> np.dtype:
    """Return a numeric dtype."""
    dtype = np.dtype(record.args[0]).newbyteorder(record.state[1])
    if dtype.kind not in "biuf":
        raise TypeError(f"dtype={dtype} is not numeric")
    return dtype
