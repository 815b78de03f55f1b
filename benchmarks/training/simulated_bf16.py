"""bf16 arithmetic for hardware without native support, where torch's bf16 kernels are too slow."""

from collections.abc import Sequence

import torch as th
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from benchmarks.type_aliases import Kwargs

_aten = th.ops.aten
_PRODUCT_OPS = {_aten.convolution, _aten.convolution_backward, _aten.mm, _aten.addmm, _aten.bmm}


class SimulatedBf16(TorchDispatchMode):
    """Accumulates products of bf16 tensors in fp32 and rounds the result, as bf16 hardware does."""

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[th.Tensor] = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func.overloadpacket not in _PRODUCT_OPS or args[0].dtype != th.bfloat16:
            return func(*args, **kwargs)
        fp32_args = tree_map_only(th.Tensor, th.Tensor.float, args)
        return tree_map_only(th.Tensor, th.Tensor.bfloat16, func(*fp32_args, **kwargs))
