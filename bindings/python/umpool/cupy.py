"""CuPy on umpool."""

import functools
import os
from typing import Any

from ._library import OutOfMemoryError, c
from ._pools import Pool, configure_devices, cuda_pool

__all__ = ["install"]
_PER_THREAD_STREAM = 2


class _Block:
    """Frees its memory when CuPy lets go of it, and keeps the stream alive until then."""

    __slots__ = ("_pool", "_stream", "address")

    def __init__(self, pool: Pool, stream: Any, address: int) -> None:
        self._pool, self._stream, self.address = pool, stream, address

    # The defaults outlive this module's globals at exit.
    def __del__(self, free: Any = c.umpool_free_async, per_thread: int = _PER_THREAD_STREAM) -> None:
        # Any thread may run this. The legacy stream comes after every thread's own default stream.
        free(self._pool._handle, self.address, 0 if self._stream.ptr == per_thread else self._stream.ptr)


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
            block = _Block(source, stream, source.alloc(size, stream=stream.ptr))
        except OutOfMemoryError as error:
            stats = source.stats()
            raise cuda.memory.OutOfMemoryError(size, stats["held_bytes"], stats["limit_bytes"] or 0) from error
        return cuda.MemoryPointer(cuda.UnownedMemory(block.address, size, block, device), 0)

    cuda.set_allocator(allocate)
