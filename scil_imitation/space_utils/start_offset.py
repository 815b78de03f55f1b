"""Conversion of discrete values with a non-zero `start` to zero-based indices."""

from gymnasium import spaces

from scil_imitation.space_utils.spaces import get_category_ranges, merge_by_key, split_by_key
from scil_imitation.type_aliases import TensorObs
from scil_imitation.utils.torch_state import DeviceConstant


class StartOffset:
    """The `start` of each Discrete or MultiDiscrete subspace, copied to each device once.

    Args:
        space: An array space, or a flat Dict of them.
    """

    def __init__(self, space: spaces.Space) -> None:
        self._starts: dict[str, DeviceConstant] = {}
        for key, subspace in split_by_key(space).items():
            if isinstance(subspace, spaces.Discrete | spaces.MultiDiscrete):
                start, _ = get_category_ranges(subspace)
                if start.any():
                    self._starts[key] = DeviceConstant(start)

    def subtract(self, values: TensorObs) -> TensorObs:
        """Return a batch of elements of the space as zero-based indices, for one-hot encoding."""
        if not self._starts:
            return values
        tensors = split_by_key(values)
        for key, start in self._starts.items():
            tensor = tensors[key]
            tensors[key] = tensor - start.get(tensor.device).to(tensor.dtype)
        return merge_by_key(tensors)
