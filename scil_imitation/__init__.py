"""Supervised Contrastive Imitation Learning for imitation and Stable-Baselines3.

The public names are listed in `_api.py`, which is imported on first access to any of them, so that
`scil --help` does not import torch.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from scil_imitation._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # `from scil_imitation import submodule` also calls this, possibly while `_api` is loading.
        if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}") is not None:
            return importlib.import_module(f"{__name__}.{name}")
        # Tools such as `inspect` probe modules for special attributes, which must load nothing.
        if name != "__all__" and (name.startswith("_") or name not in __getattr__("__all__")):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}._api"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})
