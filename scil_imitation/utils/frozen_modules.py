"""Tracking of submodules that a user froze with `.eval()`.

`predict` puts a whole policy in evaluation mode, which erases the difference between a frozen
BatchNorm layer and any other. The hooks here record that difference, so that training restores it.
"""

import functools
from collections.abc import Collection

from torch import nn

_MODE_DEPENDENT_LAYERS = (nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd)


class _TrainHook:
    """Wraps one submodule's `train` method, and records the mode that was last requested."""

    def __init__(self, module: nn.Module, *, is_frozen: bool) -> None:
        self.is_frozen = is_frozen
        self._train = module.train

    def __call__(self, mode: bool = True) -> nn.Module:
        self.is_frozen = not mode
        return self._train(mode)

    def __reduce__(self) -> tuple[type, tuple[object]]:
        """Copy and pickle as the plain method, so that a user's file does not need this class."""
        return functools.partial, (self._train,)


class _RootTrainHook(_TrainHook):
    """Preserves each submodule's `is_frozen` flag when the whole policy enters evaluation mode."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__(root, is_frozen=False)
        self._root = root

    def __call__(self, mode: bool = True) -> nn.Module:
        frozen_names = [] if mode else get_frozen_module_names(self._root)
        self._train(mode)
        _record_frozen_names(self._root, frozen_names)
        return self._root


def track_frozen_modules(root: nn.Module) -> None:
    """Install the hooks, unless `root` has no normalisation or dropout layer."""
    if not any(isinstance(module, _MODE_DEPENDENT_LAYERS) for module in root.modules()):
        return
    for module in root.modules():
        if not isinstance(module.train, _TrainHook):
            is_frozen = root.training and not module.training
            is_root = module is root
            hook = _RootTrainHook(root) if is_root else _TrainHook(module, is_frozen=is_frozen)
            vars(module)["train"] = hook


def get_frozen_module_names(root: nn.Module) -> list[str]:
    """Return the names of the submodules that stay in evaluation mode during training."""
    modules = root.named_modules()
    if root.training:
        return [name for name, module in modules if not module.training]
    return [name for name, module in modules if getattr(module.train, "is_frozen", False)]


def set_frozen_module_names(root: nn.Module, names: Collection[str]) -> None:
    """Put `root` in training mode, except for the submodules in `names`."""
    root.train()
    for name in names:
        root.get_submodule(name).training = False
    _record_frozen_names(root, names)


def _record_frozen_names(root: nn.Module, names: Collection[str]) -> None:
    name_set = set(names)
    for name, module in root.named_modules():
        if isinstance(module.train, _TrainHook):
            module.train.is_frozen = name in name_set
