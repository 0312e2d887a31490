"""CuPy on umpool."""

import functools
import os
from typing import Any

from ._library import OutOfMemoryError, c, fail, unsigned
from ._pools import Pool, configure_devices, cuda_pool

__all__ = ["install"]
_CLIENT = c.umpool_client_create()


class _Block:
    """Frees its memory when CuPy lets go of it."""

    __slots__ = ("_pool", "address")

    def __init__(self, pool: Pool, address: int) -> None:
        self._pool, self.address = pool, address

    # The default outlives this module's globals at exit.
    def __del__(self, free: Any = c.umpool_free_owned) -> None:
        free(self._pool._handle, self.address)


def install(config: str | os.PathLike[str] | None = None, pool: str | None = None) -> None:
    """Makes CuPy allocate from `umpool.device_pool`, on its current stream. Arrays that exist stay where they are.

    The arguments, if given, go to `umpool.configure_devices`.
    """
    from cupy import cuda

    if config is not None or pool is not None:
        configure_devices(config, pool)
    pool_of = functools.cache(cuda_pool)

    def allocate(size: int) -> Any:
        device, stream = cuda.runtime.getDevice(), cuda.get_current_stream()
        source = pool_of(device)
        try:
            block = _Block(
                source, c.umpool_alloc_owned(source._handle, unsigned(size), 0, stream.ptr, _CLIENT) or fail()
            )
        except OutOfMemoryError as error:
            stats = source.stats()
            raise cuda.memory.OutOfMemoryError(size, stats["held_bytes"], stats["limit_bytes"] or 0) from error
        return cuda.MemoryPointer(cuda.UnownedMemory(block.address, size, block, device), 0)

    cuda.set_allocator(allocate)
