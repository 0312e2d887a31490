"""Memory pools for CUDA, OpenCL and host memory. `umpool.torch` and `umpool.cupy` put those libraries on them."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import _library
from ._library import Error, OutOfMemoryError
from ._pools import (
    Pool,
    PoolSet,
    configure_devices,
    device_pool,
    label,
    open,
    open_file,
    prometheus,
    region_pool,
    stats,
)

if TYPE_CHECKING:
    from . import cupy as cupy
    from . import torch as torch

__all__ = [
    "Error",
    "OutOfMemoryError",
    "Pool",
    "PoolSet",
    "configure_devices",
    "device_pool",
    "label",
    "open",
    "open_file",
    "prometheus",
    "region_pool",
    "stats",
]
__version__: str = _library.c.umpool_version().decode()


def __getattr__(name: str) -> ModuleType:
    if name in ("torch", "cupy"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
