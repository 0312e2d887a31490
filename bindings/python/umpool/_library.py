"""The C library, and its errors as exceptions."""

import atexit
import ctypes
import os
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import NoReturn

HERE = Path(__file__).parent
PATH = HERE / "libumpool.so"
Handler = ctypes.CFUNCTYPE(None, c_size_t, c_void_p)
c = ctypes.CDLL(str(PATH))


class Account(ctypes.Structure):
    """As in `_torch/library.h`."""

    _fields_ = tuple(
        (name, c_uint64) for name in ("held_bytes", "peak_held_bytes", "limit_bytes", "provider_calls", "shortages")
    )


for _name, _result, *_arguments in (
    ("version", c_char_p),
    ("last_error", c_char_p),
    ("open", c_int, c_char_p, POINTER(c_void_p)),
    ("open_file", c_int, c_char_p, POINTER(c_void_p)),
    ("get", c_int, c_void_p, c_char_p, POINTER(c_void_p)),
    ("name", c_char_p, c_void_p, c_size_t),
    ("memory", c_char_p, c_void_p),
    ("close", None, c_void_p),
    ("device_pool", c_int, c_uint32, POINTER(c_void_p)),
    ("configure_devices", c_int, c_char_p, c_char_p),
    ("alloc", c_void_p, c_void_p, c_size_t, c_size_t),
    ("free", c_int, c_void_p, c_void_p),
    ("alloc_async", c_void_p, c_void_p, c_size_t, c_size_t, c_void_p),
    ("free_async", c_int, c_void_p, c_void_p, c_void_p),
    ("realloc", c_void_p, c_void_p, c_void_p, c_size_t, c_size_t),
    ("realloc_async", c_void_p, c_void_p, c_void_p, c_size_t, c_size_t, c_void_p),
    ("alloc_reserved", c_void_p, c_void_p, c_size_t, c_size_t),
    ("resize_reserved", c_int, c_void_p, c_void_p, c_size_t),
    ("region_pool", c_int, c_uint32, c_char_p, POINTER(c_void_p)),
    ("sleep", c_int, c_void_p, c_int),
    ("wake", c_int, c_void_p),
    ("trim", c_int, c_void_p, c_size_t),
    ("set_limit", c_int, c_void_p, c_size_t),
    ("on_out_of_memory", c_int, c_void_p, Handler, c_void_p),
    ("reset_peaks", c_int, c_void_p),
    ("stats_json", c_char_p, c_void_p),
    ("stats_prometheus", c_char_p, c_void_p),
    ("stat", c_int, c_void_p, c_char_p, POINTER(c_uint64)),
    ("label_push", c_int, c_char_p),
    ("label_pop", c_int),
    ("private_python_stacks", None, c_bool),
    ("private_pinned_pool", c_int, c_uint32, POINTER(c_void_p)),
    ("private_cupy_limit", c_int, c_void_p, c_int, c_size_t),
    ("private_cupy_used", c_size_t, c_int),
    ("private_cupy_take", c_void_p, c_void_p, c_size_t, c_int),
    ("private_account", Account, c_void_p),
):
    _function = getattr(c, f"umpool_{_name}")
    _function.restype, _function.argtypes = _result, _arguments

c.umpool_private_python_stacks(True)
atexit.register(c.umpool_private_python_stacks, False)


class Error(RuntimeError):
    """A failure in umpool. `native_code` is the driver's or the OS's own code, or 0."""

    native_code: int = 0


class OutOfMemoryError(Error, MemoryError):
    """The device or the pool's limit refused the memory."""


def fail() -> NoReturn:
    """Raises the calling thread's last error."""
    error = (OutOfMemoryError if c.umpool_last_error_kind() == 1 else Error)(c.umpool_last_error().decode())
    error.native_code = c.umpool_last_native_code()
    raise error


def check(status: int) -> None:
    if status:
        fail()


def unsigned(number: int, bits: int = 64) -> int:
    """ctypes would wrap a number that does not fit."""
    if not 0 <= number < 1 << bits:
        raise ValueError(f"{number} is not from 0 to 2**{bits} - 1")
    return number


def string(text: str | os.PathLike[str] | None) -> bytes | None:
    """C would stop at a null character."""
    encoded = None if text is None else os.fsencode(text)
    if encoded and b"\0" in encoded:
        raise ValueError("the text has a null character in it")
    return encoded
