"""Encoding of inert pickle records as the JSON data and tensors of policy format 4."""

import numpy as np
import torch as th

from scil_imitation.serialization import inert_pickle
from scil_imitation.serialization.inert_pickle import Record
from scil_imitation.serialization.space_descriptions import describe_bound

# A pickle can refer to one value many times, and each reference is encoded as a copy.
_MAX_EXPANSION = 16
# The cost of one value, in bytes of the pickle.
_VALUE_COST = 8


class UnsupportedValueError(ValueError):
    """The value is an object that a file without pickles cannot hold."""


class RecordEncoder:
    """Encodes values of one pickle.

    Args:
        file_size: The size of the archive in bytes, which limits the size of the result.

    Attributes:
        tensors: The tensors that the encoded values refer to, by name.
    """

    def __init__(self, file_size: int) -> None:
        self.tensors: dict[str, th.Tensor] = {}
        self._remaining_bytes = _MAX_EXPANSION * file_size

    def encode(self, value: object) -> object:
        """Return JSON data. A global becomes the name of a class, and is not looked up."""
        self._count_bytes(_VALUE_COST + (len(value) if isinstance(value, str) else 0))
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self.encode(list(value))}
        if isinstance(value, dict):
            return {"dict": [self.encode(list(item)) for item in value.items()]}
        if isinstance(value, type) and issubclass(value, Record):
            return {"class": [value.module, value.name]}
        if not isinstance(value, Record):
            raise UnsupportedValueError(f"The setting {value!r} cannot be loaded without a pickle.")
        return self._encode_record(value)

    def add_tensor(self, name: str, tensor: th.Tensor) -> str:
        """Add a copy of `tensor` to `tensors`, and return `name`."""
        self._count_bytes(tensor.numel() * tensor.element_size())
        self.tensors[name] = tensor.clone(memory_format=th.contiguous_format)
        return name

    def _encode_record(self, record: Record) -> object:
        name = f"#{len(self.tensors)}"
        if inert_pickle.is_tensor(record):
            return {"tensor": self.add_tensor(name, inert_pickle.build_tensor(record))}
        if inert_pickle.is_array(record):
            array = inert_pickle.build_array(record)
            if record.name == "scalar":
                return array.item()
            return {"array": self.add_tensor(name, th.from_numpy(array.copy()))}
        if record.module == "collections" and record.name in ("OrderedDict", "defaultdict"):
            return self.encode(record.entries)
        if record.class_path == "torch.Size":
            return self.encode(record.args[0])
        if record.has_attributes(["_shape", "_np_random"]):
            return {"space": self._describe_space(record)}
        raise UnsupportedValueError(
            f"The checkpoint has a setting of type {record.class_path}, which cannot be "
            "loaded without executing the pickle."
        )

    def _describe_space(self, record: Record) -> dict[str, object]:
        """Identify the type of the space by its attributes, so that subclasses are recognised."""
        self._count_bytes(_VALUE_COST)
        space = record.state
        if isinstance(space.get("spaces"), tuple):
            parts = [self._describe_space(subspace) for subspace in space["spaces"]]
            return {"type": "Tuple", "parts": parts}
        if "spaces" in space:
            subspaces = record.get_mapping("spaces")
            named_parts = [[key, self._describe_space(subspaces[key])] for key in subspaces]
            return {"type": "Dict", "parts": named_parts}
        dtype = inert_pickle.build_dtype(space["dtype"]).name
        if "low" in space:
            return {
                "type": "Box",
                "low": describe_bound(self._build_array(space["low"])),
                "high": describe_bound(self._build_array(space["high"])),
                "shape": self.encode(list(space["_shape"])),
                "dtype": dtype,
            }
        if "nvec" in space:
            return {
                "type": "MultiDiscrete",
                "nvec": self._build_array(space["nvec"]).tolist(),
                "start": self._build_array(space["start"]).tolist(),
                "dtype": dtype,
            }
        if "start" in space:
            return {
                "type": "Discrete",
                "n": self.encode(space["n"]),
                "start": self.encode(space["start"]),
            }
        size = space["n"]
        return {
            "type": "MultiBinary",
            "n": self.encode(list(size) if type(size) is tuple else size),
        }

    def _build_array(self, record: Record) -> np.ndarray:
        array = inert_pickle.build_array(record)
        self._count_bytes(array.nbytes)
        return array

    def _count_bytes(self, count: int) -> None:
        self._remaining_bytes -= count
        if self._remaining_bytes < 0:
            raise ValueError(
                f"The checkpoint expands to over {_MAX_EXPANSION} times its size. It is damaged: "
                "use another copy."
            )
