"""Validation of the classes in a file against the parameters that receive them, before any call."""

import inspect
import typing
from collections.abc import Iterator, Mapping

import torch as th
from imitation.policies.base import NormalizeFeaturesExtractor
from imitation.util.networks import BaseNorm
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

# The constructors of these packages take classes only in the parameters of `_BASE_BY_PARAMETER`,
# and in the `normalize_class` of imitation's `NormalizeFeaturesExtractor`.
_LIBRARY_PACKAGES = ("scil_imitation", "stable_baselines3", "imitation", "torch")
_BASE_BY_PARAMETER = {
    "activation_fn": nn.Module,
    "features_extractor_class": BaseFeaturesExtractor,
    "optimizer_class": th.optim.Optimizer,
}
_CLASS_PARAMETER_BY_KWARGS = {
    "features_extractor_kwargs": "features_extractor_class",
    "optimizer_kwargs": "optimizer_class",
}


def is_library_module(module_name: str) -> bool:
    """Return whether the module belongs to this package, SB3, imitation or torch."""
    return module_name.partition(".")[0] in _LIBRARY_PACKAGES


def get_constructor_signature(cls: type) -> inspect.Signature:
    """Return the signature of `cls.__init__`, including `self`."""
    return inspect.signature(cls.__init__)  # type: ignore[misc]


def require_subclass(name: str, value: object, base: type) -> None:
    """Raise ValueError unless `value`, the setting called `name`, is a subclass of `base`."""
    if not (isinstance(value, type) and issubclass(value, base)):
        raise ValueError(
            f"{name}={value!r} cannot be saved or loaded: use a subclass of {base.__name__}."
        )


def require_no_classes(name: str, value: object) -> None:
    """Raise ValueError if `value`, the setting called `name`, holds a class at any depth."""
    for cls in _find_classes(value):
        raise ValueError(
            f"{name} holds the class {cls.__module__}.{cls.__qualname__}, which cannot be saved or "
            "loaded in that position: use numbers, strings, lists, dicts, arrays or spaces."
        )


def check_arguments(cls: type, args: object, kwargs: Mapping[str, object]) -> None:
    """Raise ValueError if an argument for `cls` holds a class that its parameter does not expect.

    A parameter that a user's own class adds may hold any class that a file can name, or the
    subclasses of `Base` if it is annotated `type[Base]`.
    """
    if is_library_module(cls.__module__):
        require_no_classes(f"An argument of {cls.__name__}", args)
    for name, value in kwargs.items():
        if name in _CLASS_PARAMETER_BY_KWARGS and isinstance(value, dict):
            receiver = kwargs.get(_CLASS_PARAMETER_BY_KWARGS[name])
            check_arguments(receiver if isinstance(receiver, type) else cls, (), value)
        elif name in _BASE_BY_PARAMETER and isinstance(value, type):
            require_subclass(name, value, _BASE_BY_PARAMETER[name])
            if name == "activation_fn":
                _require_activation(value)
        elif cls is NormalizeFeaturesExtractor and name == "normalize_class":
            require_subclass(name, value, BaseNorm)
        else:
            for argument_class in _find_classes(value):
                _check_class_argument(cls, name, argument_class)


def _check_class_argument(cls: type, name: str, value: type) -> None:
    if is_library_module(cls.__module__):
        require_no_classes(name, value)
    for owner in cls.__mro__:
        parameter = get_constructor_signature(owner).parameters.get(name)
        if parameter is None:
            continue
        if is_library_module(owner.__module__):
            require_no_classes(name, value)
        require_subclass(name, value, _get_annotated_base(parameter.annotation))


def _get_annotated_base(annotation: object) -> type:
    """Return `Base` for `type[Base]` and `type[Base] | None`, and `object` for anything else."""
    arguments = [item for item in typing.get_args(annotation) if item is not type(None)]
    if len(arguments) != 1:
        return object
    (argument,) = arguments
    if typing.get_origin(annotation) is not type:
        return _get_annotated_base(argument)
    return argument if isinstance(argument, type) and argument is not typing.Any else object


def _require_activation(cls: type) -> None:
    """Activations have no base class of their own, so check their interface."""
    forward = getattr(cls, "forward", nn.Module.forward)
    is_implemented = callable(forward) and forward is not nn.Module.forward
    has_forward = is_implemented and _accepts_arguments(inspect.signature(forward), 2)
    if not (has_forward and _accepts_arguments(get_constructor_signature(cls), 1)):
        raise ValueError(
            f"activation_fn={cls!r} cannot be saved or loaded: use a module whose constructor "
            "needs no argument, and whose forward method takes one tensor."
        )


def _accepts_arguments(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


def _find_classes(value: object) -> Iterator[type]:
    if isinstance(value, type):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _find_classes(item)
