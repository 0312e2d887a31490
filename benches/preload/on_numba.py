"""Numba kernels on device arrays of changing sizes, with results read through pinned memory."""

import time
from typing import Any

import numpy

# Some releases of numba-cuda look for a name that NumPy has dropped.
vars(numpy).setdefault("row_stack", numpy.vstack)

from numba import cuda  # noqa: E402


def fill(to: Any, seed: int) -> None:
    at = cuda.grid(1)
    if at < to.size:
        to[at] = (at + seed) * 40503 % 65521


def sample(to: Any, values: Any) -> None:
    at = cuda.grid(1)
    to[at] = values[at * 7919 % values.size]


def step(seed: int) -> int:
    size = 1000 + seed * 2654435761 % (1 << 23)
    values, picked = cuda.device_array(size, numpy.int32), cuda.device_array(256, numpy.int32)
    filling[size // 256 + 1, 256](values, seed)
    sampling[1, 256](picked, values)
    return int(picked.copy_to_host(cuda.pinned_array(256, numpy.int32)).sum())


filling, sampling = cuda.jit(fill), cuda.jit(sample)
total = step(0)
start = time.perf_counter()
total += sum(map(step, range(1, 1500)))
print(f"result {total}\nseconds {time.perf_counter() - start}")
