"""Encoding of settings and state as JSON data and a table of tensors, without pickles."""

import inspect
import sys
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from scil_imitation.serialization import registry, space_descriptions

_STORABLE_BASE_CLASSES = (nn.Module, th.optim.Optimizer)


def encode(value: object, tensors: dict[str, th.Tensor]) -> object:
    """Return `value` as JSON data, and add copies of its arrays and tensors to `tensors`.

    A registered class is encoded as its key, and another module or optimiser class as its path.

    Raises:
        ValueError: If `value` holds an object that only a pickle could store.
    """
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), tensors)}
    if isinstance(value, dict):
        return {"dict": [encode(list(item), tensors) for item in value.items()]}
    if isinstance(value, np.ndarray | th.Tensor):
        name = f"#{len(tensors)}"
        tensors[name] = th.as_tensor(value).detach().cpu().contiguous().clone()
        return {"tensor" if isinstance(value, th.Tensor) else "array": name}
    if isinstance(value, spaces.Space):
        return {"space": space_descriptions.describe_space(value)}
    if isinstance(value, type) and issubclass(value, _STORABLE_BASE_CLASSES):
        key = registry.get_key(value)
        if key is not None:
            return {"registered_class": key}
        return {"class": [value.__module__, value.__qualname__]}
    raise ValueError(
        f"The setting {value!r} cannot be saved without a pickle: use numbers, strings, lists, "
        "dicts, arrays, spaces, and module or optimiser classes."
    )


def decode(data: object, tensors: dict[str, th.Tensor]) -> Any:
    """Return the value that `encode` turned into `data`.

    Nothing is imported or called. Validate a class with `class_checks` before calling it.
    """
    return _Decoder(tensors).decode(data)


def find_imported_class(module_name: str, qualified_name: str) -> type:
    """Return a module or optimiser class from a module that is already imported.

    Raises:
        ValueError: If the module is not imported, or has no such class.
    """
    # `getattr` and `isinstance` would run the hooks with which lazy packages import submodules.
    member: object = sys.modules.get(module_name)
    for attribute in qualified_name.split("."):
        member = inspect.getattr_static(member, attribute, None)
        if not issubclass(type(member), type):
            member = None
            break
    if not (isinstance(member, type) and issubclass(member, _STORABLE_BASE_CLASSES)):
        raise ValueError(
            f"The file needs the class {module_name}.{qualified_name}: define it at the top level "
            "of its module, and import that module first."
        )
    return member


class _Decoder:
    """Decodes one value, in memory proportional to the file plus a bounded size of spaces."""

    def __init__(self, tensors: dict[str, th.Tensor]) -> None:
        self._unused_tensors = dict(tensors)
        self._space_value_count = 0

    def decode(self, data: object) -> object:
        if isinstance(data, list):
            return [self.decode(item) for item in data]
        if not isinstance(data, dict):
            return data
        ((tag, content),) = data.items()
        if tag in ("tensor", "array"):
            # `encode` refers to each tensor once, and every further reference would cost a copy.
            tensor = self._unused_tensors.pop(content)
            return tensor.clone() if tag == "tensor" else tensor.numpy().copy()
        if tag == "space":
            self._space_value_count += space_descriptions.count_space_values(content)
            space_descriptions.check_space_size(self._space_value_count)
            return space_descriptions.build_space(content)
        if tag == "registered_class":
            return registry.get_class(content)
        if tag == "class":
            return find_imported_class(*content)
        return {"tuple": tuple, "dict": dict}[tag](self.decode(content))
