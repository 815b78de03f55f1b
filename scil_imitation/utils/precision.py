"""Selection of the compute dtype, fp32 or bf16, and of the matching autocast context."""

import contextlib
from typing import Literal, get_args

import torch as th

from scil_imitation.utils.argument_checks import require_choice

Precision = Literal["auto", "fp32", "bf16"]


def require_precision(precision: str) -> None:
    """Raise ValueError for an unknown precision."""
    require_choice("precision", precision, get_args(Precision))


def has_native_bf16(device: th.device) -> bool:
    """Return whether `device` has bf16 instructions. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return th.cuda.get_device_capability(device)[0] >= 8
    return (
        device.type == "cpu"
        and th.backends.mkldnn.is_available()
        and th.cpu._is_avx512_bf16_supported()
    )


def select_compute_dtype(precision: Precision, device: th.device, *, on_images: bool) -> th.dtype:
    """Return the dtype in which a features extractor runs on `device`.

    "auto" selects bf16 only if `on_images` and the device supports it: 8 significant bits represent
    a pixel value exactly, but would round a coordinate.
    """
    auto_selects_bf16 = precision == "auto" and on_images and has_native_bf16(device)
    return th.bfloat16 if precision == "bf16" or auto_selects_bf16 else th.float32


def set_autocast_dtype(
    dtype: th.dtype, device: th.device
) -> contextlib.AbstractContextManager[object]:
    """Return a context manager that computes in `dtype`, overriding any enclosing autocast."""
    if dtype != th.float32:
        return th.autocast(device.type, dtype)
    if th.is_autocast_enabled(device.type):
        return th.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
