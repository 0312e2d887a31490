"""PyTorch on umpool."""

import ctypes
import functools
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _alloc_conf
from ._library import Error, string
from ._pools import configure_devices, open_region_pools
from ._subclass import PyTorch

__all__ = ["Region", "install", "region"]


@functools.cache
def _subclass() -> ctypes.CDLL:
    import torch

    if torch.version.cuda is None:
        raise Error("this PyTorch is built without CUDA")
    home, commit = Path(torch.__file__).parent, str(torch.version.git_version)
    path = PyTorch(home, str(torch.__version__), commit, torch.compiled_with_cxx11_abi()).subclass()
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise Error(f"umpool's allocator for PyTorch {torch.__version__} does not load: {error}") from error
    library.umpool_torch_install.restype = ctypes.c_char_p
    return library


def _install_around(import_torch: Callable[[], object]) -> None:
    _alloc_conf.warn_of_unused_keys()
    _alloc_conf.drop_backend()
    import_torch()
    _replace_allocator()


@functools.cache
def _replace_allocator() -> None:
    import torch

    if torch.cuda.is_initialized():
        raise Error("it is too late to install umpool: PyTorch has started CUDA. Call install() before any CUDA work")
    if torch.version.cuda is not None and (backend := torch.cuda.get_allocator_backend()) != "native":
        advice = "Call install() before PyTorch is imported, or use `python -m umpool run`."
        warnings.warn(f"umpool is not installed: PyTorch has chosen the allocator {backend}. {advice}", stacklevel=1)
        return
    if failure := _subclass().umpool_torch_install():
        raise Error(failure.decode())
    # Programs often change the settings after the import.
    torch.cuda._lazy_call(_alloc_conf.warn_of_unused_keys)


class _Handle(bytes):
    """The handle of a shared tensor. A process that unpickles it can open it, even if it is not on umpool."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (bytes(self),)


def _receive(handle: bytes) -> _Handle:
    _subclass().umpool_torch_receive()
    return _Handle(handle)


@functools.cache
def _wrap_handles(storage_class: Any) -> None:
    share = storage_class._share_cuda_

    def share_wrapped(storage: Any) -> tuple[Any, ...]:
        device, handle, *rest = share(storage)
        return device, _Handle(handle) if handle and handle.startswith(b"ump") else handle, *rest

    storage_class._share_cuda_ = share_wrapped


def install(config: str | os.PathLike[str] | None = None, pool: str | None = None) -> None:
    """Makes PyTorch allocate CUDA memory from `umpool.device_pool`, and pool pinned memory. Call it before CUDA work.

    The arguments, if given, go to `umpool.configure_devices`.
    """
    if config is not None or pool is not None:
        configure_devices(config, pool)
    if "torch" in sys.modules:
        _replace_allocator()
    else:
        _install_around(lambda: importlib.import_module("torch"))
    # Only `python -m umpool run` puts child processes on umpool.
    _wrap_handles(sys.modules["torch"].UntypedStorage)


class _Entered(threading.local):
    def __init__(self) -> None:
        self.outer_regions: list[int] = []


class Region:
    """A named pool on each device, which sleeps by itself. Get it from `region`."""

    _entered = _Entered()

    def __init__(self, name: str, number: int) -> None:
        self.name, self._number = name, number

    def __enter__(self) -> "Region":
        self._entered.outer_regions.append(_subclass().umpool_torch_enter(self._number))
        return self

    def __exit__(self, *_exception: object) -> None:
        _subclass().umpool_torch_enter(self._entered.outer_regions.pop())

    def sleep(self, keep_contents: bool = True) -> None:
        """Waits for all work and releases the region's memory. Its tensors and graphs keep their addresses, and must
        not be used until `wake`. After a failure it is awake."""
        try:
            for pool in open_region_pools(self.name):
                pool.sleep(keep_contents)
        except Error:
            self.wake()
            raise

    def wake(self) -> None:
        """Ends a sleep. After a failure nothing is lost, and it can be called again."""
        for pool in open_region_pools(self.name):
            pool.wake()


def region(name: str) -> Region:
    """`with region("weights"):` puts the tensors that this thread makes, and the graphs that it captures, there."""
    import torch

    if not name:
        raise ValueError("a region needs a name")
    if torch.cuda.get_allocator_backend() != "umpool":
        raise Error("regions need PyTorch on umpool: call umpool.torch.install(), or use `python -m umpool run`")
    if not (number := _subclass().umpool_torch_region(string(name))):
        raise Error("a process can have at most 255 regions")
    return Region(name, number)
