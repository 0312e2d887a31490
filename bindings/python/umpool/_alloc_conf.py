"""PyTorch's own settings for its allocator. umpool follows the memory fraction, and warns once of the others."""

import os
import re
import warnings

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# A key, and its value, which may be a list in brackets.
_SETTING = re.compile(r"(\w+)\s*:\s*(\[[^\]]*\]|[^,]*)")
_warned: set[str] = set()


def warn_of_unused_keys() -> None:
    keys = {key for variable in _VARIABLES for key, _ in _SETTING.findall(os.environ.get(variable, ""))}
    if unused := sorted(keys - _warned - {"per_process_memory_fraction"}):
        _warned.update(unused)
        variables = " and ".join(filter(os.environ.get, _VARIABLES))
        warnings.warn(
            f"umpool does not use {', '.join(unused)} from {variables}. Settings other than the backend still apply to"
            " the private pools of graphs and MemPools.",
            stacklevel=1,
        )


def drop_backend() -> None:
    """For before PyTorch is imported, which is when it chooses. Private pools need its native allocator."""
    for variable in _VARIABLES:
        settings = os.environ.get(variable, "")
        rest = re.sub(r"\bbackend\s*:[^,]*,?", "", settings)
        if rest != settings:
            os.environ[variable] = rest.strip(", ")
