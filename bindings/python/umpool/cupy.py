"""CuPy on umpool."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ._pools import Pool, configure_devices, pinned_pool

if TYPE_CHECKING:
    from ._cupy_memory import Device

__all__ = ["MemoryPool", "PinnedMemoryPool", "install"]


class MemoryPool:
    """CuPy's device memory on umpool, with the methods of `cupy.cuda.MemoryPool`. Each is about the current device.

    Get it from `install`. The pool that it has replaced keeps its own arrays, and the limits.
    """

    def __init__(self, cupy: Any) -> None:
        self._cuda = cupy.cuda
        self._earlier: Any = vars(cupy).get("_default_memory_pool")
        self._devices: dict[int, Device] = {}

    def _device(self) -> "Device":
        index = self._cuda.runtime.getDevice()
        if index not in self._devices:
            from ._cupy_memory import Device

            self._devices.setdefault(index, Device(index, self._earlier.get_limit()))
        return self._devices[index]

    def malloc(self, size: int) -> Any:
        """A `cupy.cuda.MemoryPointer`, for the current stream."""
        return self._device().malloc(size)

    def free_all_blocks(self, stream: Any = None) -> None:
        """Releases the free memory of every stream, whichever is given."""
        self._earlier.free_all_blocks(stream)
        self._device().pool.trim()

    def free_all_free(self) -> None:
        """The old name of `free_all_blocks`."""
        warnings.warn("use free_all_blocks", DeprecationWarning, stacklevel=2)
        self.free_all_blocks()

    def n_free_blocks(self) -> int:
        """The pool's free memory serves any size, and so counts as one block."""
        return int(self._earlier.n_free_blocks()) + (self._device().free_bytes() > 0)

    def used_bytes(self) -> int:
        """The bytes of CuPy's arrays."""
        return int(self._earlier.used_bytes()) + self._device().used_bytes()

    def free_bytes(self) -> int:
        """The bytes that are held and not live, including those that PyTorch has freed."""
        return int(self._earlier.free_bytes()) + self._device().free_bytes()

    def total_bytes(self) -> int:
        """The used and the free bytes together."""
        return self.used_bytes() + self.free_bytes()

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        """Limits CuPy's memory, and not PyTorch's, to a size or to a fraction of the device's."""
        self._earlier.set_limit(size, fraction)
        self._device().set_limit(self.get_limit())

    def get_limit(self) -> int:
        """The limit from `set_limit` or CUPY_GPU_MEMORY_LIMIT, or 0."""
        return int(self._earlier.get_limit())


class PinnedMemoryPool:
    """CuPy's pinned memory on umpool, with the methods of `cupy.cuda.PinnedMemoryPool`."""

    def __init__(self, cupy: Any) -> None:
        self._cuda, self._earlier = cupy.cuda, cupy.get_default_pinned_memory_pool()

    @functools.cached_property
    def _pool(self) -> Pool:
        return pinned_pool(self._cuda.runtime.getDevice())

    def malloc(self, size: int) -> Any:
        """A `cupy.cuda.PinnedMemoryPointer`."""
        from ._cupy_memory import malloc_pinned

        return malloc_pinned(self._pool, size)

    def free_all_blocks(self) -> None:
        """Releases the free memory."""
        # This also lets go of the blocks whose copies are done.
        self._earlier.free_all_blocks()
        self._pool.trim()

    def n_free_blocks(self) -> int:
        """The pool's free memory serves any size, and so counts as one block."""
        return int(self._pool.stats()["largest_free_bytes"] > 0)


def _install_around(import_cupy: Callable[[], object]) -> None:
    import_cupy()
    install()


@functools.cache
def _replace_default_pools(cupy: Any) -> MemoryPool:
    cupy._default_memory_pool = pool = MemoryPool(cupy)
    if "_default_pinned_memory_pool" in vars(cupy):
        cupy._default_pinned_memory_pool = PinnedMemoryPool(cupy)
        cupy.cuda.set_pinned_memory_allocator(cupy._default_pinned_memory_pool.malloc)
    return pool


def install(config: str | os.PathLike[str] | None = None, pool: str | None = None) -> MemoryPool:
    """Makes CuPy allocate from `umpool.device_pool`, and pool pinned memory. Arrays that exist stay where they are.

    The arguments, if given, go to `umpool.configure_devices`. From now on `cupy.get_default_memory_pool()` gives the
    result too.
    """
    import cupy

    if config is not None or pool is not None:
        configure_devices(config, pool)
    installed = _replace_default_pools(cupy)
    cupy.cuda.set_allocator(installed.malloc)
    return installed
