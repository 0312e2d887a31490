"""Blocks of umpool as CuPy's memory objects. Importing this imports CuPy."""

import contextlib
import gc
from collections.abc import Iterator
from ctypes import byref, c_uint64, c_void_p, cast
from typing import Any

from cupy import cuda

from ._library import OutOfMemoryError, c, check, fail
from ._pools import Pool, cuda_pool

# CuPy's own pools align to this, and count in it.
_UNIT = 512
_hooks = cuda.memory_hook.get_memory_hooks
# It calls these two itself, so that a cached block needs no call through ctypes.
_Memory = cuda.memory.CFunctionAllocatorMemory
_TAKE_CACHED = cast(c.umpool_private_cupy_take_cached, c_void_p).value
_GIVE = cast(c.umpool_private_cupy_give, c_void_p).value


@contextlib.contextmanager
def _hooked(step: str, **before: int) -> Iterator[dict[str, int]]:
    """Tells CuPy's memory hooks of a step. What is put in the result goes to the call after it."""
    hooks, after = list(_hooks().values()), dict(before)
    for hook in hooks:
        getattr(hook, f"{step}_preprocess")(**before)
    try:
        yield after
    finally:
        for hook in hooks:
            getattr(hook, f"{step}_postprocess")(**after)


class _Watched:
    """Memory that was allocated under a hook. Hooks hear of its free too."""

    def __init__(self, memory: Any) -> None:
        self._memory = memory

    # The default outlives this module's globals at exit.
    def __del__(self, hooks: Any = _hooks) -> None:
        if hooks():
            device, size, address = self._memory.device_id, self._memory.size, self._memory.ptr
            with _hooked("free", device_id=device, mem_size=size, mem_ptr=address, pmem_id=address):
                del self._memory


class Device:
    """CuPy's share of one device's pool."""

    def __init__(self, index: int, limit: int) -> None:
        self._index, self.pool = index, cuda_pool(index)
        self.set_limit(limit)

    def set_limit(self, limit: int) -> None:
        check(c.umpool_private_cupy_limit(self.pool._handle, self._index, limit))
        self._limit = limit

    def _live_bytes(self) -> int:
        check(c.umpool_stat(self.pool._handle, b"live_bytes", byref(value := c_uint64())))
        return value.value

    def _held_bytes(self) -> int:
        return int(c.umpool_private_account(self.pool._handle).held_bytes)

    def used_bytes(self) -> int:
        return int(c.umpool_private_cupy_used(self._index))

    def free_bytes(self) -> int:
        return max(self._held_bytes() - self._live_bytes(), 0)

    def malloc(self, size: int) -> Any:
        rounded = (size + _UNIT - 1) & -_UNIT
        if not (_hooks() and size):
            return cuda.MemoryPointer(self._take(rounded), 0)
        with _hooked("malloc", device_id=self._index, size=size, mem_size=rounded) as after:
            after.update(mem_ptr=0, pmem_id=0)
            memory = self._take(rounded)
            after.update(mem_ptr=memory.ptr, pmem_id=memory.ptr)
        return cuda.MemoryPointer(cuda.UnownedMemory(memory.ptr, rounded, _Watched(memory), self._index), 0)

    def _take(self, size: int) -> Any:
        stream = cuda.get_current_stream()
        memory = _Memory(size, stream.ptr, _TAKE_CACHED, _GIVE, self._index)
        if size and not memory.ptr and not self._fill(memory, stream):
            gc.collect()
            if not self._fill(memory, stream):
                limit = self._limit or self.pool.stats()["limit_bytes"] or 0
                raise cuda.memory.OutOfMemoryError(size, self.used_bytes() + self.free_bytes(), limit)
        return memory

    def _fill(self, memory: Any, stream: Any) -> bool:
        """Gives the memory a block, for which the pool may grow or wait. Says whether there was room."""
        held = self._held_bytes()
        try:
            memory.ptr = c.umpool_private_cupy_take(stream.ptr, memory.size, self._index) or fail()
        except OutOfMemoryError:
            return False
        if (growth := self._held_bytes() - held) > 0:
            with _hooked("alloc", device_id=self._index, mem_size=growth) as after:
                after["mem_ptr"] = memory.ptr
            if self._limit and self.used_bytes() + self.free_bytes() > self._limit and not stream.is_capturing():
                self.pool.trim(self._limit + max(self._live_bytes() - self.used_bytes(), 0))
        return True


class _PinnedBlock(cuda.PinnedMemory):  # type: ignore[misc]
    def __init__(self, pool: Pool, size: int) -> None:
        self._pool, self.size, self.ptr = pool, size, 0
        self.ptr = pool.alloc(size, _UNIT if size < 4096 else 4096)

    # CuPy keeps a block until its own copies from it are done.
    def __del__(self, free: Any = c.umpool_free) -> None:
        free(self._pool._handle, self.ptr)


def malloc_pinned(pool: Pool, size: int) -> Any:
    return cuda.PinnedMemoryPointer(
        _PinnedBlock(pool, (size + _UNIT - 1) & -_UNIT) if size else cuda.PinnedMemory(0), 0
    )
