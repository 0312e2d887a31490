"""PyTorch on umpool."""

import ctypes
import functools
import importlib
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _alloc_conf
from ._library import Error
from ._pools import configure_devices
from ._subclass import PyTorch

__all__ = ["install"]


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
