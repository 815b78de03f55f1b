"""A limit on the tensors that constructors allocate from the sizes in a file."""

import contextvars
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch as th
from torch.overrides import TorchFunctionMode

_FACTORIES = (th.empty, th.zeros, th.ones, th.full, th.rand, th.randn, th.eye)
# An extractor may build a pretrained network and keep only part of it.
_EXTRA_ELEMENT_COUNT = 2**29
_ELEMENTS_PER_STORED_ELEMENT = 4
# The Python objects of a layer take memory too, however small its weights are.
_MIN_TENSOR_COST = 2**12

_is_limit_active = contextvars.ContextVar("is_limit_active", default=False)


def is_building_from_file() -> bool:
    """Return whether an `AllocationLimit` is active, so that a file will overwrite new weights."""
    return _is_limit_active.get()


class AllocationLimit(TorchFunctionMode):
    """Raises ValueError before torch's factory functions allocate far more than a file holds.

    Args:
        stored_element_count: The number of tensor elements in the file.
    """

    def __init__(self, stored_element_count: int) -> None:
        super().__init__()
        self._stored_element_count = stored_element_count
        self._remaining_elements = (
            _EXTRA_ELEMENT_COUNT + _ELEMENTS_PER_STORED_ELEMENT * stored_element_count
        )

    def __enter__(self) -> "AllocationLimit":
        self._token = _is_limit_active.set(True)
        return super().__enter__()

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        _is_limit_active.reset(self._token)
        super().__exit__(exc_type, exc_val, exc_tb)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            shape = _get_shape(func, args, kwargs)
            self._remaining_elements -= max(math.prod(shape), _MIN_TENSOR_COST)
            if self._remaining_elements < 0:
                raise ValueError(
                    f"The settings in the file need a tensor of shape {shape}, but the file holds "
                    f"only {self._stored_element_count} values. It is damaged: use another copy."
                )
        return func(*args, **kwargs)


def _get_shape(
    factory: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[int, ...]:
    sizes: object
    if not args:
        sizes = kwargs.get("size", ())
    elif factory is th.eye:
        sizes = (args[0], args[-1])
    elif isinstance(args[0], Sequence):
        sizes = args[0]
    else:
        sizes = args
    if not isinstance(sizes, Iterable):
        raise TypeError(f"size={sizes!r} is not a sequence")
    return tuple(int(size) for size in sizes)
