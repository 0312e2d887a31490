"""Blocks of umpool as CuPy's memory objects. Importing this imports CuPy."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from ctypes import byref, c_uint64
from typing import Any

from cupy import cuda

from ._library import OutOfMemoryError, c, check, fail, unsigned
from ._pools import Pool, cuda_pool

_CLIENT = c.umpool_client_create()
# CuPy's own pools align to this, and count in it.
_UNIT = 512
_has_hooks = cuda.memory_hook._has_memory_hooks


def _rounded(size: int) -> int:
    return -(-unsigned(size) // _UNIT) * _UNIT


@contextlib.contextmanager
def _hooked(step: str, **before: int) -> Iterator[dict[str, int]]:
    """Tells CuPy's memory hooks of a step. What is put in the result goes to the call after it."""
    hooks, after = list(cuda.memory_hook.get_memory_hooks().values()), dict(before)
    for hook in hooks:
        getattr(hook, f"{step}_preprocess")(**before)
    try:
        yield after
    finally:
        for hook in hooks:
            getattr(hook, f"{step}_postprocess")(**after)


class Device:
    """CuPy's share of one device's pool."""

    def __init__(self, index: int, limit: Callable[[], int]) -> None:
        self.index, self.pool, self._limit = index, cuda_pool(index), limit
        # The garbage collector may free a block while this is held.
        self._lock = threading.RLock()
        self._used = 0

    def _figure(self, name: str) -> int:
        check(c.umpool_stat(self.pool._handle, name.encode(), byref(value := c_uint64())))
        return value.value

    def _held_bytes(self) -> int:
        return int(c.umpool_private_account(self.pool._handle).held_bytes)

    def used_bytes(self) -> int:
        return self._used

    def free_bytes(self) -> int:
        return max(self._held_bytes() - self._figure("live_bytes"), 0)

    def malloc(self, size: int) -> Any:
        if size == 0:
            return cuda.MemoryPointer(cuda.Memory(0), 0)
        rounded = _rounded(size)
        if _has_hooks():
            with _hooked("malloc", device_id=self.index, size=size, mem_size=rounded) as after:
                after.update(mem_ptr=0, pmem_id=0)
                address = after["mem_ptr"] = after["pmem_id"] = self._take(rounded)
        else:
            address = self._take(rounded)
        return cuda.MemoryPointer(cuda.UnownedMemory(address, rounded, _Block(self, address, rounded), self.index), 0)

    def _take(self, size: int) -> int:
        stream, limit = cuda.get_current_stream(), self._limit()
        if address := self._try(size, stream, limit):
            return address
        gc.collect()
        if address := self._try(size, stream, limit):
            return address
        limit = limit or self.pool.stats()["limit_bytes"] or 0
        raise cuda.memory.OutOfMemoryError(size, self._used + self.free_bytes(), limit)

    def _try(self, size: int, stream: Any, limit: int) -> int | None:
        """PyTorch may share the pool, so CuPy's limit cannot be the pool's own."""
        address = None
        with self._lock:
            self._used += size
            is_allowed = not limit or self._used <= limit
        try:
            if is_allowed and size < 1 << 63:
                arguments = self.pool._handle, size, _UNIT, stream.ptr, _CLIENT
                address = c.umpool_private_take_cached(*arguments) or self._take_slowly(arguments, stream, limit)
            return address
        finally:
            if not address:
                with self._lock:
                    self._used -= size

    def _take_slowly(self, arguments: tuple[Any, ...], stream: Any, limit: int) -> int | None:
        held = self._held_bytes()
        try:
            address = int(c.umpool_alloc_owned(*arguments) or fail())
        except OutOfMemoryError:
            return None
        growth = self._held_bytes() - held
        if growth > 0 and _has_hooks():
            with _hooked("alloc", device_id=self.index, mem_size=growth) as after:
                after["mem_ptr"] = address
        if growth > 0 and limit and self._used + self.free_bytes() > limit and not stream.is_capturing():
            # If this fails, the pool only holds more than it should.
            c.umpool_trim(self.pool._handle, limit + max(self._figure("live_bytes") - self._used, 0))
        return address

    # The default outlives this module's globals at exit.
    def give(self, address: int, size: int, free: Any = c.umpool_free_owned) -> None:
        free(self.pool._handle, address)
        with self._lock:
            self._used -= size


class _Block:
    """Frees its memory when CuPy lets go of it."""

    __slots__ = ("_address", "_device", "_size")

    def __init__(self, device: Device, address: int, size: int) -> None:
        self._device, self._address, self._size = device, address, size

    def __del__(self, has_hooks: Any = _has_hooks) -> None:
        device, address, size = self._device, self._address, self._size
        if not has_hooks():
            return device.give(address, size)
        with _hooked("free", device_id=device.index, mem_size=size, mem_ptr=address, pmem_id=address):
            device.give(address, size)


class _PinnedBlock(cuda.PinnedMemory):  # type: ignore[misc]
    def __init__(self, pool: Pool, size: int) -> None:
        self._pool, self.size, self.ptr = pool, size, 0
        self.ptr = pool.alloc(size, _UNIT if size < 4096 else 4096)

    # CuPy keeps a block until its own copies from it are done.
    def __del__(self, free: Any = c.umpool_free) -> None:
        free(self._pool._handle, self.ptr)


def malloc_pinned(pool: Pool, size: int) -> Any:
    return cuda.PinnedMemoryPointer(_PinnedBlock(pool, _rounded(size)) if size else cuda.PinnedMemory(0), 0)
