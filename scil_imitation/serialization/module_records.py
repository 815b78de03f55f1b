"""Counterparts of `nn.Module` methods for the inert record of a pickled module."""

from collections.abc import Iterator

from scil_imitation.serialization.inert_pickle import Record

# Enough for 100,000 submodules with names of 160 characters.
_MAX_TOTAL_NAME_LENGTH = 2**24


def iterate_modules(root: Record, root_prefix: str = "") -> Iterator[tuple[str, Record]]:
    """Yield the prefix and record of each submodule under each of its names, depth first.

    A prefix ends in a dot, except for the root's.
    """
    stack = [(root_prefix, root)]
    total_name_length = 0
    while stack:
        prefix, module = stack.pop()
        yield prefix, module
        for name, child in reversed(get_members(module, "_modules").items()):
            child_prefix = f"{prefix}{name}."
            total_name_length += len(child_prefix)
            if total_name_length > _MAX_TOTAL_NAME_LENGTH:
                raise RecursionError("The modules refer to each other in a cycle")
            stack.append((child_prefix, child))


def get_members(module: Record, attribute: str) -> dict[str, Record]:
    """Return the items of `_modules`, `_parameters` or `_buffers` that are not None."""
    members = module.get_mapping(attribute)
    return {name: member for name, member in members.items() if member is not None}


def get_state_dict(root: Record) -> dict[str, Record]:
    """Return the parameters and persistent buffers by name, as `state_dict` does."""
    state_dict: dict[str, Record] = {}
    for prefix, module in iterate_modules(root):
        (excluded_names,) = module.state["_non_persistent_buffers_set"].args
        members = get_members(module, "_parameters") | get_members(module, "_buffers")
        for name, tensor in members.items():
            if name not in excluded_names:
                state_dict[prefix + name] = tensor
    return state_dict


def get_parameter_names(root: Record, root_prefix: str = "") -> dict[Record, str]:
    """Return the first name of each parameter, as `named_parameters` does."""
    names: dict[Record, str] = {}
    for prefix, module in iterate_modules(root, root_prefix):
        for name, parameter in get_members(module, "_parameters").items():
            names.setdefault(parameter, prefix + name)
    return names
