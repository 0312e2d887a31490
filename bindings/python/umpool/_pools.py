"""Pools, and sets of them."""

import contextlib
import itertools
import json
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from ctypes import byref, c_void_p
from typing import Any

from ._library import Error, Handler, c, check, fail, string, unsigned


class _Set:
    """Owns an `umpool_set`, or with no handle stands for the devices' pools."""

    def __init__(self, handle: c_void_p | None) -> None:
        self.handle = handle
        self.handlers: list[object] = []
        weakref.finalize(self, c.umpool_close, handle).atexit = False

    def stats(self) -> dict[str, dict[str, Any]]:
        return dict(json.loads(c.umpool_stats_json(self.handle) or fail()))

    def prometheus(self) -> str:
        return str(c.umpool_stats_prometheus(self.handle).decode())


_DEVICES = _Set(None)


class Pool:
    """One pool. Get it from `open`, `open_file` or `device_pool`."""

    def __init__(self, owner: _Set, name: str, handle: c_void_p) -> None:
        self._owner, self._name, self._handle = owner, name, handle

    def __repr__(self) -> str:
        return f"<umpool.Pool {self._name!r} on {self.memory} memory>"

    @property
    def memory(self) -> str:
        """The provider's kind and the kind of its memory, such as "cuda device"."""
        return str(c.umpool_memory(self._handle).decode())

    def alloc(self, size: int, align: int = 0, *, stream: int | None = None) -> int:
        """The address of a new block, for work on the raw stream if one is given."""
        arguments = self._handle, unsigned(size), unsigned(align)
        return int(
            (c.umpool_alloc(*arguments) if stream is None else c.umpool_alloc_async(*arguments, stream)) or fail()
        )

    def free(self, address: int, *, stream: int | None = None) -> None:
        """Returns a block. Device work on it may be pending only on the given stream."""
        arguments = self._handle, unsigned(address)
        check(c.umpool_free(*arguments) if stream is None else c.umpool_free_async(*arguments, stream))

    def realloc(self, address: int, size: int, align: int = 0, *, stream: int | None = None) -> int:
        """Resizes a block, and gives its address. A `stream` pool with pages does not copy a large one."""
        arguments = self._handle, unsigned(address), unsigned(size), unsigned(align)
        moved = c.umpool_realloc(*arguments) if stream is None else c.umpool_realloc_async(*arguments, stream)
        return int(moved or fail())

    def alloc_reserved(self, size: int, max_size: int) -> int:
        """The address of a new block that can be resized up to `max_size` without moving."""
        return int(c.umpool_alloc_reserved(self._handle, unsigned(size), unsigned(max_size)) or fail())

    def resize_reserved(self, address: int, size: int) -> None:
        """Resizes such a block. Device work may be pending on the bytes that it keeps, and on no others."""
        check(c.umpool_resize_reserved(self._handle, unsigned(address), unsigned(size)))

    def sleep(self, keep_contents: bool = True) -> None:
        """Waits for all work and releases all memory, keeping every address. Nothing may touch it until `wake`."""
        check(c.umpool_sleep(self._handle, bool(keep_contents)))

    def wake(self) -> None:
        """Ends a sleep. After a failure the pool still sleeps, and nothing is lost."""
        check(c.umpool_wake(self._handle))

    def stats(self) -> dict[str, Any]:
        """`live_bytes`, `held_bytes`, `peak_held_bytes` and the other statistics."""
        return self._owner.stats()[self._name]

    def trim(self, keep_bytes: int = 0) -> None:
        """Gives cached memory back until at most `keep_bytes` are held. At 0, overflowed blocks move back too."""
        check(c.umpool_trim(self._handle, unsigned(keep_bytes)))

    def set_limit(self, limit_bytes: int | None) -> None:
        """Changes the limit on bytes held."""
        check(c.umpool_set_limit(self._handle, (1 << 64) - 1 if limit_bytes is None else unsigned(limit_bytes)))

    def reset_peaks(self) -> None:
        """Makes the peaks start again from the present values."""
        check(c.umpool_reset_peaks(self._handle))

    def on_out_of_memory(self, handler: Callable[[int], object]) -> None:
        """Calls `handler(requested_bytes)` before each out-of-memory error, and then tries the request again."""

        def call(size: int, _user: object) -> None:
            handler(size)

        self._owner.handlers.append(wrapped := Handler(call))
        check(c.umpool_on_out_of_memory(self._handle, wrapped, None))


class PoolSet(Mapping[str, Pool]):
    """The pools of a config, by name. They close when the last reference to any of them is gone."""

    def __init__(self, handle: c_void_p) -> None:
        self._set = _Set(handle)
        self._pools: dict[str, Pool] = {}
        for name in itertools.takewhile(
            lambda name: name is not None, (c.umpool_name(handle, index) for index in itertools.count())
        ):
            check(c.umpool_get(handle, name, byref(pool := c_void_p())))
            self._pools[name.decode()] = Pool(self._set, name.decode(), pool)

    def __getitem__(self, name: str) -> Pool:
        return self._pools[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._pools)

    def __len__(self) -> int:
        return len(self._pools)

    def stats(self) -> dict[str, dict[str, Any]]:
        """Every pool's statistics."""
        return self._set.stats()

    def prometheus(self) -> str:
        """Every pool's statistics, in Prometheus's text format."""
        return self._set.prometheus()


def open(config_text: str) -> PoolSet:
    """Opens the pools of a config that is given as text."""
    check(c.umpool_open(string(config_text), byref(handle := c_void_p())))
    return PoolSet(handle)


def open_file(path: str | os.PathLike[str] | None = None) -> PoolSet:
    """Opens the pools of a config file; by default, the one that UMPOOL_CONFIG names."""
    check(c.umpool_open_file(string(path), byref(handle := c_void_p())))
    return PoolSet(handle)


def configure_devices(path: str | os.PathLike[str] | None = None, pool: str | None = None) -> None:
    """Chooses the config file, and the pool in it, from which each device's pool will be made.

    The defaults are the file that UMPOOL_CONFIG names, or else a `stream` pool; and the only pool, or else "main".
    """
    check(c.umpool_configure_devices(string(path), string(pool)))


def device_pool(device: int = 0) -> Pool:
    """The process's pool for a device, which PyTorch and CuPy share. It is made on first use."""
    check(c.umpool_device_pool(unsigned(device, 32), byref(handle := c_void_p())))
    return Pool(_DEVICES, f"device{device}", handle)


def region_pool(name: str, device: int = 0) -> Pool:
    """A further pool for a device, which can sleep by itself. It counts against the limit of `device_pool`."""
    check(c.umpool_region_pool(unsigned(device, 32), string(name), byref(handle := c_void_p())))
    return Pool(_DEVICES, f"device{device}/{name}", handle)


def open_region_pools(name: str) -> list[Pool]:
    """On each device where it has been used."""
    places = (known.partition("/") for known in stats())
    return [region_pool(name, int(device.removeprefix("device"))) for device, _, region in places if region == name]


def cuda_pool(device: int) -> Pool:
    """`device_pool`, if kernels can use its memory."""
    pool = device_pool(device)
    if not pool.memory.startswith("cuda "):
        raise Error(f"the config gives the devices {pool.memory} memory; their provider needs kind = 'cuda'")
    return pool


def pinned_pool(device: int) -> Pool:
    """The process's pool of pinned memory. The first call makes it, in this device's context."""
    check(c.umpool_private_pinned_pool(unsigned(device, 32), byref(handle := c_void_p())))
    return Pool(_DEVICES, "pinned", handle)


@contextlib.contextmanager
def label(name: str) -> Iterator[None]:
    """`with label("decode"):` has traces note that name with each block that this thread allocates. Labels nest."""
    check(c.umpool_label_push(string(name)))
    try:
        yield
    finally:
        check(c.umpool_label_pop())


def stats() -> dict[str, dict[str, Any]]:
    """The statistics of the frameworks' pools that are open: "device0", "device0/weights" and so on, and "pinned"."""
    return _DEVICES.stats()


def prometheus() -> str:
    """`stats()` in Prometheus's text format."""
    return _DEVICES.prometheus()
